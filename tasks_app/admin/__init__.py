"""Belfry's pages in Django's admin. Importing a module registers its pages; `base` is what they share."""

from tasks_app.admin import (  # noqa: F401
    batches,
    inbox,
    job_runs,
    jobs,
    limits,
    periodic,
    schedules,
    services,
    tasks,
    tenants,
    tokens,
    workflows,
)

periodic.guard_pages()
