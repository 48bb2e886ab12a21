"""Which errors are tried again, and after how long.

Options are stored as JSON, so they hold names. A name is only ever compared, never imported.
"""

import builtins
import logging
import random
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import ContextVar
from inspect import isfunction, signature

from django.db import connections

from tasks_app.core.durations import LONGEST_DURATION, Duration, to_seconds
from tasks_app.core.names import function_name, is_function, module_name
from tasks_app.exceptions import Fail, InvalidInput, did_you_mean

Backoff = Callable[[int], Duration]  # It is told how many attempts have failed.
Errors = type[BaseException] | str | Collection[type[BaseException] | str]

USUAL_BACKOFF = 5.0
USUAL_MAX_BACKOFF = 3600
PATIENCE_SECONDS = 1.0

logger = logging.getLogger(__name__)

_backoffs: dict[str, Backoff] = {}
_deadline: ContextVar[float | None] = ContextVar("deadline for backoffs", default=None)


def checked_errors(given: object) -> tuple[str, ...] | None:
    """Return `retry_on` as it is stored."""
    if given is None:
        return None
    errors = given if isinstance(given, list | tuple | set | frozenset) else [given]
    return tuple(sorted({_checked_error(each) for each in errors}))


def _checked_error(given: object) -> str:
    if isinstance(given, str) and len(given) <= 200 and all(map(str.isidentifier, given.split("."))):
        module, _, name = given.rpartition(".")
        # A class often goes by another name than its own, as django.db.OperationalError does.
        found = getattr(sys.modules.get(module or "builtins"), "__dict__", {}).get(name)
        if found is None and module:
            return given
        if found is None:
            hint = did_you_mean(name, vars(builtins)) or " Write its module too, as in smtplib.SMTPException."
            raise InvalidInput(f"The option retry_on names {name!r}, which is no built-in exception.{hint}")
    else:
        found = given
    if not (isinstance(found, type) and issubclass(found, BaseException)):
        raise InvalidInput(f"The option retry_on takes exception classes or their names, not {given!r}.")
    if issubclass(found, Fail):
        raise InvalidInput("The option retry_on cannot hold Fail, which is always final.")
    return _class_name(found)


def _class_name(kind: type) -> str:
    return f"{module_name(kind)}.{kind.__qualname__.replace('.<locals>', '')}".removeprefix("builtins.")


def is_retried(error: BaseException, retry_on: Collection[str] | None) -> bool:
    """A group, as from `asyncio.TaskGroup`, is tried again if it is named or if all its members would be."""
    if isinstance(error, Fail):
        return False
    is_named = retry_on is None or any(_class_name(kind) in retry_on for kind in type(error).__mro__)
    if isinstance(error, BaseExceptionGroup):
        return all(is_retried(each, None if is_named else retry_on) for each in error.exceptions)
    return is_named


def registered_backoff(function: Backoff) -> str:
    if not isfunction(function):
        raise InvalidInput(f"A backoff that is callable must be a def or a lambda, not {function!r}.")
    try:
        signature(function).bind(1)
    except TypeError:
        raise InvalidInput(
            f"The backoff {function.__qualname__} must take one argument: how many attempts have failed."
        ) from None
    _backoffs[name := function_name(function)] = function
    return name


def is_usable(backoff: float | str) -> bool:
    return not isinstance(backoff, str) or backoff in _backoffs


def names_a_function(backoff: object) -> bool:
    return isinstance(backoff, str) and is_function(backoff)


def pause(failures: int, backoff: float | str, max_backoff: float | None) -> float:
    """Return the seconds until the next attempt. A faulty function must not cost the task that attempt."""
    if isinstance(backoff, str):
        try:
            return min(_asked(backoff, failures), max_backoff or LONGEST_DURATION.total_seconds())
        except Exception:
            logger.exception("The backoff %s gave no duration, so the usual one applies.", backoff)
            backoff = USUAL_BACKOFF
    doubled: float = backoff * 2 ** min(failures - 1, 30)
    jitter = random.uniform(1, 1.25)
    if max_backoff:
        return min(doubled * jitter, max_backoff)
    return min(doubled, max(backoff, USUAL_MAX_BACKOFF)) * jitter


def _asked(backoff: str, failures: int) -> float:
    seconds = to_seconds("What a backoff returns", _called(_backoffs[backoff], failures))
    if not seconds >= 0:
        raise InvalidInput(f"A pause cannot be {seconds} seconds.")
    return seconds


@contextmanager
def without_waiting_long() -> Iterator[None]:
    """For a thread of the engine's. Within the block, the functions get `PATIENCE_SECONDS` between them."""
    outer = _deadline.set(time.monotonic() + PATIENCE_SECONDS)
    try:
        yield
    finally:
        _deadline.reset(outer)


def _called(function: Backoff, failures: int) -> Duration:
    if (deadline := _deadline.get()) is None:
        return function(failures)
    if time.monotonic() >= deadline:
        raise TimeoutError
    answer: Future[Duration] = Future()

    def ask() -> None:
        try:
            answer.set_result(function(failures))
        except Exception as error:
            answer.set_exception(error)
        finally:
            connections.close_all()

    # On its own thread, it also stays out of the engine's transaction.
    threading.Thread(target=ask, daemon=True).start()
    return answer.result(deadline - time.monotonic())
