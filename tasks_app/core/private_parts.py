"""The private parts of libraries that the `*_internals` modules use, which are looked for at start.

A new release of a library may drop one. Belfry then refuses to start, and does not fail at some later task.
"""

import sys
from collections.abc import Iterable
from importlib import metadata
from pkgutil import resolve_name

from django.core.exceptions import ImproperlyConfigured

NEEDED = (
    "asgiref.sync:AsyncToSync.executors",
    "asgiref.sync:SyncToAsync.context_to_thread_executor",
    "asgiref.sync:SyncToAsync.thread_sensitive_context",
    "asgiref.sync:_restore_context",
    "billiard.pool:EX_RECYCLE",
    "billiard.pool:Pool._worker_active",
    "celery._state:_task_stack",
    "celery._state:default_app",
    "celery._state:get_current_app",
    "celery.app.backends:BACKEND_ALIASES",
    "celery.app.trace:build_tracer",
    "celery.backends.base:Backend._get_result_meta",
    "celery.concurrency.asynpool:AsynPool._registered_with_event_loop",
    "celery.concurrency.prefork:TaskPool._pool",
    "celery.result:AsyncResult._maybe_set_cache",
    "celery.worker.autoscale:Autoscaler.qty",
    "celery.worker.control:Panel.data",
    "celery.worker.request:Request._announce_revoked",
    "celery.worker.request:Request._context",
    "celery.worker.worker:WorkController.wait_for_soft_shutdown",
    "django.db:connection.atomic_blocks",
    "django.db:connection.close_at",
    "django.db:connection.errors_occurred",
    "django.db:connection.health_check_done",
    "django.db:connection.needs_rollback",
    "django.db:connection.run_on_commit",
    "django.db:connection.savepoint_ids",
    "django.db:connection.wrap_database_errors",
    "django.test.utils:_TestState",
    "kombu.serialization:registry._decoders",
    "kombu.serialization:registry.type_to_name",
    "logging:_handlerList",
    "psycopg:Connection.wait",
    "psycopg:errors.error_from_result",
    "psycopg:generators.execute",
    "psycopg:generators.fetch",
    "psycopg:generators.send",
)


def require_in_loaded_modules() -> None:
    """A module that the process has not loaded is none of its concern, as psycopg is with SQLite."""
    require(part for part in NEEDED if part.partition(":")[0] in sys.modules)


def require(parts: Iterable[str]) -> None:
    if missing := [_complaint(part) for part in parts if not _exists(part)]:
        raise ImproperlyConfigured(
            f"Belfry needs what these libraries lack: {'; '.join(missing)}. "
            "Upgrade django-belfry, or go back to the versions that you had."
        )


def _exists(part: str) -> bool:
    try:
        resolve_name(part)
    except (AttributeError, ImportError):
        return False
    return True


def _complaint(part: str) -> str:
    name = part.replace(":", ".")
    library = name.partition(".")[0]
    if library in sys.stdlib_module_names:
        return f"Python {sys.version.split()[0]} has no {name}"
    return f"{library} {metadata.version(library)} has no {name}"
