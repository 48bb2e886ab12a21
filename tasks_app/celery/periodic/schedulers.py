"""Which beat scheduler a project has. Its own may fire schedules that Belfry knows nothing of."""

from django.utils.module_loading import import_string

from tasks_app.celery.routes import app

SCHEDULER = "tasks_app.beat.Scheduler"
JOB_SCHEDULER = "tasks_app.beat.JobScheduler"
_STANDARD = {
    "celery.beat.PersistentScheduler",
    "celery.beat.Scheduler",
    "django_celery_beat.schedulers.DatabaseScheduler",
    "django",  # The name of django-celery-beat's entry point.
}


def is_ours(scheduler: str | type) -> bool:
    if isinstance(scheduler, type):
        return SCHEDULER in map(_path, scheduler.__mro__)
    if _path(scheduler) == SCHEDULER:
        return True  # Without the cost of importing it.
    try:
        return not is_replaceable(scheduler) and is_ours(import_string(_path(scheduler)))
    except ImportError:
        return False


def is_replaceable(scheduler: str | type) -> bool:
    """Whether Belfry's scheduler fires all that this one would. A subclass may fire more."""
    return _path(scheduler) in _STANDARD


def project_has_ours() -> bool:
    return is_ours(app.conf.beat_scheduler)


def advice() -> str:
    """How a project with another scheduler gets its jobs fired."""
    beside = f"run `celery beat --scheduler {JOB_SCHEDULER}` beside it, which fires only jobs."
    if is_replaceable(app.conf.beat_scheduler):
        return (
            f"Set CELERY_BEAT_SCHEDULER = {SCHEDULER!r}, which fires your present schedules too. "
            f"If your beat is started with a --scheduler of your own, keep it, and {beside}"
        )
    return f"Keep your beat, and {beside}"


def _path(scheduler: str | type) -> str:
    if isinstance(scheduler, str):
        return scheduler.replace(":", ".")
    return f"{scheduler.__module__}.{scheduler.__qualname__}"
