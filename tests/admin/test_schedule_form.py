"""Making a schedule in the job form, without knowing cron or Python."""

import re
from datetime import datetime
from html import unescape

import pytest
from celery import schedules as celery_schedules

from tasks_app import jobs
from tasks_app.operations import clock
from tasks_app.operations.reading import schedules
from tasks_app.schedules import Calendar, Cron
from tests.support.jobs import STEPS, utc
from tests.support.pages import form_of, post, read

pytestmark = [pytest.mark.once, pytest.mark.django_db]


@pytest.fixture
def job():
    return jobs.define("nightly", schedule="0 3 * * *", steps=STEPS)


def prefixed(schedule):
    return {f"schedule-{name}": value for name, value in schedule.items()}


def save(client, job, typed):
    path = f"job/{job.pk}/edit/"
    return unescape(post(client, path, form_of(client, path) | typed).text)


def preview(client, schedule, spread="", job=""):
    return unescape(
        post(client, f"job/preview/schedule/?job={job}", prefixed(schedule) | {"spread": spread}).text
    )


def times(page):
    return re.findall(r"<li><span>\w+ (\S+ [\d:]+)", page)


@pytest.mark.parametrize(
    ("typed", "schedule"),
    [
        (
            {"kind": "calendar", "repeat": "monthly", "start": "2090-03-01", "time_of_day": "09:30"},
            Calendar(utc("2090-03-01 09:30"), "monthly", tz="UTC"),
        ),
        (
            {"kind": "working_day", "working_day": "last", "time_of_day": "17:05", "holidays": "US"},
            Cron("5 17 L * *", "UTC", holidays="US, weekends", on_holiday="previous"),
        ),
        (
            {"kind": "working_day", "working_day": "first", "time_of_day": "00:00", "holidays": ""},
            Cron("0 0 1 * *", "UTC", holidays="weekends", on_holiday="next"),
        ),
    ],
)
def test_a_schedule_is_stored_and_reopens_as_it_was_typed(admin_client, job, typed, schedule):
    save(admin_client, job, prefixed(typed))

    assert jobs.get(job).schedule == schedule.to_json()
    form = form_of(admin_client, f"job/{job.pk}/edit/")
    assert {name: form[f"schedule-{name}"][0] for name in typed} == typed
    assert "Nothing was changed" in save(admin_client, job, {})


def test_a_calendar_that_starts_in_a_repeated_hour_is_kept(admin_client):
    start = datetime.fromisoformat("2090-10-29 02:30+01:00")
    job = jobs.define("a", schedule=Calendar(start, "daily", tz="Europe/Berlin"), steps=STEPS)

    assert "Nothing was changed" in save(admin_client, job, {})


def test_the_last_working_day_is_neither_a_weekend_nor_a_holiday(admin_client, monkeypatch):
    monkeypatch.setattr(clock, "now", lambda: utc("2027-04-01"))
    typed = {"kind": "working_day", "working_day": "last", "time_of_day": "9am", "holidays": "US"}

    days = ["04-30", "05-28", "06-30", "07-30", "08-31"]
    assert times(preview(admin_client, typed)) == [f"2027-{day} 09:00:00" for day in days]


def test_a_calendar_counts_from_today_and_ignores_days_that_are_out_of_sight(admin_client, monkeypatch):
    monkeypatch.setattr(clock, "now", lambda: utc("2027-04-01 20:00"))
    typed = {"kind": "calendar", "repeat": "daily", "every": 2, "days": "mon", "time_of_day": "09:00"}

    page = preview(admin_client, typed | {"tz": "Asia/Tokyo"})

    assert times(page)[:2] == ["2027-04-02 09:00:00", "2027-04-04 09:00:00"]


def test_the_preview_has_the_times_at_which_a_spread_job_starts(admin_client, job):
    typed = {"kind": "cron", "expression": "0 3 1 1 *"}
    jobs.update(job, schedule=typed["expression"], spread="2h")

    shown = times(preview(admin_client, typed, "2h", job.pk))

    assert shown == times(read(admin_client, f"job/{job.pk}/change/")) != times(preview(admin_client, typed))
    assert "up to 2 hours after each of these times" in preview(admin_client, typed, "2h")
    assert "from 0 to 31 days" in preview(admin_client, typed, "40d")


CALENDAR = {"kind": "calendar", "repeat": "daily", "time_of_day": "09:00"}
AGENT = {"steps": "a belfry.generic_agent", "step-a-model": "auth.Group", "step-a-criteria": '{"id": 1}'}


@pytest.mark.parametrize(
    ("typed", "told"),
    [
        (prefixed({"on_holiday": "next"}), "Say which days are holidays"),
        (prefixed({"expression": "@reboot"}), "Use “When the scheduler starts”"),
        (prefixed({"expression": "* * * * * *"}), "use “At an interval”"),
        (prefixed(CALENDAR | {"every": 1.5}), "“Every” must be a whole number of days"),
        (prefixed(CALENDAR | {"time_of_day": "25:00"}), "not a valid time"),
        (prefixed(CALENDAR | {"start": "2090-01-01 08:00"}), "Give only a date here"),
        ({"expect_success_every": "0"}, "“Expect a success every” is more than 0"),
        ({"max_parallel_runs": 10**10}, "“Runs at once” cannot be"),
        ({"ping_urls": '{"end": 1}'}, "“Ping URL” is one URL"),
        ({"options-max_backoff": "0"}, "“Longest wait before a retry” cannot be"),
        ({"options-limits": "5"}, 'is a list such as [{"size": 10'),
        ({"options-limits": "[5]"}, 'is written like {"size": 10'),
        ({"notify": "max_backoff x"}, "'max_backoff x' is not a mail address"),
        ({"steps": "a belfry.command", "step-a-command": "check --deploy"}, "go in “Arguments”"),
        (AGENT | {"step-a-action": "update"}, "needs “Changes”"),
        (AGENT | {"step-a-action": "delete", "step-a-chunk_size": 0}, "at least 1, at “Chunk size”"),
    ],
)
def test_a_refusal_speaks_in_the_words_of_the_form(admin_client, job, typed, told):
    page = save(admin_client, job, typed)

    errors = " ".join(
        re.findall(r'(?:class="errorlist[^>]*><li>|class="notice bad" role="alert">)([^<]*)', page)
    )
    assert told in errors
    assert not re.search(r"\w_\w|\w=|`|[a-z][A-Z]", errors.replace("max_backoff x", ""))


@pytest.mark.parametrize(
    ("schedule", "words"),
    [
        (celery_schedules.crontab(30, 4), "At 04:30 every day"),
        (celery_schedules.crontab("*/15"), "Every 15th minute of every hour"),
        (celery_schedules.crontab(0, 9, "mon-fri"), "At 09:00 on Monday through Friday"),
        (
            celery_schedules.crontab(0, 9, "fri", 13),
            "At 09:00 on the 13th day of every month, if that is a Friday",
        ),
        (celery_schedules.schedule(90), "every 90 seconds"),
    ],
)
def test_celerys_schedules_are_put_in_words(schedule, words):
    assert schedules._words(schedule) == words
