"""Cron expressions, with the meaning that Debian's cron gives them.

cronsim parses the fields, matches days and explains. Its iterator is not used: around a clock change
it can return the past, and it does not visit the same times in both directions.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from functools import lru_cache
from random import Random
from typing import Self

from cronsim import CronSim, CronSimError
from cronsim.cronsim import Field

from tasks_app.schedules.days_off import Holidays
from tasks_app.schedules.errors import InvalidSchedule, NeverFires, one_of, shown
from tasks_app.schedules.observance import SKIP, Observing
from tasks_app.schedules.wallclock import HORIZON, FixedTimes, RealTimes, Series

MACROS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
FIELDS = {
    Field.MINUTE: ("minute", "0-59"),
    Field.HOUR: ("hour", "0-23"),
    Field.DAY: ("day of month", "1-31 or L"),
    Field.MONTH: ("month", "1-12 or jan-dec"),
    Field.DOW: ("day of week", "0-7, sun-sat, 5L or tue#2"),
}
LONGEST_EXPRESSION = 1000
_RANDOM_RANGE = re.compile(r"([0-9]*|[A-Za-z]{3})~([0-9]*|[A-Za-z]{3})")
_WHOLE_RANGES = dict(zip(FIELDS, [(0, 59), (0, 23), (1, 31), (1, 12), (0, 6)], strict=True))
_DAY = timedelta(days=1)
_ANY_MOMENT = datetime(2000, 1, 1, tzinfo=UTC)


@dataclass(frozen=True, init=False)
class Cron(Observing):
    """Five cron fields or a macro such as `@daily`. `expression` stays as it was typed."""

    kind = "cron"
    expression: str
    tz: str | None = None
    start: datetime | None = None
    end: datetime | None = None
    holidays: tuple[str, ...] = ()
    on_holiday: str = SKIP

    def __init__(
        self,
        expression: str,
        tz: str | tzinfo | None = None,
        start: datetime | None = None,
        end: datetime | None = None,
        holidays: Holidays = (),
        on_holiday: str = SKIP,
    ) -> None:
        if not isinstance(expression, str):
            raise InvalidSchedule(f"A cron expression must be text, not {shown(expression)}.")
        _pattern(expression)
        self._set(expression=expression)
        self._set_zone_and_bounds(tz, start, end)
        self._set_holidays(holidays, on_holiday)

    @classmethod
    def from_lists(
        cls,
        minutes: Iterable[int | str],
        hours: Iterable[int | str],
        weekdays: Iterable[int | str],
        tz: str | tzinfo | None = None,
    ) -> Self:
        """Fire at every combination. Weekdays are 0-6 from Sunday, which the expression writes as 7."""
        minute = _numbers("minutes", minutes, 59)
        hour = _numbers("hours", hours, 23)
        weekday = {day or 7 for day in _numbers("weekdays", weekdays, 6)}
        lists = (",".join(map(str, sorted(numbers))) for numbers in (minute, hour, weekday))
        return cls("{} {} * * {}".format(*lists), tz)

    def _series(self, zone: tzinfo) -> Series:
        pattern = _pattern(self.expression)
        return RealTimes(pattern, zone) if pattern.is_wildcard else FixedTimes(pattern, zone)

    def _words(self) -> str:
        return _pattern(self.expression).parsed.explain()


class _Pattern:
    """The wall times that five valid fields match."""

    def __init__(self, fields: list[str]) -> None:
        self.parsed = CronSim(" ".join(fields), _ANY_MOMENT)
        self.is_wildcard = fields[0].startswith("*") or fields[1].startswith("*")
        self.hours, self.minutes = sorted(self.parsed.hours), sorted(self.parsed.minutes)
        self.per_day = len(self.hours) * len(self.minutes)

    def after(self, wall: datetime) -> datetime | None:
        passed = self._passed(wall)
        if passed < self.per_day and self._matches(wall.date()):
            return self._nth(wall.date(), passed)
        day = self._nearest_day(wall.date(), _DAY)
        return self._nth(day, 0) if day else None

    def until(self, wall: datetime) -> datetime | None:
        if passed := self._passed(wall):
            return self._nth(wall.date(), passed - 1)
        day = self._nearest_day(wall.date(), -_DAY)
        return self._nth(day, self.per_day - 1) if day else None

    def count(self, start: datetime, stop: datetime) -> int:
        days = map(date.fromordinal, range(start.toordinal(), stop.toordinal()))
        return sum(map(self._matches, days)) * self.per_day + self._passed(stop) - self._passed(start)

    def _matches(self, day: date) -> bool:
        return day.month in self.parsed.months and self.parsed.match_day(day)

    def _passed(self, wall: datetime) -> int:
        """How many of that day's times lie at or before the wall time."""
        if not self._matches(wall.date()):
            return 0
        this_hour = bisect_right(self.minutes, wall.minute) if wall.hour in self.parsed.hours else 0
        return bisect_left(self.hours, wall.hour) * len(self.minutes) + this_hour

    def _nth(self, day: date, number: int) -> datetime:
        hour, minute = divmod(number, len(self.minutes))
        return datetime.combine(day, time(self.hours[hour], self.minutes[minute]))

    def _nearest_day(self, origin: date, step: timedelta) -> date | None:
        day = origin + step
        while abs(day - origin) < HORIZON:
            if day.month not in self.parsed.months:
                first = day.replace(day=1)
                day = (first + 31 * _DAY).replace(day=1) if step == _DAY else first - _DAY
            elif self.parsed.match_day(day):
                return day
            else:
                day += step
        return None


