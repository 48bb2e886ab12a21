"""Belfry's pages in Django's admin. Importing a module registers its pages; `base` is what they share."""

from django.apps import apps

from tasks_app.admin import inbox as inbox
from tasks_app.admin import job_runs as job_runs
from tasks_app.admin import jobs as jobs
from tasks_app.admin import services as services
from tasks_app.admin import tasks as tasks
from tasks_app.admin import tenants as tenants
from tasks_app.admin import tokens as tokens
from tasks_app.admin import workflows as workflows

if apps.is_installed("django_celery_beat"):  # Or else a system check says that it is missing.
    from tasks_app.admin import periodic

    periodic.guard_pages()
