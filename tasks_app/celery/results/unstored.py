"""Results that were not stored. Their tasks have succeeded, but whoever asks for one gets an error."""

from collections.abc import Callable
from typing import Any

from celery.result import ResultSet

from tasks_app.celery.calling.transactions import wait_unless_uncommitted
from tasks_app.exceptions import WrongState

KEY = "unstored"  # Of a state in the result backend. Its value is the reason.


class ResultNotStored(WrongState):
    """Stands in the place of such a result, as the exception of a task that has failed does."""


def wait(original: Callable[..., Any], result: Any, *args: Any, **kwargs: Any) -> Any:
    """Celery raises only the result of a failure."""
    answer = wait_unless_uncommitted(original, result, *args, **kwargs)
    if kwargs.get("propagate", True):
        for value in answer if isinstance(result, ResultSet) and answer else [answer]:
            if isinstance(value, ResultNotStored):
                raise value
    return answer
