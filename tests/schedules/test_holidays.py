"""Holidays, by example and against a model that moves each slot by itself."""

import random
import sys
from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

import holidays
import pytest

from tasks_app.schedules import After, Calendar, Cron, InvalidSchedule, Schedule, days_off
from tasks_app.schedules.wallclock import first_instant

NEW_YORK = "America/New_York"


def days(schedule, after, count):
    slots = schedule.upcoming(datetime.fromisoformat(after).replace(tzinfo=UTC), count)
    return [f"{slot.astimezone(ZoneInfo(schedule.tz)):%m-%d %H:%M}" for slot in slots]


@pytest.mark.parametrize(
    ("policy", "may"), [("skip", "06-30 09:00"), ("previous", "05-28 09:00"), ("next", "06-01 09:00")]
)
def test_the_last_weekday_of_may_2027_is_memorial_day(policy, may):
    schedule = Cron("0 9 LW * *", NEW_YORK, holidays="US", on_holiday=policy)

    assert days(schedule, "2027-04-01", 2) == ["04-30 09:00", may]


@pytest.mark.parametrize(
    ("given", "day", "is_off"),
    [
        ("DE", "01-06", False),
        ("de-by", "01-06", True),
        ("DE-Bayern", "01-06", True),
        ("US", "03-26", False),
        ("NYSE", "03-26", True),
        ("US", "01-09", False),
        ("US, weekends", "01-09", True),
        (["IL", "weekends"], "01-08", True),
        (["IL", "weekends"], "01-10", False),
        (date(2027, 2, 2), "02-02", True),
        (["US", "2 Feb 2027"], "02-02", True),
    ],
)
def test_countries_subdivisions_markets_weekends_and_own_dates(given, day, is_off):
    assert (days(Cron("0 9 * * *", "UTC", holidays=given), f"2027-{day}", 1) != [f"{day} 09:00"]) == is_off


def test_slots_that_land_on_one_time_fire_once():
    schedule = Cron("0 9 * * 1-5", "Europe/Berlin", holidays="DE", on_holiday="next")

    assert days(schedule, "2027-03-25", 3) == ["03-25 09:00", "03-30 09:00", "03-31 09:00"]


def test_a_slot_may_move_out_of_the_start_and_the_end():
    first = Calendar(
        datetime(2027, 1, 1, 9, tzinfo=UTC), "monthly", tz="UTC", holidays="US", on_holiday="previous"
    )
    last = Cron("0 9 1 * *", "UTC", end="2027-01-02", holidays="US", on_holiday="next")

    assert days(first, "2026-01-01", 2) == ["12-31 09:00", "02-01 09:00"]
    assert days(last, "2026-12-15", 2) == ["01-04 09:00"]
    assert not last.has_ended(datetime(2027, 1, 4, 9, tzinfo=UTC))
    assert last.has_ended(datetime(2027, 1, 4, 10, tzinfo=UTC))


def modelled(plain, start, stop, country, own, policy):
    zone, public = ZoneInfo(plain.tz), holidays.country_holidays(country)
    slots = set()
    for slot in plain.between(start, stop):
        wall = slot.astimezone(zone).replace(tzinfo=None)
        if wall.date() not in public and wall.date() not in own:
            slots.add(slot)
        elif policy != "skip":
            step = timedelta(days=1 if policy == "next" else -1)
            while wall.date() in own or wall.date() in public or not public.is_working_day(wall.date()):
                wall += step
            slots.add(first_instant(wall, zone))
    return sorted(slots)


@pytest.mark.parametrize("seed", range(60))
def test_every_method_agrees_with_a_model(seed):
    chance = random.Random(seed)
    country, zone = chance.choice([("US", NEW_YORK), ("DE", "Europe/Berlin"), ("EG", "Africa/Cairo")])
    expression = chance.choice(
        ["0 9 * * *", "30 0,2,23 * * *", "15 */5 * * 0,5,6", "0 1 1,14,28 * *", "0 0 * * 1"]
    )
    policy = chance.choice(["skip", "previous", "next"])
    start = datetime(2027, chance.choice([2, 3, 9, 11]), 20, tzinfo=UTC)
    stop, margin = start + timedelta(days=70), timedelta(days=30)
    own = {start.date() + timedelta(days=chance.randrange(70)) for _ in range(20)}
    plain, schedule = (
        Cron(expression, zone),
        Cron(expression, zone, holidays=[country, *own], on_holiday=policy),
    )
    wide = modelled(plain, start - margin, stop + margin, country, own, policy)
    expected = [slot for slot in wide if start < slot <= stop]

    assert list(schedule.between(start, stop)) == expected
    assert schedule.past(stop, len(expected)) == expected[::-1]
    for _ in range(10):
        low, high = sorted(start + (stop - start) * chance.random() for _ in range(2))
        inside = [slot for slot in expected if low < slot <= high]
        assert list(schedule.between(low, high)) == inside
        assert schedule.previous(high) in (
            [slot for slot in wide if slot <= high][-1:] or [schedule.previous(start - margin)]
        )
        assert schedule.count_between(low, high) == len(inside)
        skipped = schedule.skipped_for_holidays(low, high)
        lost = plain.count_between(low, high) - len(inside) if policy == "skip" else 0
        assert sum(count for *_, count in skipped) == lost
        assert not skipped or schedule.next_holiday_check(low) <= skipped[0][0]


@pytest.mark.parametrize(
    ("schedule", "words"),
    [
        (Cron("@daily", "UTC", holidays="us"), "At 00:00 every day, except on US holidays (UTC)"),
        (
            Cron("@daily", holidays=["weekends", date(2027, 1, 4), "DE-BY"], on_holiday="next"),
            "At 00:00 every day, moved from DE-BY holidays, weekends and 2027-01-04 to the next working day",
        ),
        (After("b", "a", on="either", tz="UTC"), "After a or b succeeds or fails"),
    ],
)
def test_it_is_described_and_stored(schedule, words):
    assert schedule.describe() == words
    assert Schedule.from_json(schedule.to_json()) == schedule


def test_a_schedule_without_holidays_is_stored_as_it_always_was():
    assert Cron("@daily").to_json() == {
        "kind": "cron",
        "expression": "@daily",
        "tz": None,
        "start": None,
        "end": None,
    }


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"holidays": "USAA"}, "Did you mean 'USA'"),
        ({"holidays": "HolidayBase"}, "Unknown holidays"),
        ({"holidays": "DE-XX"}, "no subdivision 'XX'. Use one of BB"),
        ({"holidays": "01/02/2027"}, "ambiguous"),
        ({"holidays": "2027-02-30"}, "not a valid date"),
        ({"holidays": [7]}, "a date or the code"),
        ({"holidays": holidays.country_holidays("US")}, "are like 'US'"),
        ({"holidays": "US", "on_holiday": "prev"}, "Did you mean 'previous'"),
        ({"on_holiday": "next"}, "needs holidays"),
        ({"holidays": "weekends"}, "would never fire"),
    ],
)
def test_bad_input_is_refused(given, cause):
    with pytest.raises(InvalidSchedule, match=cause):
        Cron("0 9 * * sat", "UTC", **given)


def test_without_the_extra_only_public_holidays_are_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "holidays.registry", None)
    days_off._places.cache_clear()

    assert days(Cron("@daily", "UTC", holidays="2027-01-02, weekends"), "2027-01-01", 1) == ["01-04 00:00"]
    with pytest.raises(InvalidSchedule, match=r"pip install 'django-belfry\[holidays\]'"):
        Cron("@daily", holidays="FR")
