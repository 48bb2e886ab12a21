"""Code that wraps every enqueueing and every attempt: Belfry's own, and then SCHEDULER_MIDDLEWARE."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from django.core.signals import setting_changed
from django.dispatch import receiver
from django.utils.module_loading import import_string

from tasks_app import conf
from tasks_app.engine import hooks
from tasks_app.engine.tasks.claimed import ClaimedTask
from tasks_app.engine.tasks.new_tasks import NewTask

MIDDLEWARE: conf.Setting[list[str]] = conf.Setting("SCHEDULER_MIDDLEWARE", list[str], [])


class Middleware:
    """Override either method with a context manager, which serves functions and coroutines alike."""

    def enqueue(self, call: NewTask) -> AbstractContextManager[object]:
        """Wraps the storing of a call. It may add to `call.headers`, or raise to refuse the call."""
        return nullcontext()

    def attempt(self, task: ClaimedTask) -> AbstractContextManager[object]:
        """Wraps one attempt, on the task's own thread or coroutine. What it raises is the task's error."""
        return nullcontext()


_built_in: list[Middleware] = []


def register(middleware: Middleware) -> None:
    """Add one of Belfry's own, outside those of the setting."""
    _built_in.append(middleware)
    load()


def load() -> None:
    of_users = [*map(_instance, MIDDLEWARE.value)]
    chain = [*_built_in, *of_users]
    # A method that is not overridden would only cost time.
    hooks.around_enqueue[:] = [each.enqueue for each in chain if type(each).enqueue is not Middleware.enqueue]
    hooks.users_around_enqueue[:] = [
        each.enqueue for each in of_users if each.enqueue in hooks.around_enqueue
    ]
    hooks.around_attempt[:] = [each.attempt for each in chain if type(each).attempt is not Middleware.attempt]


def _instance(path: str) -> Middleware:
    try:
        named = import_string(path)
    except ImportError as error:
        raise conf.InvalidSetting(f"{MIDDLEWARE.name} names {path!r}, but: {error}.") from error
    if not (isinstance(named, type) and issubclass(named, Middleware)):
        raise conf.InvalidSetting(f"{MIDDLEWARE.name} names {path!r}, which is no tasks_app.Middleware.")
    return named()


@receiver(setting_changed)
def _reload(setting: str, **_: Any) -> None:
    if setting == MIDDLEWARE.name:
        load()
