import json
import pickle
from dataclasses import FrozenInstanceError
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tasks_app.exceptions import InvalidInput
from tasks_app.schedules import Autorun, Calendar, Cron, Every, InvalidSchedule, Manual, Once, Schedule

at = datetime.fromisoformat
NOW = at("2027-01-01T14:00Z")
NINE = at("2027-03-01T09:00")
SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=200)
DESCRIBED = {
    Cron("30 2 * * *", "europe/berlin"): "At 02:30 every day (Europe/Berlin)",
    Cron("@hourly", end=NINE): "At the start of every hour, until 2027-03-01 09:00",
    Every(timedelta(minutes=90)): "Every 1 hour 30 minutes",
    Every(0.25, NOW): "Every 0.25 seconds, from 2027-01-01 14:00 UTC",
    Once(NOW, "Asia/Tokyo"): "Once, at 2027-01-01 23:00 (Asia/Tokyo)",
    Calendar(NINE): "Once, at 2027-03-01 09:00",
    Calendar(NINE, "hourly", 1.5): "Every 1.5 hours, from 2027-03-01 09:00",
    Calendar(NINE, "weekly", 2, ["Thursday", "mon"], tz="UTC"): (
        "Every 2 weeks on Monday, Thursday at 09:00, from 2027-03-01 09:00 (UTC)"
    ),
    Calendar(at("2027-01-31"), "monthly"): (
        "Every month on day 31 (or the last day) at 00:00, from 2027-01-31 00:00"
    ),
    Calendar(NINE, "yearly", 100): "Every 100 years on 1 March at 09:00, from 2027-03-01 09:00",
    Manual(): "Only when run by hand",
    Autorun("web1"): "When the scheduler starts on web1",
}


@pytest.mark.parametrize(("schedule", "words"), DESCRIBED.items(), ids=DESCRIBED.values())
def test_a_schedule_is_a_value(schedule, words):
    assert schedule.describe() == str(schedule) == words
    stored = Schedule.from_json(json.loads(json.dumps(schedule.to_json())))
    assert DESCRIBED[stored] == DESCRIBED[pickle.loads(pickle.dumps(schedule))] == words
    with pytest.raises(FrozenInstanceError):
        schedule.kind = "other"


@pytest.mark.parametrize("schedule", DESCRIBED, ids=str)
def test_the_ends_of_time_have_no_slots(schedule):
    zone = ZoneInfo("Pacific/Kiritimati")
    first, last = datetime.min.replace(tzinfo=zone), datetime.max.replace(tzinfo=zone)
    assert schedule.next_after(last) is schedule.previous(first) is None
    assert (schedule.next_after(first) is None) == (schedule.previous(last) is None)


def test_a_start_time_neither_hastens_nor_loses_the_first_run():
    assert Cron("0 15 * * *", "UTC", start=at("2027-01-01T13:58Z")).next_after(NOW) == at("2027-01-01T15:00Z")
    start = at("2027-02-03T04:05Z")
    assert Every(timedelta(days=14), start).upcoming(NOW, 2) == [start, start + timedelta(days=14)]


def test_a_daily_job_keeps_its_hour_when_the_clocks_change():
    slots = Cron("4 16 * * *", "America/New_York").upcoming(at("2027-03-13T00:00Z"), 2)
    assert slots == [at("2027-03-13T21:04Z"), at("2027-03-14T20:04Z")]


@pytest.mark.parametrize("slot", [at("2027-03-28T01:00Z"), at("2027-10-31T00:30Z")])
def test_a_missing_or_repeated_hour_neither_skips_nor_doubles(slot):
    start, stop = slot - timedelta(hours=6), slot + timedelta(hours=6)
    assert list(Cron("30 2 * * *", "Europe/Paris").between(start, stop)) == [slot]
    quarters = [start + timedelta(minutes=15 * step) for step in range(1, 49)]
    assert list(Cron("*/15 * * * *", "Europe/Paris").between(start, stop)) == quarters


