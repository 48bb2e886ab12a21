"""Schedules whose slots keep clear of holidays."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date, datetime, time, tzinfo
from functools import lru_cache

from tasks_app.schedules import days_off
from tasks_app.schedules.base import EARLIEST, as_instant, as_period
from tasks_app.schedules.days_off import DAY
from tasks_app.schedules.errors import InvalidSchedule, one_of, shown
from tasks_app.schedules.timed import Timed
from tasks_app.schedules.wallclock import TICK, Series, first_instant, wall_time

SKIP = "skip"
WAYS = {SKIP: 0, "previous": -1, "next": 1}
# A search gives up after so many days whose slots were all skipped.
MOST_DAYS_SEARCHED = 2000


class Observing(Timed):
    """A slot on a holiday is skipped, or moves to its time of day on the previous or next working day.

    The start and the end apply to where a slot was before it moved.
    """

    holidays: tuple[str, ...]
    on_holiday: str

    def has_ended(self, moment: datetime) -> bool:
        # The last slot may have moved past the end.
        return super().has_ended(moment) and not (self.holidays and self.next_after(moment - TICK))

    def is_moved(self, slot: datetime) -> bool:
        """Whether this slot is there only because a holiday has moved it."""
        return self._unmoved(self._zone(slot)).until(as_instant(slot)) != slot

    def next_holiday_check(self, moment: datetime) -> datetime | None:
        if not self.holidays or self.on_holiday != SKIP:
            return None
        instant, zone = as_instant(moment), self._zone(moment)
        holiday = days_off.next_holiday(self.holidays, instant.astimezone(zone).date())
        return self._unmoved(zone).after(max(instant, _edge(holiday, -1, zone)))

    def skipped_for_holidays(self, start: datetime, stop: datetime) -> list[tuple[datetime, datetime, int]]:
        if not self.holidays or self.on_holiday != SKIP:
            return []
        zone = self._zone(start)
        return list(_AroundHolidays(self, self._unmoved(zone), zone).on_holidays(*as_period(start, stop)))

    def unknown_holidays(self, start: datetime, stop: datetime) -> list[tuple[str, int]]:
        if not self.holidays or (first := self.next_after(start)) is None:
            return []
        last, zone = max(first, self.previous(stop) or first), self._zone(start)
        years = range(first.astimezone(zone).year, last.astimezone(zone).year + 1)
        return [(code, year) for year in years for code in days_off.unknown_in(self.holidays, year)]

    def _slots(self, zone: tzinfo) -> Series:
        unmoved = self._unmoved(zone)
        return _AroundHolidays(self, unmoved, zone) if self.holidays else unmoved

    def _exceptions_in_words(self) -> str:
        if not self.holidays:
            return ""
        days = days_off.in_words(self.holidays)
        if self.on_holiday == SKIP:
            return f", except on {days}"
        return f", moved from {days} to the {self.on_holiday} working day"

    def _set_holidays(self, holidays: object, on_holiday: object) -> None:
        """A constructor's last step."""
        if not isinstance(on_holiday, str) or (policy := on_holiday.strip().lower()) not in WAYS:
            raise InvalidSchedule(f"on_holiday cannot be {shown(on_holiday)}. {one_of(on_holiday, WAYS)}")
        self._set(holidays=days_off.checked_holidays(holidays), on_holiday=policy)
        if policy != SKIP and not self.holidays:
            raise InvalidSchedule(f"on_holiday={policy!r} needs holidays, such as holidays='US'.")
        may_skip_all = policy == SKIP and (self.end or days_off.WEEKENDS in self.holidays)
        if self.holidays and may_skip_all and self.tz and self.next_after(EARLIEST) is None:
            raise InvalidSchedule("The schedule would never fire: each of its slots is on a holiday.")


