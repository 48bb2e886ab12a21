from datetime import datetime, timedelta

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tasks_app.core.durations import format_duration, parse_duration
from tasks_app.exceptions import InvalidInput
from tasks_app.schedules.parsing import parse_time, parse_zone

NOW = datetime.fromisoformat("2027-01-01T12:00+01:00")
SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=200)
PIECES = "0 1 9 12 31 99 0001 2027 9999 0001-01-01 9999-12-31 23:59 00:00 - + / . , : T Z am h m ms march \0"


def berlin_time(text, now=NOW):
    return parse_time(text, now=now, tz="Europe/Berlin")


@pytest.mark.parametrize(
    ("seconds", "texts"),
    [
        (5400, ["1h30m", "1h 30m", "1.5h", "90 Minutes", " 5400 ", "1 hour and 30 mins", "1h,\u00a030m"]),
        (0.5, ["500ms", ".5", "0.5s"]),
        (1_209_600, ["14d", "2 weeks"]),
        (0, ["0"]),
    ],
)
def test_durations(seconds, texts):
    assert {parse_duration(text) for text in texts} == {timedelta(seconds=seconds)}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1 month", "vary in length"),
        ("5 minuts", "Did you mean 'minutes'"),
        ("-5m", "negative"),
        ("1,5h", "comma"),
        ("1h30", "not a duration"),
        ("", "not a duration"),
        ("9" * 50, "100 years"),
    ],
)
def test_bad_durations(text, message):
    with pytest.raises(InvalidInput, match=message):
        parse_duration(text)


@SEEDED
@given(st.integers(0, 10**11))
def test_a_formatted_duration_reads_back(milliseconds):
    duration = timedelta(milliseconds=milliseconds)
    assert parse_duration(format_duration(duration)) == duration


@pytest.mark.parametrize(
    ("expected", "texts"),
    [
        (
            "2027-03-01T08:00Z",
            ["2027-03-01 09:00", "2027-03-01T09:00:00", "2027/3/1 9am", "20270301T080000Z"],
        ),
        ("2027-03-01T08:00Z", ["2027-03-01T08:00Z", "2027-03-01 13:30+05:30", "2027-03-01 08:00 UTC"]),
        ("2027-03-01T08:00Z", ["1 March 2027 09:00", "Mar 1st, 2027 at 9:00 AM", "2027-03-01 03:00 -0500"]),
        ("2027-12-24T23:00Z", ["2027-12-25", "2027/12/25", "25.12.2027", "12/25/2027", "25 Dec 2027"]),
        ("2027-01-02T08:00Z", ["09:00", "9:00", "9am", "9 a.m.", "tomorrow 9am", "08:00Z"]),
        ("2027-01-01T20:30Z", ["21:30", "9:30pm", "today at 21:30"]),
        ("2027-01-02T11:00Z", ["12:00", "12pm", "noon"]),
        ("2027-01-01T23:00Z", ["12am", "midnight", "tomorrow"]),
        ("2027-10-31T01:30:00.25Z", ["2027-10-31T02:30:00.250+01:00"]),
    ],
)
def test_times(expected, texts):
    assert {berlin_time(text) for text in texts} == {datetime.fromisoformat(expected)}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("01/02/2027", "ambiguous. Write 2027-01-02 or 2027-02-01"),
        ("2027-03-28 02:30", r"does not exist.*2027-03-28T03:00:00\+02:00"),
        ("2027-10-31 02:30", r"twice.*02:30:00\+02:00 for the first or .*02:30:00\+01:00"),
        ("2027-02-30", "not a valid time: day"),
        ("25:00", "hour must be"),
        ("13pm", "with am or pm"),
        ("9", "Write it like"),
        ("01/02/27", "Write it like"),
    ],
)
def test_bad_times(text, message):
    with pytest.raises(InvalidInput, match=message):
        berlin_time(text)


def test_a_time_of_day_looks_past_a_clock_change_that_is_over():
    assert berlin_time("02:30", now=berlin_time("2027-03-28 12:00")) == berlin_time("2027-03-29 02:30")


def test_a_date_whose_midnight_is_skipped_begins_after_the_jump():
    assert parse_time("2027-09-05", now=NOW, tz="America/Santiago").isoformat() == "2027-09-05T01:00:00-03:00"


def test_zones_in_any_case():
    assert [parse_zone(name).key for name in ("utc", " america/NEW_YORK ")] == ["UTC", "America/New_York"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("Europe/Berln", "'Europe/Berlin'"),
        ("New York", "'America/New_York'"),
        ("GMT+2", "Use a name like"),
        ("Europe", "Unknown time zone"),
        ("localtime", "Unknown time zone"),
    ],
)
def test_bad_zones(name, message):
    with pytest.raises(InvalidInput, match=message):
        parse_zone(name)


@pytest.mark.parametrize("parse", [parse_duration, berlin_time, parse_zone])
@SEEDED
@given(st.text() | st.lists(st.sampled_from([*PIECES.split(), " "]), max_size=8).map("".join))
@example("9" * 1_000_000)
@example("\ud800")
@example("0001-01-01 00:00")
@example("9999-12-31 23:59-12")
def test_any_text_is_read_or_refused_in_one_line(parse, text):
    try:
        answer = repr(parse(text))
    except InvalidInput as error:
        answer = str(error)
    assert answer.isprintable()
    assert len(answer) < 300
