"""What every schedule can do, and the two simplest kinds."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import MISSING, dataclass, fields
from datetime import UTC, datetime, timedelta
from functools import cache
from itertools import islice
from typing import Any, ClassVar, Self

from tasks_app.core.subclasses import overridden
from tasks_app.exceptions import InvalidInput
from tasks_app.schedules.errors import InvalidSchedule, one_of, shown
from tasks_app.schedules.wallclock import TICK

# Slots keep well clear of the ends of datetime's range, so that no step from one can overflow.
EARLIEST = datetime(200, 1, 1, tzinfo=UTC)
LATEST = datetime(9800, 1, 1, tzinfo=UTC)

StoredSchedule = dict[str, Any]  # Its `kind`, and the arguments of that kind's constructor.

_kinds: dict[str, type["Schedule"]] = {}


@dataclass(frozen=True)
class Schedule(ABC):
    """The times at which a job is due, called its slots.

    Moments must be aware. Slots come back in UTC, except that a schedule with no zone of its own
    reads wall times in the zone of the moment passed, and answers in that zone too.
    """

    kind: ClassVar[str]

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            _kinds[cls.kind] = cls

    def __str__(self) -> str:
        return self.describe()

    @property
    def zone(self) -> str | None:
        """The name of its zone, if it has one."""
        return getattr(self, "tz", None)

    @abstractmethod
    def describe(self) -> str:
        """The schedule in words, with its zone."""

    def next_after(self, moment: datetime) -> datetime | None:
        """The first slot strictly after the moment."""
        return None

    def previous(self, moment: datetime) -> datetime | None:
        """The last slot at or before the moment."""
        return None

    def count_between(self, start: datetime, stop: datetime) -> int:
        """How many slots `between` would give, without visiting them."""
        as_period(start, stop)
        return 0

    def has_ended(self, moment: datetime) -> bool:
        """Whether the moment lies after the `end` that the schedule was given."""
        return False

    def skipped_for_holidays(self, start: datetime, stop: datetime) -> list[tuple[datetime, datetime, int]]:
        """For each holiday after start and up to stop: the first and last slot skipped, and how many."""
        return []

    def unknown_holidays(self, start: datetime, stop: datetime) -> list[tuple[str, int]]:
        """The calendars and years with no known holidays, for the next slot and any others up to stop."""
        return []

    def next_holiday_check(self, moment: datetime) -> datetime | None:
        """A time after the moment before which no slot is skipped for a holiday. None if none ever is."""
        return None

    def with_default_zone(self, name: str) -> Self:
        """This schedule, in the named zone unless it has its own."""
        return self

    def upcoming(self, after: datetime, count: int) -> list[datetime]:
        """Up to `count` slots strictly after the moment, the soonest first."""
        return list(islice(self._forwards(after), max(count, 0)))

    def past(self, before: datetime, count: int) -> list[datetime]:
        """Up to `count` slots at or before the moment, the most recent first."""
        return list(islice(self._backwards(before), max(count, 0)))

    def between(self, start: datetime, stop: datetime) -> Iterator[datetime]:
        """The slots after start and not after stop, in order."""
        _, last = as_period(start, stop)
        return self._forwards(start, last)

    def to_json(self) -> StoredSchedule:
        stored = _kinds.get(getattr(self, "kind", ""), Schedule)
        if type(self) is not stored and (methods := overridden(type(self), stored)):
            raise InvalidSchedule(
                f"{type(self).__name__} would be stored as a plain {stored.__name__}, "
                f"without its own {methods}. Use a plain schedule, and let the step decide whether to act."
            )
        values = {name: _encode(getattr(self, name)) for name in _fields(self.kind)}
        # Only a schedule with holidays mentions them, so any other equals what was stored for it earlier.
        unused = () if values.get("holidays") else ("holidays", "on_holiday")
        return {"kind": self.kind} | {name: value for name, value in values.items() if name not in unused}

    @staticmethod
    def from_json(data: object) -> "Schedule":
        """Rebuild what `to_json` gave, with every check of the constructor."""
        if not isinstance(data, dict):
            raise InvalidSchedule(f"A schedule must be a JSON object, not {shown(data)}.")
        arguments = dict(data)
        kind = arguments.pop("kind", None)
        if not isinstance(kind, str) or kind not in _kinds:
            raise InvalidSchedule(f"Unknown kind of schedule {shown(kind)}. {one_of(kind, _kinds)}")
        known = _fields(kind)
        if unknown := arguments.keys() - known.keys():
            raise InvalidSchedule(f"A schedule of kind {kind!r} has no field {shown(unknown.pop())}.")
        for name, required in known.items():
            if required and name not in arguments:
                raise InvalidSchedule(f"A schedule of kind {kind!r} needs the field {name!r}.")
        return _kinds[kind](**arguments)

    def _forwards(self, moment: datetime, last: datetime = LATEST) -> Iterator[datetime]:
        while (slot := self.next_after(moment)) and slot <= last:
            yield slot
            moment = slot

    def _backwards(self, moment: datetime) -> Iterator[datetime]:
        while slot := self.previous(moment):
            yield slot
            moment = (slot.astimezone(UTC) - TICK).astimezone(slot.tzinfo)

    def _set(self, **values: object) -> None:
        """Fill in a frozen value. Only constructors call this."""
        vars(self).update(values)


@dataclass(frozen=True)
class Manual(Schedule):
    """Runs only when someone asks."""

    kind = "manual"

    def describe(self) -> str:
        return "Only when run by hand"


@dataclass(frozen=True)
class Autorun(Schedule):
    """Has no slots: it runs when the scheduler service starts, on the given host or on any."""

    kind = "autorun"
    host: str | None = None

    def __post_init__(self) -> None:
        host = self.host
        if host is not None and not (isinstance(host, str) and host.strip() and host.isprintable()):
            raise InvalidSchedule(f"The host must be a host name, not {shown(host)}.")

    def describe(self) -> str:
        return "When the scheduler starts" + (f" on {self.host}" if self.host else "")


def as_instant(moment: datetime) -> datetime:
    """An aware moment in UTC, brought into the range that slots can have."""
    if not isinstance(moment, datetime) or moment.utcoffset() is None:
        raise InvalidInput(f"Expected a datetime with a time zone, not {shown(moment)}.")
    return min(max(moment, EARLIEST - TICK), LATEST).astimezone(UTC)


def as_period(start: datetime, stop: datetime) -> tuple[datetime, datetime]:
    low, high = as_instant(start), as_instant(stop)
    if low > high:
        raise InvalidInput(f"The period starts at {start}, which is after it stops at {stop}.")
    return low, high


@cache
def _fields(kind: str) -> dict[str, bool]:
    """The names of a kind's fields, and whether each is required."""
    return {field.name: field.default is MISSING for field in fields(_kinds[kind])}


def _encode(value: object) -> object:
    match value:
        case datetime():
            return value.isoformat()
        case timedelta():
            return value.total_seconds()
        case tuple():
            return list(value)
    return value
