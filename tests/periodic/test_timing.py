"""When rows are due."""

import random
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from celery.schedules import crontab
from django_celery_beat.models import (
    ClockedSchedule,
    CrontabSchedule,
    IntervalSchedule,
    PeriodicTask,
    SolarSchedule,
)

from tasks_app.celery.periodic.timing import next_slot

HOURLY = IntervalSchedule(id=1, every=1, period="hours")


def utc(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC)


def cron(zone="UTC", **fields):
    return CrontabSchedule(id=1, timezone=ZoneInfo(zone), **fields)


def slots(after, count, **schedule):
    found = [utc(after)]
    for _ in range(count):
        found.append(next_slot(PeriodicTask(last_run_at=found[-1], **schedule), None))
    return [f"{slot:%Y-%m-%d %H:%M}" for slot in found[1:]]


def test_the_day_of_the_month_and_the_weekday_must_both_match():
    friday_13 = cron("Asia/Tokyo", minute="0", hour="6", day_of_month="13", day_of_week="fri")
    assert slots("2027-01-01", 2, crontab=friday_13) == ["2027-08-12 21:00", "2028-10-12 21:00"]


def test_a_crontab_fires_once_over_each_clock_change():
    nightly = cron("Europe/Berlin", minute="30", hour="2")
    assert slots("2027-03-27 12:00", 2, crontab=nightly) == ["2027-03-28 01:00", "2027-03-29 00:30"]
    assert slots("2027-10-30 12:00", 2, crontab=nightly) == ["2027-10-31 00:30", "2027-11-01 01:30"]


def test_crontabs_agree_with_celery():
    choices = {
        "minute": ["*", "0", "*/15", "5,50", "10-20/3"],
        "hour": ["*", "0", "*/5", "22-3", "9-17"],
        "day_of_week": ["*", "0", "fri-mon", "*/2", "mon,wed"],
        "day_of_month": ["*", "1", "28-31", "*/10"],
        "month_of_year": ["*", "feb", "*/3", "11-2"],
    }
    dice = random.Random(4)
    for _ in range(200):
        fields = {name: dice.choice(values) for name, values in choices.items()}
        ran = utc("2027-01-01") + timedelta(seconds=dice.randrange(10**8))
        by_celery = ran + crontab(**fields, nowfun=lambda ran=ran: ran).remaining_estimate(ran)
        assert next_slot(PeriodicTask(last_run_at=ran, crontab=cron(**fields)), None) == by_celery, fields


def test_the_sun_rises_once_a_day():
    greenwich = SolarSchedule(id=1, event="sunrise", latitude=51.4769, longitude=0)
    rises = slots("2027-06-20", 3, solar=greenwich)
    assert [rise[:-1] for rise in rises] == [f"2027-06-{day} 03:4" for day in (20, 21, 22)]


@pytest.mark.parametrize(
    ("fields", "passed", "expected"),
    [
        ({"interval": HOURLY}, None, "10:10"),
        ({"interval": HOURLY, "last_run_at": "08:30"}, None, "09:30"),
        ({"interval": HOURLY, "last_run_at": "08:30"}, "09:45", "10:45"),
        ({"interval": HOURLY, "start_time": "09:20"}, None, "09:20"),
        ({"interval": HOURLY, "start_time": "09:20"}, "09:20", "10:20"),
        ({"interval": HOURLY, "start_time": "15:00", "last_run_at": "08:30"}, None, "15:00"),
        ({"crontab": cron(minute="0"), "start_time": "15:00"}, None, "15:00"),
        ({"crontab": cron(minute="0"), "start_time": "15:01"}, None, "16:00"),
        ({"clocked": ClockedSchedule(id=1, clocked_time=utc("2027-05-01 08:00"))}, None, "08:00"),
        ({"clocked": ClockedSchedule(id=1, clocked_time=utc("2027-05-01 08:00"))}, "08:00", None),
    ],
)
def test_where_counting_starts(fields, passed, expected):
    def that_day(value):
        return utc(f"2027-05-01 {value}") if isinstance(value, str) else value

    row = PeriodicTask(date_changed=that_day("09:10"), **{name: that_day(v) for name, v in fields.items()})
    assert next_slot(row, that_day(passed)) == that_day(expected)
