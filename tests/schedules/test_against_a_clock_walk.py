"""Compare the arithmetic with a walk of the clock, which shares no code with it."""

import random
from calendar import monthrange
from datetime import UTC, date, datetime, timedelta
from functools import cache
from zoneinfo import ZoneInfo

import pytest

from tasks_app.schedules import Calendar, Cron, Every

MINUTE = timedelta(minutes=1)
STEP = 5 * MINUTE
CLOCK_CHANGES = [
    ("America/New_York", "2027-03-14"),
    ("America/New_York", "2027-11-07"),
    ("Australia/Lord_Howe", "2027-04-04"),  # by half an hour
    ("Australia/Lord_Howe", "2027-10-03"),
    ("America/Santiago", "2027-04-04"),  # at midnight
    ("America/Santiago", "2027-09-05"),
    ("America/Havana", "2027-11-07"),  # midnight comes twice
    ("America/Nuuk", "2027-03-28"),  # a day's last hour is skipped
    ("Antarctica/Troll", "2027-03-28"),  # by two hours
    ("Antarctica/Troll", "2027-10-31"),
    ("Europe/Dublin", "2027-10-31"),  # winter is the exception
    ("Pacific/Chatham", "2027-09-26"),  # at 02:45
    ("America/St_Johns", "2010-11-07"),  # back into the day before
    ("Pacific/Apia", "2011-12-30"),  # a whole day is skipped
]
around_clock_changes = pytest.mark.parametrize(("zone", "day"), CLOCK_CHANGES)


@cache
def clock(zone, day):
    """Four days of (instant, what the clock shows), every five minutes."""
    first = datetime.fromisoformat(day).replace(tzinfo=UTC) - timedelta(days=2)
    instants = [first + STEP * step for step in range(4 * 288)]
    assert len({instant.astimezone(ZoneInfo(zone)).utcoffset() for instant in instants}) == 2
    return [(instant, instant.astimezone(ZoneInfo(zone)).replace(tzinfo=None)) for instant in instants]


def walk(readings, matches, follows_real_time=False):
    slots, furthest = [], readings[0][1]
    for instant, wall in readings[1:]:
        newly_passed = []
        while furthest < wall:
            furthest += STEP
            newly_passed.append(furthest)
        if any(map(matches, [wall] if follows_real_time else newly_passed)):
            slots.append(instant)
    return slots


def assert_agrees(schedule, slots, readings, rng):
    first, last = readings[0][0], readings[-1][0]
    assert list(schedule.between(first, last)) == slots, schedule
    assert schedule.past(last, len(slots)) == slots[::-1], schedule
    assert schedule.count_between(first, last) == len(slots), schedule
    change = next(at for at, wall in readings if wall - readings[0][1] != at - first)
    for _ in range(12):
        nudge = timedelta(microseconds=rng.choice([-1, 0, 1, rng.randrange(300_000_000)]))
        moment = change + STEP * rng.choice([0, rng.randint(-30, 30)]) + nudge
        earlier, later = [at for at in slots if at <= moment], [at for at in slots if at > moment]
        local = moment.astimezone(ZoneInfo(schedule.tz))
        assert not later or schedule.next_after(local) == later[0], (schedule, moment)
        assert not earlier or schedule.previous(local) == earlier[-1], (schedule, moment)
        assert schedule.count_between(first, local) == len(earlier), (schedule, moment)
        assert schedule.count_between(local, last) == len(later), (schedule, moment)


def field(rng, wildcards, values):
    if rng.random() < 0.3:
        return rng.choice(list(wildcards.items()))
    chosen = sorted(rng.sample(values, rng.randint(1, 4)))
    return ",".join(map(str, chosen)), chosen


@around_clock_changes
def test_cron(zone, day):
    rng, readings = random.Random(zone + day), clock(zone, day)
    for _ in range(15):
        minute, minutes = field(rng, {"*/15": range(0, 60, 15), "*/20": range(0, 60, 20)}, range(0, 60, 5))
        hour, hours = field(rng, {"*": range(24), "*/2": range(0, 24, 2)}, [0, 1, 2, 3, 4, 12, 23])
        weekday, weekdays = field(rng, {"*": range(7)}, range(7)) if rng.random() < 0.4 else ("*", range(7))

        def matches(wall, minutes=minutes, hours=hours, weekdays=weekdays):
            return wall.minute in minutes and wall.hour in hours and wall.isoweekday() % 7 in weekdays

        slots = walk(readings, matches, follows_real_time="*" in minute + hour)
        assert_agrees(Cron(f"{minute} {hour} * * {weekday}", zone), slots, readings, rng)


@around_clock_changes
def test_calendar_days(zone, day):
    rng, readings = random.Random(zone + day), clock(zone, day)
    for _ in range(10):
        every, hour, minute = rng.randint(1, 2), rng.choice([0, 1, 2, 23]), rng.choice([0, 15, 30, 45])
        start = datetime.fromisoformat(day) + timedelta(-rng.randint(5, 9000), hours=hour, minutes=minute)

        def matches(wall, start=start, every=every):
            return wall.time() == start.time() and (wall - start).days % every == 0

        assert_agrees(Calendar(start, "daily", every, tz=zone), walk(readings, matches), readings, rng)


@around_clock_changes
def test_elapsed_time_ignores_the_clock(zone, day):
    rng, readings = random.Random(zone + day), clock(zone, day)
    start, slots = readings[0][0], [instant for instant, _ in readings[18::18]]
    assert_agrees(Every(90 * MINUTE, start, tz=zone), slots, readings, rng)
    assert_agrees(Calendar(start, "hourly", 1.5, tz=zone), slots, readings, rng)


@pytest.mark.parametrize("repeat", ["weekly", "monthly", "yearly"])
def test_calendar_dates(repeat):
    rng, names = random.Random(repeat), ["mon", "tue", "wed", "thu", "fri", "sat", "sun"]
    for _ in range(15):
        start = date(2028, 1, 28) + timedelta(rng.choice([0, 1, 2, 3, 32, rng.randrange(365)]))
        every, days = rng.randint(1, 4), rng.sample(names, rng.randint(0, 3)) if repeat == "weekly" else []
        slots, week = [], 0
        for day in (start + timedelta(offset) for offset in range(1500)):
            week += day.weekday() == 0 and day != start
            months = (day.year - start.year) * 12 + day.month - start.month
            if repeat == "weekly":
                due = week % every == 0 and names[day.weekday()] in (days or [names[start.weekday()]])
            else:
                due = months % (every * 12 if repeat == "yearly" else every) == 0
                due = due and day.day == min(start.day, monthrange(day.year, day.month)[1])
            if due:
                slots.append(datetime(day.year, day.month, day.day, 9, tzinfo=UTC))
        schedule = Calendar(f"{start}T09:00", repeat, every, days, tz="UTC")
        long_before = datetime(2000, 1, 1, tzinfo=UTC)
        assert schedule.upcoming(long_before, len(slots)) == slots
        assert schedule.past(slots[-1], len(slots) + 1) == slots[::-1]
        assert schedule.count_between(long_before, slots[-1]) == len(slots)
