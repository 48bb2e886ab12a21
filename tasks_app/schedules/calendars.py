"""Schedules that repeat from a start, the way appointments do."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from calendar import monthrange
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo
from zoneinfo import ZoneInfo

from tasks_app.schedules.days_off import Holidays
from tasks_app.schedules.errors import InvalidSchedule, one_of, shown
from tasks_app.schedules.intervals import Grid
from tasks_app.schedules.observance import SKIP, Observing
from tasks_app.schedules.parsing import parse_zone
from tasks_app.schedules.timed import as_bound, resolve
from tasks_app.schedules.wallclock import FixedTimes, Series, wall_time

WEEKDAYS = {
    "mon": "Monday",
    "tue": "Tuesday",
    "wed": "Wednesday",
    "thu": "Thursday",
    "fri": "Friday",
    "sat": "Saturday",
    "sun": "Sunday",
}
# Each way to repeat: its unit, and how many of them make the longest step, 100 years.
REPEATS = {
    "none": ("time", 1),
    "hourly": ("hour", 876_600),
    "daily": ("day", 36_525),
    "weekly": ("week", 5_217),
    "monthly": ("month", 1_200),
    "yearly": ("year", 100),
}


@dataclass(frozen=True, init=False)
class Calendar(Observing):
    """Repeats every so many hours, days, weeks, months or years, counted from the start.

    Hours are elapsed time; longer units keep the start's wall-clock time. Weeks begin on Monday.
    A day that a month lacks becomes its last day, for that month only.
    """

    kind = "calendar"
    start: datetime
    repeat: str = "none"
    every: float = 1
    days: tuple[str, ...] = ()
    end: datetime | None = None
    tz: str | None = None
    holidays: tuple[str, ...] = ()
    on_holiday: str = SKIP

    def __init__(
        self,
        start: datetime,
        repeat: str = "none",
        every: float = 1,
        days: Iterable[str] = (),
        end: datetime | None = None,
        tz: str | tzinfo | None = None,
        holidays: Holidays = (),
        on_holiday: str = SKIP,
    ) -> None:
        if not isinstance(repeat, str) or repeat.strip().lower() not in REPEATS:
            raise InvalidSchedule(f"Unknown repeat {shown(repeat)}. {one_of(repeat, REPEATS)}")
        repeat = repeat.strip().lower()
        if tz is None and isinstance(start, datetime) and isinstance(start.tzinfo, ZoneInfo):
            tz = start.tzinfo
        self._set(repeat=repeat, every=_every(every, repeat), days=_days(days, repeat))
        self._set_zone_and_bounds(tz, as_bound("start", start), end)
        self._set_holidays(holidays, on_holiday)
        if self.on_holiday != SKIP and self.every < 1 / 60:
            raise InvalidSchedule("Slots that are less than a minute apart can be skipped, but not moved.")

    def _bounds(self, zone: tzinfo) -> tuple[datetime, datetime]:
        first, last = super()._bounds(zone)
        return first, min(first, last) if self.repeat == "none" else last

    def _series(self, zone: tzinfo) -> Series:
        if self.repeat in ("none", "hourly"):
            return Grid(resolve(self.start, zone), timedelta(hours=self.every))
        start, every = self._wall_start(zone), int(self.every)
        if self.repeat == "daily":
            return FixedTimes(Grid(start, timedelta(days=every)), zone)
        if self.repeat == "weekly":
            monday = start - timedelta(days=start.weekday())
            days = [index for index, day in enumerate(WEEKDAYS) if day in self.days] or [start.weekday()]
            return FixedTimes(_Weeks(monday, timedelta(weeks=every), [timedelta(day) for day in days]), zone)
        return FixedTimes(_Months(start, every * 12 if self.repeat == "yearly" else every), zone)

    def _wall_start(self, zone: tzinfo) -> datetime:
        return wall_time(self.start, zone) if self.start.tzinfo else self.start

    def _bounds_in_words(self) -> str:
        return f", at {self._show(self.start)}" if self.repeat == "none" else super()._bounds_in_words()

    def _words(self) -> str:
        if self.repeat == "none":
            return "Once"
        unit, _ = REPEATS[self.repeat]
        words = f"Every {unit}" if self.every == 1 else f"Every {self.every:g} {unit}s"
        if self.repeat == "hourly":
            return words
        start = self._wall_start(parse_zone(self.tz) if self.tz else UTC)
        if self.repeat == "weekly":
            days = self.days or [list(WEEKDAYS)[start.weekday()]]
            words += " on " + ", ".join(WEEKDAYS[day] for day in days)
        elif self.repeat == "monthly":
            words += f" on day {start.day}" + (" (or the last day)" if start.day > 28 else "")
        elif self.repeat == "yearly":
            words += f" on {start.day} {start:%B}"
        return f"{words} at {start.time().isoformat('seconds' if start.second else 'minutes')}"


class _Numbered(ABC):
    """A series whose points can be reached by number, however far from number 0."""

    @abstractmethod
    def nth(self, number: int) -> datetime: ...

    @abstractmethod
    def number_until(self, point: datetime) -> int:
        """The number of the last point at or before this one."""

    def after(self, point: datetime) -> datetime:
        return self.nth(self.number_until(point) + 1)

    def until(self, point: datetime) -> datetime:
        return self.nth(self.number_until(point))

    def count(self, start: datetime, stop: datetime) -> int:
        return self.number_until(stop) - self.number_until(start)


@dataclass
class _Weeks(_Numbered):
    monday: datetime
    step: timedelta
    days: list[timedelta]

    def nth(self, number: int) -> datetime:
        steps, day = divmod(number, len(self.days))
        return self.monday + steps * self.step + self.days[day]

    def number_until(self, point: datetime) -> int:
        steps, rest = divmod(point - self.monday, self.step)
        return steps * len(self.days) + bisect_right(self.days, rest) - 1


@dataclass
class _Months(_Numbered):
    start: datetime
    step: int

    def nth(self, number: int) -> datetime:
        year, month = divmod(self.start.year * 12 + self.start.month - 1 + number * self.step, 12)
        return self.start.replace(year, month + 1, min(self.start.day, monthrange(year, month + 1)[1]))

    def number_until(self, point: datetime) -> int:
        number = ((point.year - self.start.year) * 12 + point.month - self.start.month) // self.step
        return number if self.nth(number) <= point else number - 1


def _every(value: object, repeat: str) -> float:
    unit, most = REPEATS[repeat]
    if isinstance(value, bool) or not isinstance(value, int | float) or not value > 0:
        raise InvalidSchedule(f"'every' must be a positive number, not {shown(value)}.")
    if repeat == "none" and value != 1:
        raise InvalidSchedule("'every' needs a repeat, such as repeat='daily'.")
    if not 1 / 3600 <= value <= most:
        raise InvalidSchedule(f"'every' is out of range: a step is from 1 second to {most} {unit}s.")
    if value != int(value) and repeat != "hourly":
        raise InvalidSchedule(f"'every' must be a whole number of {unit}s; only hours can be split.")
    return int(value) if value == int(value) else value


def _days(values: object, repeat: str) -> tuple[str, ...]:
    if isinstance(values, str):
        values = values.replace(",", " ").split()
    if not isinstance(values, Iterable):
        raise InvalidSchedule(f"'days' must be a list such as ['mon', 'thu'], not {shown(values)}.")
    days = {_weekday(value) for value in values}
    if days and repeat != "weekly":
        raise InvalidSchedule(f"'days' goes with repeat='weekly', not {repeat!r}.")
    return tuple(day for day in WEEKDAYS if day in days)


def _weekday(value: object) -> str:
    word = value.strip().lower() if isinstance(value, str) else ""
    if word[:3] not in WEEKDAYS or not WEEKDAYS[word[:3]].lower().startswith(word):
        raise InvalidSchedule(f"Unknown weekday {shown(value)}. {one_of(value, WEEKDAYS)}")
    return word[:3]