@pytest.mark.parametrize(("zone", "slot"), [("America/Los_Angeles", "15:00"), ("Asia/Kolkata", "01:30")])
def test_a_far_zone_fires_once_a_day(zone, slot):
    slots = Cron("0 7 * * *", zone).between(at("2027-01-04T00:00Z"), at("2027-01-05T00:00Z"))
    assert list(slots) == [at(f"2027-01-04T{slot}Z")]


def test_either_day_field_may_match():
    assert Cron("0 22 1-7 * 6").count_between(at("2027-01-01T00:00Z"), at("2027-02-01T00:00Z")) == 11


def test_month_ends_and_leap_days():
    assert Cron("0 0 L 2 *").upcoming(NOW, 2) == [at("2027-02-28T00:00Z"), at("2028-02-29T00:00Z")]
    assert Cron("0 0 29 2 *").next_after(NOW) == at("2028-02-29T00:00Z")
    assert Cron("0 0 * 2 sun#5").next_after(at("2088-03-01T00:00Z")) == at("2128-02-29T00:00Z")


def test_a_wildcard_job_that_lies_wholly_in_the_skipped_hour_has_no_next_slot():
    assert Cron("* 2 * 3 0L", "Europe/Berlin").next_after(NOW) is None


def test_years_of_downtime_are_counted_exactly():
    later = NOW + timedelta(days=3650)
    assert Every(timedelta(seconds=1)).count_between(NOW, later) == 3650 * 86_400
    assert Cron("* * * * *", "Europe/Berlin").count_between(NOW, later) == 3650 * 1440
    assert Cron("30 2 * * *", "Europe/Berlin").count_between(NOW, later) == 3650


def test_a_grid_without_a_start_counts_from_the_epoch():
    assert Every("7s").next_after(NOW).timestamp() == (NOW.timestamp() // 7 + 1) * 7


def test_start_and_end_are_both_included():
    end = NOW + timedelta(hours=1)
    for schedule in (Cron("@hourly", "UTC", NOW, end), Every("1h", NOW, end)):
        assert schedule.upcoming(at("2020-01-01T00:00Z"), 5) == [NOW, end]
        assert schedule.past(at("2030-01-01T00:00Z"), 5) == [end, NOW]


def test_a_default_zone_fills_in_only_where_there_is_none():
    assert Cron("@daily").with_default_zone("Asia/Tokyo") == Cron("@daily", "Asia/Tokyo")
    assert Cron("@daily", "UTC").with_default_zone("Asia/Tokyo").tz == "UTC"
    assert Once(NINE).with_default_zone("Asia/Tokyo").upcoming(NOW, 2) == [at("2027-03-01T00:00Z")]
    assert Calendar(NINE.replace(tzinfo=ZoneInfo("Asia/Tokyo"))).with_default_zone("UTC").tz == "Asia/Tokyo"
    assert Manual().with_default_zone("UTC") == Manual()


def test_without_a_zone_the_moment_lends_its_own():
    moment = at("2027-10-31T01:45").replace(tzinfo=ZoneInfo("Europe/Berlin"))
    slots = Cron("0 * * * *").upcoming(moment, 3)
    assert [f"{slot:%H:%M%z}" for slot in slots] == ["02:00+0200", "02:00+0100", "03:00+0100"]
    assert [slot.isoformat() for slot in Cron("0 * * * *").past(slots[-1], 3)[::-1]] == [
        slot.isoformat() for slot in slots
    ]


def test_lists_are_sorted_and_sunday_is_written_as_seven():
    assert Cron.from_lists([40, "5"], [8], [0, 4], "UTC") == Cron("5,40 8 * * 4,7", "UTC")


def test_naive_moments_and_backward_periods_are_refused():
    with pytest.raises(InvalidInput, match="with a time zone"):
        Cron("@daily").next_after(NINE)
    with pytest.raises(InvalidInput, match="after it stops"):
        Cron("@daily").between(NOW, NOW - timedelta(seconds=1))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Cron("0 0 9 * * *"), "has 6.*--every or Every"),
        (lambda: Cron("0 24 * * *"), "Bad hour '24'"),
        (lambda: Cron("0 0 ? * 1"), r"Bad day of month '\?'.*Write \*"),
        (lambda: Cron("0 0 * * mon-sun"), "'mon-7'"),
        (lambda: Cron("0 0 31 2 *"), "never fire"),
        (lambda: Cron("0 0 */31 * 1#2"), "never fire"),
        (lambda: Cron("@dialy"), "Did you mean '@daily'"),
        (lambda: Cron("@reboot"), "Autorun"),
        (lambda: Cron("1" * 9000 + " * * * *"), "at most 1000"),
        (lambda: Cron("@daily", "Berlin"), "Did you mean 'Europe/Berlin'"),
        (lambda: Cron("@yearly", "UTC", NOW, NINE), "never fire"),
        (lambda: Cron.from_lists([0], [0], [7]), "weekdays .* 0 to 6, not 7"),
        (lambda: Cron.from_lists([], [0], [0]), "minutes must be a list"),
        (lambda: Cron.from_lists([0], "12", [0]), "hours must be a list"),
        (lambda: Every(timedelta()), "at least 1 millisecond"),
        (lambda: Every(float("nan")), "at least 1 millisecond"),
        (lambda: Every("1h", NINE, NOW, "UTC"), "before the start"),
        (lambda: Every("1h", NOW, NINE), "Only one of start and end"),
        (lambda: Once(None), "must be a datetime"),
        (lambda: Calendar(NINE, "weakly"), "Did you mean 'weekly'"),
        (lambda: Calendar(NINE, "daily", 1.5), "whole number of days"),
        (lambda: Calendar(NINE, "daily", 0), "positive"),
        (lambda: Calendar(NINE, "daily", days=["mon"]), "goes with repeat='weekly'"),
        (lambda: Calendar(NINE, "weekly", days=["monkey"]), "Unknown weekday"),
        (lambda: Schedule.from_json({"kind": "cron", "expression": "0 0 31 2 *"}), "never fire"),
        (lambda: Schedule.from_json({"kind": "cron"}), "needs the field 'expression'"),
        (lambda: Schedule.from_json({"kind": "manual", "tz": "UTC"}), "no field 'tz'"),
        (lambda: Schedule.from_json({"kind": []}), "Unknown kind"),
        (lambda: Schedule.from_json(None), "JSON object"),
    ],
)
def test_refusals_name_the_cause(build, message):
    with pytest.raises(InvalidSchedule, match=message):
        build()


