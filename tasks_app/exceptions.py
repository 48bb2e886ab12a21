"""The errors that Belfry raises, all of one family, and the exceptions that steer a running task."""

from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta
from difflib import get_close_matches
from typing import Any


class BelfryError(Exception):
    """Something that Belfry refuses or cannot do. The message names the cause in one line."""


class InvalidInput(BelfryError, ValueError):
    """A value that Belfry cannot accept. Nothing was stored."""


class UnknownTaskType(InvalidInput):
    """No function is registered under this type."""


class MissingKey(InvalidInput):
    """This process has no key in SCHEDULER_ENCRYPTION_KEYS with which to encrypt or decrypt a value."""


class WrongState(BelfryError):
    """The action does not apply to the task, run or job as it now stands."""


class NotFound(BelfryError, LookupError):
    """There is no such job, version or run."""


class VersionConflict(WrongState):
    """The job is not at the version that the writer expected. Nothing was stored."""


class AlreadyExists(VersionConflict):
    """A job of that name exists. Nothing was stored."""


class LimitReached(BelfryError):
    """`maximum_parallel_instances` refused the task. Nothing was stored."""


class NotSetUp(BelfryError):
    def __init__(self) -> None:
        super().__init__(
            "Belfry is not set up. Start your script with `import scheduler_project.setup` "
            "(in a Django project of your own, call django.setup() first)."
        )


class TaskFailed(BelfryError):
    """The task that you waited for ended in a failure."""


class TaskCancelled(TaskFailed):
    """The task that you waited for was cancelled."""


class CallFailed(TaskFailed):
    """A call on a workflow's flow has failed for good. `name` and `text` are those of the original exception.

    That exception itself is not raised, since a replay after a crash or a wait could not raise it again.
    """

    def __init__(self, step: str, name: str, text: str, number: int = 1) -> None:
        super().__init__(step, name, text, number)
        self.step, self.name, self.text = step, name, text
        self.number = number  # Among the run's calls of that step.

    def __str__(self) -> str:
        return f"The step {self.step!r} failed: {self.name}" + (f": {self.text}" if self.text else "")


class WaitTimeout(BelfryError, TimeoutError):
    """The wait is over, and the task is not. It goes on."""


class Fail(Exception):
    """Raise this in a task to end it as failed, however many attempts are left."""


class Retry(Exception):
    """Raise this in a task to run it again at a time or after a delay, optionally with other arguments.

    Unless it `counts`, as a failure, it uses up none of the `attempts`.
    """

    def __init__(
        self,
        when: datetime | timedelta | float | str,
        *,
        data: Mapping[str, Any] | None = None,
        headers: Mapping[str, Any] | None = None,
        counts: bool = False,
    ) -> None:
        unit = " s" if isinstance(when, int | float) else ""
        super().__init__(f"Asked to run again {'at' if isinstance(when, datetime) else 'in'} {when}{unit}.")
        self.counts = counts
        self.when = when
        self.data = data
        self.headers = headers


class Interrupted(KeyboardInterrupt):
    """Raised inside a task that timed out, was cancelled or lost its lock.

    As a KeyboardInterrupt it passes through `except Exception`, and makes psycopg cancel a running query.
    """


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Return a sentence to append to an error about `word`, or nothing if no choice comes close."""
    matches = get_close_matches(word[:200], choices, n=1)
    return f" Did you mean {matches[0]!r}?" if matches else ""
