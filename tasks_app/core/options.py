"""The options of a task: one definition, with its checks, for every way to enqueue."""

import re
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime, timedelta
from functools import lru_cache
from typing import Annotated, Any, Literal, Self, TypedDict

import msgspec
from msgspec import Meta

from tasks_app.core import retries
from tasks_app.core.durations import Duration, to_seconds
from tasks_app.core.keeping import KEEP_OPTIONS, Keep
from tasks_app.core.limits import Concurrency, Key, Limit, Rate, check_fit, checked_key, checked_limits
from tasks_app.exceptions import InvalidInput, did_you_mean

DEFAULT_QUEUE = "default"
HOST_QUEUE_PREFIX = "host."
MAX_LABEL_LENGTH = 200
MAX_PER_PROCESS = 10_000
KEY_OPTIONS = frozenset(("limits", "ordered", "fair", "unique", "debounce", "max_debounce"))
LIMIT_OPTIONS = ("limits", "max_running", "maximum_parallel_instances")

Moment = datetime | float  # A time, or seconds from now by the database's clock.

_Count = Annotated[int, Meta(ge=1, le=10**9)]
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f\ud800-\udfff]")


class OptionArguments(TypedDict, total=False):
    """`TaskOptions` as keyword arguments."""

    queue: str
    priority: int
    attempts: int
    retry_on: retries.Errors | None
    backoff: Duration | retries.Backoff
    max_backoff: Duration | None
    timeout: Duration | None
    expires: Duration | None
    on_crash: Literal["rerun", "fail"]
    atomic: bool
    per_process: int | None
    maximum_parallel_instances: int | None
    max_running: int | None
    limits: Sequence[Concurrency | Rate]
    ordered: Key | bool
    fair: Key | None
    unique: Key | bool
    debounce: Duration | None
    max_debounce: Duration | None
    keep: Duration | None
    keep_failed: Duration | None
    encrypt: bool | None


class TaskOptions(msgspec.Struct, frozen=True, omit_defaults=True, cache_hash=True):
    """Build these with `TaskOptions().replace(...)`, which checks the values. Times are in seconds."""

    queue: str = DEFAULT_QUEUE
    priority: Annotated[int, Meta(ge=-(10**9), le=10**9)] = 0
    attempts: _Count = 1
    retry_on: tuple[str, ...] | None = None  # The names of exception classes.
    backoff: Annotated[float, Meta(ge=0, le=10**9)] | str = retries.USUAL_BACKOFF  # Or a function's name.
    max_backoff: Annotated[float, Meta(gt=0, le=10**9)] | None = None
    timeout: Annotated[float, Meta(gt=0, le=10**9)] | None = None
    expires: Annotated[float, Meta(gt=0, le=10**9)] | None = None  # How long an attempt may wait to start.
    on_crash: Literal["rerun", "fail"] = "rerun"
    atomic: bool = False
    per_process: Annotated[int, Meta(ge=1, le=MAX_PER_PROCESS)] | None = None
    maximum_parallel_instances: _Count | None = None
    max_running: _Count | None = None
    limits: tuple[Limit, ...] = ()
    ordered: str | bool = False
    fair: str | None = None
    unique: str | bool = False
    debounce: Annotated[float, Meta(gt=0, le=10**9)] | None = None
    max_debounce: Annotated[float, Meta(gt=0, le=10**9)] | None = None
    keep: Keep | None = None  # How long its record stays after a success.
    keep_failed: Keep | None = None  # And after any other ending.
    encrypt: bool | None = None  # With None, a call is encrypted if the task that makes it is.
    # Not an option: those of `LIMIT_OPTIONS` that the call did not choose, and that so follow the code.
    # None stands for all that are empty, so that a task with no limits need store nothing.
    inherited: tuple[str, ...] | None = None

    def replace(self, /, **changes: Any) -> Self:
        checked = {key: _checked(key, value) for key, value in changes.items()}
        inherited = self.inherited and tuple(name for name in self.inherited if name not in changes)
        return msgspec.structs.replace(self, **checked, inherited=inherited)

    def as_declared(self) -> Self:
        """Mark these as a task type's own options. With no limits there is no mark: it slows claims."""
        has_limits = self.limits or self.running_limit
        return msgspec.structs.replace(self, inherited=LIMIT_OPTIONS) if has_limits else self

    @property
    def following_the_code(self) -> tuple[str, ...]:
        """The names of the limits that a deploy changes for a waiting task with these options."""
        if self.inherited is None:
            return tuple(name for name in LIMIT_OPTIONS if not getattr(self, name))
        return self.inherited

    @property
    def running_limit(self) -> int | None:
        return min(filter(None, (self.max_running, self.maximum_parallel_instances)), default=None)

    @property
    def has_keys(self) -> bool:
        return bool(self.limits or self.ordered or self.fair or self.unique)

    @property
    def named_keys(self) -> list[str]:
        given = (*(limit.key for limit in self.limits), self.ordered, self.fair, self.unique)
        return [key for key in given if isinstance(key, str)]

    def check_keys(self, arguments: Collection[str] | None, subject: str) -> None:
        """Refuse keys that do not fit a task's arguments, and options about them that cannot all hold."""
        for key in self.named_keys:
            check_fit(key, arguments, subject)
        if self.debounce and not self.unique:
            raise InvalidInput(f"{subject} has debounce, so it needs unique to say which calls are alike.")
        if self.max_debounce and not 0 < (self.debounce or 0) <= self.max_debounce:
            raise InvalidInput(f"{subject} has max_debounce, so it needs a debounce that is no longer.")
        if self.debounce and self.expires and self.expires <= self.debounce:
            raise InvalidInput(f"{subject} would always expire before its debounce is over.")

    def check_retries(self, declared: Collection[str], subject: str) -> None:
        """Refuse a definition at odds with itself. A call or a job may well override one option alone."""
        if "retry_on" in declared and self.retry_on and self.attempts == 1:
            raise InvalidInput(f"{subject} has retry_on, so it needs more attempts than one.")
        first_pause = self.backoff if "backoff" in declared and not isinstance(self.backoff, str) else 0
        if self.max_backoff and self.max_backoff < first_pause:
            raise InvalidInput(f"{subject} has a max_backoff that is shorter than its backoff.")

    def to_json(self) -> str:
        return msgspec.json.encode(self).decode()

    @staticmethod
    @lru_cache(maxsize=1024)
    def from_json(text: str) -> "TaskOptions":
        return msgspec.json.decode(text, type=TaskOptions)


