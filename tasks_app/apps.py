import sys
from functools import partial
from importlib import import_module
from typing import Any

from celery.signals import beat_init, celeryd_init, worker_init
from django.apps import AppConfig
from django.core.checks import CheckMessage, Tags, register

from tasks_app import conf, patches
from tasks_app.core import features, private_parts

# Importing a module registers its handlers, duties and task types. These are for every process: they wrap
# the enqueueing, or listen to signals of Django and Celery.
LOADED_AT_START = ("observability.tracing", "operations.accounts.departures", "celery.running.forwarding")
# These wait for `features.load`.
PLUGGED_IN = (
    "engine.claiming.marks",
    "engine.database.vacuum",
    "notifications",
    "batches.waiting",
    "jobs",
    "scheduler_db",
    "workflows",
    "observability.monitors",
    "observability.rollup",
    "operations.monitoring.absences",
    "retention",
    "celery.backend",
    "celery.canvases.sweep",
    "celery.running.endings",
    "celery.controlling.retrying",
    "celery.running.unknown",
    "celery.periodic.declared",
    "celery.periodic.firing",
)

_worker_options: dict[str, Any] = {}


class TasksAppConfig(AppConfig):
    name = "tasks_app"
    verbose_name = "Belfry"
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        patches.install()
        private_parts.require_in_loaded_modules()
        features.waiting += [f"{self.name}.{module}" for module in PLUGGED_IN]
        for module in LOADED_AT_START:
            import_module(f"{self.name}.{module}")
        conf.hide_secrets()
        import_module(f"{self.name}.api.middleware").load()
        if pages := sys.modules.get(f"{self.name}.admin"):
            pages.guard_periodic_pages()  # Again, since a later app may have put its own in their place.
        for tag, check in _CHECKS.items():
            register(check, tag)
        beat_init.connect(_join_beat)
        celeryd_init.connect(_note_options)
        worker_init.connect(_join_worker)


def _run_checks(tag: str, databases: Any = None, **_: Any) -> list[CheckMessage]:
    features.load()
    from tasks_app.checks import registry

    return registry.run_checks(tags=[tag], databases=databases)


# They are made once, since a test that changes INSTALLED_APPS runs `ready` again, which must add no more.
_CHECKS = {tag: partial(_run_checks, tag) for tag in ("belfry", Tags.database)}


def _join_beat(sender: Any, **_: Any) -> None:
    features.load()
    from tasks_app.celery.periodic import declared

    declared.note_start_of_beat(sender)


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
