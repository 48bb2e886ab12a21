"""What most schedules share: a zone, a start and an end, and slots between them."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from datetime import UTC, datetime, tzinfo
from typing import Self

from tasks_app.exceptions import InvalidInput
from tasks_app.schedules.base import EARLIEST, LATEST, Schedule, as_instant, as_period
from tasks_app.schedules.errors import InvalidSchedule, shown
from tasks_app.schedules.parsing import parse_zone
from tasks_app.schedules.wallclock import TICK, Series, first_instant


class Bounded(Schedule):
    """A schedule with a zone, and an optional start and end, both inclusive."""

    tz: str | None
    start: datetime | None
    end: datetime | None

    @abstractmethod
    def _words(self) -> str:
        """When it fires, without the zone and the bounds."""

    def has_ended(self, moment: datetime) -> bool:
        return self.end is not None and resolve(self.end, self._zone(moment)) < as_instant(moment)

    def with_default_zone(self, name: str) -> Self:
        return self if self.tz else replace(self, tz=name)  # type: ignore[call-arg]

    def describe(self) -> str:
        words = self._words() + self._bounds_in_words() + self._exceptions_in_words()
        return f"{words} ({self.tz})" if self.tz else words

    def _bounds_in_words(self) -> str:
        bounds = {"from": self.start, "until": self.end}
        return "".join(f", {word} {self._show(bound)}" for word, bound in bounds.items() if bound)

    def _exceptions_in_words(self) -> str:
        return ""

    def _set_zone_and_bounds(self, tz: object, start: object, end: object) -> None:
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

    def _zone(self, moment: datetime) -> tzinfo:
        return parse_zone(self.tz) if self.tz else moment.tzinfo or UTC

    def _bounds(self, zone: tzinfo) -> tuple[datetime, datetime]:
        return resolve(self.start or EARLIEST, zone), resolve(self.end or LATEST, zone)

    def _show(self, bound: datetime) -> str:
        if bound.tzinfo and self.tz:
            bound = as_instant(bound).astimezone(parse_zone(self.tz))
        text = bound.replace(tzinfo=None).isoformat(" ", "seconds" if bound.second else "minutes")
        return f"{text} UTC" if bound.tzinfo and not self.tz else text


class Timed(Bounded):
    """A series of slots, cut to the start and the end."""

    @abstractmethod
    def _series(self, zone: tzinfo) -> Series:
        """The instants at which it would fire if it had no start and no end."""

    def next_after(self, moment: datetime) -> datetime | None:
        instant, zone = as_instant(moment), self._zone(moment)
        return self._answer(self._slots(zone).after(instant), zone)

    def previous(self, moment: datetime) -> datetime | None:
        instant, zone = as_instant(moment), self._zone(moment)
        return self._answer(self._slots(zone).until(instant), zone)

    def count_between(self, start: datetime, stop: datetime) -> int:
        low, high = as_period(start, stop)
        return self._slots(self._zone(start)).count(low, high)

    def _slots(self, zone: tzinfo) -> Series:
        return self._unmoved(zone)

    def _unmoved(self, zone: tzinfo) -> Series:
        """The slots, before a holiday moves or skips any."""
        return _Cut(self._series(zone), *self._bounds(zone))

    def _set_zone_and_bounds(self, tz: object, start: object, end: object) -> None:
        super()._set_zone_and_bounds(tz, start, end)
        if self.tz and self.start and self.end and self._unmoved(parse_zone(self.tz)).until(LATEST) is None:
            raise InvalidSchedule("The schedule would never fire: no slot lies between its start and end.")

    def _answer(self, slot: datetime | None, zone: tzinfo) -> datetime | None:
        return slot if self.tz or slot is None else slot.astimezone(zone)


@dataclass(slots=True)
class _Cut:
    series: Series
    first: datetime
    last: datetime

    def after(self, instant: datetime) -> datetime | None:
        slot = self.series.after(max(instant, self.first - TICK)) if instant < self.last else None
        return slot if slot and slot <= self.last else None

    def until(self, instant: datetime) -> datetime | None:
        slot = self.series.until(min(instant, self.last)) if instant >= self.first else None
        return slot if slot and slot >= self.first else None

    def count(self, start: datetime, stop: datetime) -> int:
        low, high = max(start, self.first - TICK), min(stop, self.last)
        return self.series.count(low, high) if low < high else 0


def resolve(bound: datetime, zone: tzinfo) -> datetime:
    """The instant that a start or an end stands for. A naive one is a wall time in the zone."""
    if bound.tzinfo:
        return bound
    if EARLIEST.year <= bound.year < LATEST.year:
        return first_instant(bound, zone)
    return as_instant(bound.replace(tzinfo=UTC))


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
    return as_instant(bound) if bound.tzinfo else bound
