"""Schedules that count elapsed time and so ignore clock changes."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo

from tasks_app.core.durations import LONGEST_DURATION, format_duration, parse_duration
from tasks_app.exceptions import InvalidInput
from tasks_app.schedules.errors import InvalidSchedule, shown
from tasks_app.schedules.timed import Timed, as_bound, resolve
from tasks_app.schedules.wallclock import Series

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
SHORTEST_INTERVAL = timedelta(milliseconds=1)


@dataclass(slots=True)
class Grid:
    """The points origin + k * step, for every whole k."""

    origin: datetime
    step: timedelta

    def after(self, point: datetime) -> datetime:
        return self.until(point) + self.step

    def until(self, point: datetime) -> datetime:
        return point - (point - self.origin) % self.step

    def count(self, start: datetime, stop: datetime) -> int:
        return (stop - self.origin) // self.step - (start - self.origin) // self.step


@dataclass(frozen=True, init=False)
class Every(Timed):
    """A grid with no drift. Its first slot is the start; with none, it counts from the Unix epoch."""

    kind = "every"
    interval: timedelta
    start: datetime | None = None
    end: datetime | None = None
    tz: str | None = None

    def __init__(
        self,
        interval: timedelta | float | str,
        start: datetime | None = None,
        end: datetime | None = None,
        tz: str | tzinfo | None = None,
    ) -> None:
        self._set(interval=_interval(interval))
        self._set_zone_and_bounds(tz, start, end)

    def _series(self, zone: tzinfo) -> Series:
        return Grid(resolve(self.start or EPOCH, zone), self.interval)

    def _words(self) -> str:
        return f"Every {format_duration(self.interval)}"


@dataclass(frozen=True, init=False)
class Once(Timed):
    """A single slot."""

    kind = "once"
    at: datetime
    tz: str | None = None

    def __init__(self, at: datetime, tz: str | tzinfo | None = None) -> None:
        self._set(at=as_bound("time", at))
        self._set_zone_and_bounds(tz, self.at, self.at)

    def _series(self, zone: tzinfo) -> Series:
        # A grid that ends where it starts has one point, whatever its step.
        return Grid(resolve(self.at, zone), timedelta(days=1))

    def has_ended(self, moment: datetime) -> bool:
        return False  # It was given no end, so its slot can always catch up.

    def _words(self) -> str:
        return "Once"

    def _bounds_in_words(self) -> str:
        return f", at {self._show(self.at)}"


def _interval(value: object) -> timedelta:
    if isinstance(value, str):
        try:
            value = parse_duration(value)
        except InvalidInput as error:
            raise InvalidSchedule(str(error)) from None
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(seconds, bool) or not isinstance(seconds, int | float):
        raise InvalidSchedule(f"The interval must be a timedelta, seconds or like '5m', not {shown(value)}.")
    if not SHORTEST_INTERVAL.total_seconds() <= seconds <= LONGEST_DURATION.total_seconds():
        raise InvalidSchedule("The interval must be at least 1 millisecond and at most 100 years.")
    return timedelta(seconds=seconds)