_DURATIONS = ("timeout", "expires", "backoff", "max_backoff", "debounce", "max_debounce", *KEEP_OPTIONS)
_KINDS = {
    field.name: field.type for field in msgspec.structs.fields(TaskOptions) if field.name != "inherited"
}
OPTION_NAMES = tuple(_KINDS)
_REASONS = {
    "on_crash": "it is 'rerun' or 'fail'",
    **dict.fromkeys(KEEP_OPTIONS, "it is a duration from a minute to 100 years"),
}


def without_inherited(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return a task's stored options for a new call, which gets the declared limits afresh."""
    left_out = {"inherited", *stored.get("inherited", ())}
    return {name: value for name, value in stored.items() if name not in left_out}


def _checked(option: str, value: Any) -> Any:
    if option not in _KINDS:
        hint = did_you_mean(option, _KINDS) or f" The options are {', '.join(_KINDS)}."
        raise InvalidInput(f"There is no task option {option!r}.{hint}")
    if option == "queue":
        return checked_queue(value)
    if option == "limits":
        return checked_limits(value)
    if option == "retry_on":
        return retries.checked_errors(value)
    if option == "backoff" and callable(value):
        return retries.registered_backoff(value)
    if option == "backoff" and retries.names_a_function(value):
        return checked_label("backoff", value)
    if option in ("ordered", "unique", "fair"):
        if value is None or value is False:
            return None if option == "fair" else False
        return value if value is True and option != "fair" else checked_key(value)
    if isinstance(value, timedelta | str) and option in _DURATIONS:
        value = to_seconds(f"The option {option}", value)
    if option == "maximum_parallel_instances" and value == 0:
        return None
    try:
        return msgspec.convert(value, _KINDS[option])
    except msgspec.ValidationError as error:
        reason = _REASONS.get(option, error)
        raise InvalidInput(f"The option {option} cannot be {value!r}: {reason}.") from None


def checked_label(what: str, value: Any) -> str:
    """Return a type or a name that fits its column and one line of a log."""
    if not isinstance(value, str) or not value.strip():
        raise InvalidInput(f"The {what} must be text that is not empty, not {value!r}.")
    if len(value) > MAX_LABEL_LENGTH:
        raise InvalidInput(f"The {what} has {len(value):,} characters; the limit is {MAX_LABEL_LENGTH}.")
    if _CONTROL_CHARACTER.search(value):
        raise InvalidInput(f"The {what} {value!r} holds a control character.")
    return value


def checked_queue(value: Any) -> str:
    queue = checked_label("queue", value)
    if re.search(r"[,\s]", queue):
        raise InvalidInput(f"The queue {queue!r} holds a space or a comma, so `worker -Q` could not name it.")
    return queue


def checked_moment(what: str, value: Any) -> Moment:
    """Return a point in time, given as an aware datetime or as a delay from now."""
    if isinstance(value, timedelta):
        if abs(value.days) > 365_000:
            raise InvalidInput(f"{what} is more than a thousand years away.")
        return value.total_seconds()
    if isinstance(value, str | int | float):
        if not abs(seconds := to_seconds(what, value)) < 10**9:  # Seconds since the epoch, most likely.
            raise InvalidInput(f"{what} is {value!r}, which is too long a delay. Give a time as a datetime.")
        return float(seconds)
    if not isinstance(value, datetime):
        raise InvalidInput(f"{what} must be a duration or an aware datetime, not {value!r}.")
    if value.utcoffset() is None:
        raise InvalidInput(f"{what} is {value}, which has no time zone. Use an aware datetime.")
    if not 1000 < value.year < 9000:
        raise InvalidInput(f"{what} is in the year {value.year}, which is out of range.")
    return value


def resolved(moment: Moment, now: datetime) -> datetime:
    return moment if isinstance(moment, datetime) else now + timedelta(seconds=moment)
