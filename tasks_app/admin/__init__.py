"""Belfry's pages in Django's admin. Importing a module registers its pages; `base` is what they share."""

from django.apps import apps

from tasks_app.admin import (  # noqa: F401
    batches,
    canvases,
    inbox,
    job_runs,
    jobs,
    limits,
    schedules,
    services,
    tasks,
    tenants,
    tokens,
    workflows,
)

if apps.is_installed("django_celery_beat"):
    from tasks_app.admin import periodic

    periodic.guard_pages()