@dataclass(slots=True)
class _AroundHolidays:
    schedule: Observing
    unmoved: Series
    zone: tzinfo

    def after(self, instant: datetime) -> datetime | None:
        return self._nearest(instant, 1)

    def until(self, instant: datetime) -> datetime | None:
        return self._nearest(instant, -1)

    def count(self, start: datetime, stop: datetime) -> int:
        total = self.unmoved.count(start, stop) - sum(count for *_, count in self.on_holidays(start, stop))
        if self.schedule.on_holiday == SKIP:
            return total
        first, last = self._furthest_source(self._day(start), -1), self._furthest_source(self._day(stop), 1)
        arrived = {
            slot for day in self._holidays(first, last) for slot in _moved(self.schedule, day, self.zone)
        }
        return total + sum(start < slot <= stop and self.unmoved.until(slot) != slot for slot in arrived)

    def on_holidays(self, start: datetime, stop: datetime) -> Iterator[tuple[datetime, datetime, int]]:
        for day in self._holidays(self._day(start), self._day(stop)):
            low, high = max(start, _edge(day, -1, self.zone)), min(stop, _edge(day, 1, self.zone))
            if (first := self.unmoved.after(low)) and first <= high:
                yield first, self.unmoved.until(high) or first, self.unmoved.count(low, high)

    def _nearest(self, instant: datetime, way: int) -> datetime | None:
        """Walk the days that have slots, until no further one can move a slot closer than the best."""
        look, closest = (self.unmoved.after, min) if way > 0 else (self.unmoved.until, max)
        holidays, today = self.schedule.holidays, self._day(instant)
        origin = self._furthest_source(today, -way)
        is_plain = origin == today and not days_off.is_holiday(holidays, today)
        cursor = instant if is_plain else _edge(origin, -way, self.zone)
        best, last_day = None, None
        for _ in range(MOST_DAYS_SEARCHED):
            if (slot := look(cursor)) is None:
                break
            day = self._day(slot)
            if last_day and (day - last_day).days * way > 0:
                break
            if days_off.is_holiday(holidays, day):
                slot = self._nearest_moved(day, instant, way)
            elif (slot > instant) != (way > 0):
                slot = own if (own := look(instant)) and self._day(own) == day else None
            if slot:
                best = closest(best or slot, slot)
                last_day = self._furthest_source(self._day(best), way)
            if day == last_day:
                break
            cursor = _edge(day, way, self.zone)
        return best

    def _nearest_moved(self, holiday: date, instant: datetime, way: int) -> datetime | None:
        moved = () if self.schedule.on_holiday == SKIP else _moved(self.schedule, holiday, self.zone)
        index = bisect_right(moved, instant) - (way < 0)
        return moved[index] if 0 <= index < len(moved) else None

    def _furthest_source(self, day: date, way: int) -> date:
        """The furthest day, that way from this one, whose slots can move onto it or over it."""
        if WAYS[self.schedule.on_holiday] != -way:
            return day
        return (day, *days_off.adjoining(self.schedule.holidays, day, way))[-1]

    def _holidays(self, first: date, last: date) -> Iterator[date]:
        days = map(date.fromordinal, range(first.toordinal(), last.toordinal() + 1))
        return (day for day in days if days_off.is_holiday(self.schedule.holidays, day))

    def _day(self, instant: datetime) -> date:
        return instant.astimezone(self.zone).date()


@lru_cache(maxsize=256)
def _moved(schedule: Observing, holiday: date, zone: tzinfo) -> tuple[datetime, ...]:
    """Where the slots of a holiday land, in order."""
    target = days_off.working_day(schedule.holidays, holiday, WAYS[schedule.on_holiday])
    unmoved, landed = schedule._unmoved(zone), set()  # noqa: SLF001
    slot = unmoved.after(_edge(holiday, -1, zone))
    while slot and slot <= _edge(holiday, 1, zone):
        landed.add(first_instant(datetime.combine(target, wall_time(slot, zone).time()), zone))
        slot = unmoved.after(slot)
    return tuple(sorted(landed))


@lru_cache(maxsize=4096)
def _edge(day: date, way: int, zone: tzinfo) -> datetime:
    """The last instant of the day (1), or of the day before (-1)."""
    return first_instant(datetime.combine(day + DAY if way > 0 else day, time()), zone) - TICK
