import sys
from importlib import import_module
from typing import Any

from celery.signals import celeryd_init, worker_init
from django.apps import AppConfig

from tasks_app import conf, patches
from tasks_app.core import private_parts

# Importing these registers their handlers, duties and checks.
PLUGGED_IN = (
    "engine.marks",
    "engine.vacuum",
    "notifications",
    "batches.waiting",
    "jobs",
    "scheduler_db",
    "workflows",
    "observability",
    "operations.absences",
    "operations.departures",
    "retention",
    "celery.backend",
    "celery.endings",
    "celery.forwarding",
    "celery.retrying",
    "celery.unknown",
    "celery.periodic.declared",
    "celery.periodic.firing",
    "checks",
)

_worker_options: dict[str, Any] = {}


class TasksAppConfig(AppConfig):
    name = "tasks_app"
    verbose_name = "Belfry"
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        patches.install()
        private_parts.require_in_loaded_modules()
        for module in PLUGGED_IN:
            import_module(f"{self.name}.{module}")
        conf.hide_secrets()
        import_module(f"{self.name}.api.middleware").load()
        if periodic_pages := sys.modules.get(f"{self.name}.admin.periodic"):
            periodic_pages.guard_pages()  # Again, since a later app may have put its own in their place.
        celeryd_init.connect(_note_options)
        worker_init.connect(_join_worker)


def _note_options(options: dict[str, Any], **_: Any) -> None:
    _worker_options.update(options)


def _join_worker(sender: Any, **_: Any) -> None:
    # Only a worker pays for importing Celery's worker machinery.
    from tasks_app.worker.lifecycle import join

    try:
        private_parts.require_in_loaded_modules()
        patches.install_in_worker()
        join(sender, _worker_options)
    except Exception as error:
        # Celery would log the error of a signal handler and go on, as a worker that runs nothing.
        raise SystemExit(f"Belfry cannot start: {error}") from error
