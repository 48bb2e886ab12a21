"""What every schedule can do, and the two kinds that have no slots."""

from collections.abc import Iterator
from dataclasses import MISSING, dataclass, fields, replace
from datetime import UTC, datetime, timedelta, tzinfo
from functools import cache
from itertools import islice
from typing import Any, ClassVar, Self

from tasks_app.exceptions import InvalidInput
from tasks_app.schedules.errors import InvalidSchedule, one_of, shown
from tasks_app.schedules.parsing import parse_zone
from tasks_app.schedules.wallclock import TICK, Series, first_instant

# Slots keep well clear of the ends of datetime's range, so that no step from one can overflow.
EARLIEST = datetime(200, 1, 1, tzinfo=UTC)
LATEST = datetime(9800, 1, 1, tzinfo=UTC)

_kinds: dict[str, type["Schedule"]] = {}


@dataclass(frozen=True)
class Schedule:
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

    def describe(self) -> str:
        """The schedule in words, with its zone."""
        raise NotImplementedError

    def next_after(self, moment: datetime) -> datetime | None:
        """The first slot strictly after the moment."""
        return None

    def previous(self, moment: datetime) -> datetime | None:
        """The last slot at or before the moment."""
        return None

    def count_between(self, start: datetime, stop: datetime) -> int:
        """How many slots `between` would give, without visiting them."""
        _period(start, stop)
        return 0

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
        _, last = _period(start, stop)
        return self._forwards(start, last)

    def to_json(self) -> dict[str, Any]:
        return {"kind": self.kind} | {name: _encode(getattr(self, name)) for name in _fields(self.kind)}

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
        for name in arguments.keys() - known.keys():
            raise InvalidSchedule(f"A schedule of kind {kind!r} has no field {shown(name)}.")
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


class Timed(Schedule):
    """A series of slots in a zone, cut to an optional start and end, both inclusive."""

    tz: str | None
    start: datetime | None
    end: datetime | None

    def _series(self, zone: tzinfo) -> Series:
        """The instants at which it would fire if it had no start and no end."""
        raise NotImplementedError

    def _words(self) -> str:
        raise NotImplementedError

    def next_after(self, moment: datetime) -> datetime | None:
        instant, zone = _instant(moment), self._zone(moment)
        first, last = self._bounds(zone)
        slot = self._series(zone).after(max(instant, first - TICK)) if instant < last else None
        return self._answer(slot, zone) if slot and slot <= last else None

    def previous(self, moment: datetime) -> datetime | None:
        instant, zone = _instant(moment), self._zone(moment)
        first, last = self._bounds(zone)
        slot = self._series(zone).until(min(instant, last)) if instant >= first else None
        return self._answer(slot, zone) if slot and slot >= first else None

    def count_between(self, start: datetime, stop: datetime) -> int:
        (low, high), zone = _period(start, stop), self._zone(start)
        first, last = self._bounds(zone)
        low, high = max(low, first - TICK), min(high, last)
        return self._series(zone).count(low, high) if low < high else 0

    def with_default_zone(self, name: str) -> Self:
        zone: dict[str, Any] = {"tz": name}
        return self if self.tz else replace(self, **zone)

    def describe(self) -> str:
        words = self._words()
        if self.start and self.start != self.end:
            words += f", from {self._show(self.start)}"
        if self.end and self.start != self.end:
            words += f", until {self._show(self.end)}"
        return f"{words} ({self.tz})" if self.tz else words

    def _place(self, tz: object, start: object, end: object) -> None:
        """Check and set the zone and the bounds. A constructor's last step."""
        self._set(
            tz=_zone_name(tz),
            start=None if start is None else as_bound("start", start),
            end=None if end is None else as_bound("end", end),
        )
        zone = parse_zone(self.tz) if self.tz else UTC
        if self.start and not EARLIEST.year < self.start.year < LATEST.year - 1:
            raise InvalidSchedule(f"The year {self.start.year} is out of range.")
        if not (self.start and self.end):
            return
        if not self.tz and self.start.tzinfo != self.end.tzinfo:
            raise InvalidSchedule("Only one of start and end has an offset. Give both or neither, or a tz.")
        first, last = self._bounds(zone)
        if last < first:
            raise InvalidSchedule(f"The end, {self._show(self.end)}, is before the start.")
        if self.tz and self.previous(last) is None:
            raise InvalidSchedule("The schedule would never fire: no slot lies between its start and end.")

    def _zone(self, moment: datetime) -> tzinfo:
        return parse_zone(self.tz) if self.tz else moment.tzinfo or UTC

    def _bounds(self, zone: tzinfo) -> tuple[datetime, datetime]:
        return resolve(self.start or EARLIEST, zone), resolve(self.end or LATEST, zone)

    def _answer(self, slot: datetime, zone: tzinfo) -> datetime:
        return slot if self.tz else slot.astimezone(zone)

    def _show(self, bound: datetime) -> str:
        if bound.tzinfo and self.tz:
            bound = _instant(bound).astimezone(parse_zone(self.tz))
        text = bound.replace(tzinfo=None).isoformat(" ", "seconds" if bound.second else "minutes")
        return f"{text} UTC" if bound.tzinfo and not self.tz else text


def resolve(bound: datetime, zone: tzinfo) -> datetime:
    """The instant that a start or an end stands for. A naive one is a wall time in the zone."""
    if bound.tzinfo:
        return bound
    if EARLIEST.year <= bound.year < LATEST.year:
        return first_instant(bound, zone)
    return _instant(bound.replace(tzinfo=UTC))


def _instant(moment: datetime) -> datetime:
    if not isinstance(moment, datetime) or moment.utcoffset() is None:
        raise InvalidInput(f"Expected a datetime with a time zone, not {shown(moment)}.")
    return min(max(moment, EARLIEST - TICK), LATEST).astimezone(UTC)


def _period(start: datetime, stop: datetime) -> tuple[datetime, datetime]:
    low, high = _instant(start), _instant(stop)
    if low > high:
        raise InvalidInput(f"The period starts at {start}, which is after it stops at {stop}.")
    return low, high


def _zone_name(tz: object) -> str | None:
    if tz is None:
        return None
    try:
        return parse_zone(str(tz) if isinstance(tz, tzinfo) else tz).key
    except InvalidInput as error:
        raise InvalidSchedule(str(error)) from None


def as_bound(name: str, value: object) -> datetime:
    """Check a start or an end. An aware one is kept in UTC, so that equal instants compare equal."""
    try:
        bound = datetime.fromisoformat(value) if isinstance(value, str) else value
    except ValueError:
        bound = None
    if not isinstance(bound, datetime):
        raise InvalidSchedule(f"The {name} must be a datetime or ISO 8601 text, not {shown(value)}.")
    return _instant(bound) if bound.tzinfo else bound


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
