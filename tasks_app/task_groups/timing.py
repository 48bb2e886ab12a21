"""The scheduling properties of a group, and the schedule that they stand for."""

from datetime import datetime, timedelta
from typing import Annotated, Self

import msgspec
from msgspec import Meta

from tasks_app.exceptions import InvalidInput
from tasks_app.schedules import Autorun, Calendar, Manual, Schedule
from tasks_app.schedules.calendars import REPEATS
from tasks_app.schedules.intervals import EPOCH
from tasks_app.schedules.parsing import parse_zone
from tasks_app.schedules.timed import resolve
from tasks_app.task_groups.constants import NONE, WEEKLY, YEARLY

DAYS = ("sun", "mon", "tue", "wed", "thu", "fri", "sat")  # In the order of their bits.
MILLISECOND = timedelta(milliseconds=1)
# Before March 1973. A smaller number is surely meant as seconds.
EARLIEST_DATE = 10**11

Date = Annotated[float, Meta(ge=0, le=2 * 10**14)] | None
TimingValues = dict[str, float | bool | None]


class Timing(msgspec.Struct, frozen=True):
    start_date: Date = None
    end_date: Date = None
    repeat_type: Annotated[int, Meta(ge=NONE, le=YEARLY)] = NONE
    repeat_frequency: Annotated[float, Meta(gt=0)] = 1
    repeat_days: Annotated[int, Meta(ge=0, lt=1 << len(DAYS))] = 0
    autorun: bool = False

    @classmethod
    def of(cls, group: object) -> Self:
        try:
            timing = msgspec.convert(group, cls, from_attributes=True)
        except msgspec.ValidationError as error:
            raise InvalidInput(f"The group's schedule is not valid: {error}.") from None
        for date in timing.start_date, timing.end_date:
            if date and date < EARLIEST_DATE:
                raise InvalidInput(f"The date {date:.0f} looks like seconds. Dates are in milliseconds.")
        return timing

    def schedule(self, zone: str) -> Schedule:
        if self.autorun:
            return Autorun()
        if self.start_date is None:
            if self.repeat_type != NONE:
                raise InvalidInput("A group that repeats needs a start_date to count from.")
            return Manual()
        days = [day for bit, day in enumerate(DAYS) if self.repeat_days >> bit & 1]
        return Calendar(
            start=EPOCH + self.start_date * MILLISECOND,
            repeat=list(REPEATS)[self.repeat_type],
            every=1 if self.repeat_type == NONE else self.repeat_frequency,
            days=days if self.repeat_type == WEEKLY else (),
            end=EPOCH + self.end_date * MILLISECOND if self.end_date else None,
            tz=zone,
        )


def properties_of(schedule: Schedule) -> TimingValues:
    """The properties that a schedule decides, whichever way it was written. It ignores the others."""
    if isinstance(schedule, Autorun):
        return {"autorun": True}
    if not isinstance(schedule, Calendar):
        return {"autorun": False, "start_date": None, "repeat_type": NONE}
    zone, repeat_type = parse_zone(schedule.tz or "UTC"), list(REPEATS).index(schedule.repeat)
    decided: TimingValues = {
        "autorun": False,
        "start_date": milliseconds(resolve(schedule.start, zone)),
        "end_date": milliseconds(schedule.end and resolve(schedule.end, zone)),
        "repeat_type": repeat_type,
    }
    frequency = {} if repeat_type == NONE else {"repeat_frequency": schedule.every}
    days = (
        {"repeat_days": sum(1 << DAYS.index(day) for day in schedule.days)} if repeat_type == WEEKLY else {}
    )
    return decided | frequency | days


def milliseconds(moment: datetime | None) -> int | None:
    return None if moment is None else (moment - EPOCH) // MILLISECOND