@lru_cache(maxsize=4096)
def _pattern(expression: str) -> _Pattern:
    fields = _split(expression)
    try:
        pattern = _Pattern(fields)
    except CronSimError:
        # With every field valid by itself, what cronsim refused is a date such as 30 February.
        for field, text in zip(FIELDS, fields, strict=True):
            _check_field(field, text)
    else:
        if pattern.after(_ANY_MOMENT.replace(tzinfo=None)):
            return pattern
    raise NeverFires(
        f"The cron expression {shown(expression)} would never fire: no date matches it. "
        "For a month's last day, write L."
    )


def _split(expression: str) -> list[str]:
    if len(expression) > LONGEST_EXPRESSION:
        raise InvalidSchedule(f"A cron expression has at most {LONGEST_EXPRESSION} characters.")
    macro = expression.strip().lower()
    if macro == "@reboot":
        raise InvalidSchedule("@reboot is not a time. Use Autorun() to run when the scheduler starts.")
    if macro.startswith("@") and macro not in MACROS:
        raise InvalidSchedule(f"Unknown cron macro {shown(expression)}. {one_of(macro, MACROS)}")
    fields = MACROS.get(macro, expression).split()
    if len(fields) != len(FIELDS):
        advice = " There is none for seconds or years: for seconds, use --every or Every(...)."
        raise InvalidSchedule(
            "A cron expression has 5 fields (minute, hour, day of month, month, day of week), "
            f"but {shown(expression)} has {len(fields)}.{advice if len(fields) > len(FIELDS) else ''}"
        )
    return fields


def _check_field(field: Field, text: str) -> None:
    try:
        field.parse(text.upper())
    except CronSimError:
        name, values = FIELDS[field]
        advice = f"Use {values}, with *, lists (1,5), rising ranges (1-5) or steps (*/2)."
        if text == "?":
            advice = "Write * instead."
        elif field is Field.DOW and text.lower().endswith("-sun"):
            advice = f"At the end of a range, write Sunday as 7: {shown(text[:-3] + '7')}."
        raise InvalidSchedule(f"Bad {name} {shown(text)} in the cron expression. {advice}") from None


def without_random_ranges(fields: list[str], seed: str) -> list[str]:
    """Put one value in the place of each range such as `10~20` or `~`. The same seed gives the same."""

    def pick(field: Field, term: str) -> str:
        if (bounds := _RANDOM_RANGE.fullmatch(term)) is None:
            return term
        low, high = _WHOLE_RANGES[field]
        span = f"{bounds[1] or low}-{bounds[2] or high}"
        _check_field(field, span)
        values = sorted(value for value in field.parse(span.upper()) if isinstance(value, int))
        if field is Field.DAY:
            values = [day for day in values if day <= 28] or values  # So that no month is left out.
        return str(Random(f"{field.name} {term} {seed}").choice(values))

    if len(fields) != len(FIELDS) or sum(map(len, fields)) > LONGEST_EXPRESSION:
        return fields
    return [
        ",".join(pick(field, term) for term in text.split(","))
        for field, text in zip(FIELDS, fields, strict=True)
    ]


def _numbers(name: str, values: object, highest: int) -> set[int]:
    items = (
        list(values) if isinstance(values, Iterable) and not isinstance(values, str | bytes | dict) else []
    )
    if not items:
        raise InvalidSchedule(f"The {name} must be a list of at least one number, not {shown(values)}.")
    for item in items:
        if not re.fullmatch(r"[0-9]{1,2}", str(item).strip()) or int(item) > highest:
            raise InvalidSchedule(f"The {name} must be whole numbers from 0 to {highest}, not {shown(item)}.")
    return set(map(int, items))