def assert_refused_or_usable(data):
    try:
        schedule = Schedule.from_json(data)
    except InvalidSchedule as error:
        message = str(error)
    else:
        message = schedule.describe()
        assert Schedule.from_json(schedule.to_json()) == schedule
        if slot := schedule.next_after(NOW):
            assert slot > NOW
            assert schedule.previous(slot) == slot
    assert message.isprintable()


@SEEDED
@given(
    st.sampled_from([schedule.to_json() for schedule in DESCRIBED]),
    st.data(),
    st.one_of(
        st.sampled_from([None, True, [], [[]], {"a": 1}, 10**400, "0001-01-01T00:00+14:00", "9999-12-31"]),
        st.floats(),
        st.integers(),
        st.text(),
        st.datetimes().map(datetime.isoformat),
    ),
)
def test_damaged_json_is_refused_or_usable(stored, data, garbage):
    assert_refused_or_usable(stored | {data.draw(st.sampled_from(list(stored))): garbage})


@SEEDED
@given(
    st.tuples(
        *(
            st.sampled_from(["*", "1", "2-5", "*/7", "3/2", "1-1/2", "1,*/2", "*,1", *special.split()])
            for special in ("0 */90 ²", "0 23", "L LW L/2 31 L,1 1,L/2", "feb jan-dec/3", "5L 1#5 0,5l 7 L5")
        )
    )
)
def test_any_cron_fields_are_refused_or_usable(fields):
    assert_refused_or_usable({"kind": "cron", "expression": " ".join(fields), "tz": "UTC"})


def test_slots_come_back_in_utc():
    assert Cron("@daily", "Asia/Tokyo").next_after(NOW).tzinfo is UTC
