"""Backfills, runs for a slot, holidays, exemptions and resuming, as the admin offers them."""

import re
from html import unescape

import pytest

from tasks_app import jobs, testing
from tasks_app.engine import recurrence
from tasks_app.models import JobRun, LoggedAction, Tenant
from tasks_app.operations import clock
from tasks_app.schedules import After, Cron
from tests.sample.basics import add, fail
from tests.support.jobs import STEPS, Clock, utc
from tests.support.pages import act, confirm, post, read

pytestmark = [pytest.mark.once, pytest.mark.django_db]


def text(response):
    return unescape(response if isinstance(response, str) else response.text)


def run_button(preview):
    """What the browser sends when the button below a backfill's preview is pressed."""
    return dict(re.findall(r' name="(\w+)" value="([^"]*)"', preview.partition('id="page"')[2]))


def test_a_backfill_starts_nothing_if_the_form_changed_after_its_preview(admin_client):
    job = jobs.define("monthly", schedule="@monthly", steps=STEPS)
    path = f"job/{job.pk}/backfill/"
    preview = text(post(admin_client, path, {"start": "2024-01-01", "end": "2024-03-01"}))

    for change in {"rerun": "on"}, {"start": "2024-02-01"}, {"end": "2024-05-01"}:
        answer = text(post(admin_client, path, run_button(preview) | change))
        assert "the form was changed after its preview" in answer
        assert not JobRun.objects.exists()

    assert "To run: 5 slots" in answer
    post(admin_client, path, run_button(answer))
    assert job.runs.count() == 5


def test_a_backfill_until_now_takes_no_slot_that_came_after_its_preview(admin_client, monkeypatch):
    time = Clock(monkeypatch, "2027-01-04 12:30")
    job = jobs.define("hourly", schedule="@hourly", steps=STEPS, missed="skip")
    path = f"job/{job.pk}/backfill/"
    preview = text(post(admin_client, path, {"start": "11:00", "end": "now"}))
    time.set("13:30")

    post(admin_client, path, run_button(preview))

    assert sorted(run.slot.hour for run in job.runs.all()) == [11, 12]


@pytest.mark.parametrize(
    ("typed", "slot"),
    [("03:00", "2027-01-03 18:00"), ("21:00", "2027-01-04 12:00"), ("21:01", "2027-01-03 12:01")],
)
def test_a_time_of_day_alone_is_the_last_such_slot(admin_client, monkeypatch, typed, slot):
    Clock(monkeypatch, "2027-01-04 12:00")
    job = jobs.define("a", schedule=Cron("0 3 * * *", "Asia/Tokyo"), steps=STEPS)

    post(admin_client, f"job/{job.pk}/run_for_slot/", {"slot": typed})

    assert job.runs.get().slot == utc(slot)


def test_every_page_shows_a_slot_in_the_zone_of_its_job(admin_client):
    job = jobs.define("close", schedule=Cron("0 22 31 12 *", "America/New_York"), steps=STEPS)
    jobs.define("report", schedule=After("close"), steps=STEPS)
    run = jobs.run(job, slot="2025-12-31 22:00")
    testing.run_due()
    follow_up = JobRun.objects.exclude(pk=run.pk).get()

    for each in run, follow_up:
        for path in f"jobrun/?job={each.job_id}", f"jobrun/{each.pk}/change/", f"job/{each.job_id}/change/":
            page = read(admin_client, path)
            assert ("2025-12-31 22:00:00 EST" in page, "2026-01-01" in page) == (True, False), path
    for path in "", "recurrenttask/":
        assert "-12-31 22:00:00 EST" in read(admin_client, path)


def test_a_failure_stands_under_the_step_as_it_ran_and_attempts_count_on(admin_client):
    run = jobs.run(
        jobs.define("a", steps=[*STEPS, jobs.Call(fail, message="old").using(attempts=2, backoff=0)])
    )
    testing.run_due(allow_failures=True)
    jobs.resume(run)
    testing.run_due(allow_failures=True)

    def second_step():
        step = read(admin_client, f"jobrun/{run.pk}/change/").split('<li class="card')[2]
        return re.findall(r"Before the step was changed|<code>[\w.]+|Attempt \d", step)

    failures = [f"Attempt {number}" for number in range(1, 5)]
    assert second_step() == [f"<code>{fail.type}", *failures]
    jobs.update("a", steps=STEPS * 2)
    jobs.resume(run, current_version=True)
    mended = [
        f"<code>{add.type}",
        "Before the step was changed",
        f"<code>{fail.type}",
        *failures,
        "Attempt 5",
    ]
    assert second_step() == mended
    testing.run_due()
    assert second_step() == mended


def test_a_backfill_runs_what_its_preview_showed_once(admin_client):
    job = jobs.define("monthly", schedule="@monthly", steps=STEPS)
    path = f"job/{job.pk}/backfill/"
    assert path in text(read(admin_client, f"job/{job.pk}/change/"))
    assert "ambiguous" in text(post(admin_client, path, {"start": "01/02/2024", "end": "now"}))

    preview = text(post(admin_client, path, {"start": "2024-01-01", "end": "2024-03-01"}))
    assert "To run: 3 slots, from Mon 2024-01-01" in preview
    assert not JobRun.objects.exists()
    confirmation = run_button(preview)
    post(admin_client, path, confirmation)

    assert "had been sent before" in text(post(admin_client, path, confirmation))
    from_another_tab = confirmation | {"csrfmiddlewaretoken": "other"}
    assert "no longer those of the preview" in text(post(admin_client, path, from_another_tab))
    assert (job.runs.count(), LoggedAction.objects.count()) == (3, 1)
    act(admin_client, "jobrun", "cancel_backfill", job.runs.last(), confirmed="")
    assert {run.status for run in job.runs.all()} == {"cancelled"}


def test_a_run_for_a_slot_keeps_it_when_it_is_repeated(admin_client):
    job = jobs.define("a", schedule=Cron("@daily", "Asia/Tokyo"), steps=STEPS)
    post(admin_client, f"job/{job.pk}/run_for_slot/", {"slot": "2024-01-01 09:00"})
    testing.run_due()

    act(admin_client, "jobrun", "run_again", job.runs.get())

    assert [run.slot for run in job.runs.all()] == [utc("2024-01-01")] * 2


@pytest.mark.parametrize("page", ["backfill", "run_for_slot"])
def test_only_who_may_operate_the_job_gets_there(staff, page):
    job = jobs.define("a", schedule="@daily", steps=STEPS, tenant=Tenant.objects.create(name="ours"))
    path = f"job/{job.pk}/{page}/"

    read(staff("view", tenant="ours"), path, 403)
    read(staff("view", "operate", tenant="theirs"), path, 404)
    read(staff("view", "operate", tenant="ours"), path)


def test_a_backfill_can_be_cancelled_from_any_of_its_runs_until_it_is_over(admin_client):
    jobs.define("daily", schedule="0 3 * * *", steps=STEPS)
    first, last = jobs.backfill("daily", "2026-01-01", "2026-01-02").runs
    jobs.cancel(first)
    page = f"jobrun/{first.pk}/change/"

    assert "Cancel the backfill" in text(read(admin_client, page))
    act(admin_client, "jobrun", "cancel_backfill", first, confirmed="")
    assert jobs.get_run(last).status == "cancelled"
    assert "Cancel the backfill" not in text(read(admin_client, page))
    assert "its backfill is over" in act(admin_client, "jobrun", "cancel_backfill", first, confirmed="")


def test_both_versions_are_offered_where_they_differ(admin_client):
    run = jobs.run(jobs.define("a", steps=[*STEPS, jobs.Call(fail)]))
    testing.run_due(allow_failures=True)
    assert "current version" not in text(read(admin_client, f"jobrun/{run.pk}/change/"))
    jobs.update("a", steps=STEPS * 2)

    page = text(read(admin_client, f"jobrun/{run.pk}/change/"))
    act(admin_client, "jobrun", "resume_as_mended", run)
    testing.run_due()

    assert "Resume in version 1" in page
    assert "Resume in the current version" in page
    assert jobs.get_run(run).status == "succeeded"


def test_a_version_that_a_run_cannot_resume_in_is_neither_offered_nor_taken(admin_client):
    run = jobs.run(jobs.define("a", steps=[*STEPS, jobs.Call(fail)]))
    testing.run_due(allow_failures=True)
    job = jobs.update("a", steps=STEPS)

    assert "Resume in the current version" not in text(read(admin_client, f"jobrun/{run.pk}/change/"))
    assert "the current version has no step 2" in act(admin_client, "jobrun", "resume_as_mended", run)
    job.versions.filter(version=1).delete()
    assert "Resume in" not in text(read(admin_client, f"jobrun/{run.pk}/change/"))
    assert "has been purged" in act(admin_client, "jobrun", "resume", run)
    assert jobs.get_run(run).status == "failed"


@pytest.mark.parametrize(
    ("policy", "line"),
    [
        ("skip", r"Mon 2027-05-31 09:00[^<]*, skipped: a holiday"),
        ("previous", r"Fri 2027-05-28 09:00[^<]*, moved from a"),
    ],
)
def test_the_preview_shows_what_holidays_do(admin_client, monkeypatch, policy, line):
    monkeypatch.setattr(clock, "now", lambda: utc("2027-04-01"))
    typed = {"kind": "cron", "expression": "0 9 LW * *", "tz": "UTC", "holidays": "us", "on_holiday": policy}

    page = post(
        admin_client, "job/preview/schedule/", {f"schedule-{name}": value for name, value in typed.items()}
    )

    assert re.search(line, text(page))


def test_the_pages_of_jobs_that_follow_each_other(admin_client):
    leader = jobs.define("extract", steps=STEPS, is_active=False)
    follower = jobs.define("load", schedule=After("extract"), steps=STEPS)

    assert "Followed by" in text(read(admin_client, f"job/{leader.pk}/change/"))
    assert "which this one follows, is inactive" in text(read(admin_client, f"job/{follower.pk}/change/"))
    answer = confirm(admin_client, read(admin_client, f"job/{leader.pk}/delete/"))
    assert "Skipped “extract”: the job “load” follows it, and stays." in answer
    assert jobs.get("extract")


def test_suspending_all_but_some(admin_client):
    job = jobs.define("a", steps=STEPS)

    assert "There is no job 'b'" in text(
        post(admin_client, "queue/", {"switch": "suspend", "exempt": "a, b"})
    )
    post(admin_client, "queue/", {"switch": "suspend", "exempt": "a"})

    assert recurrence.suspension().exempt_jobs == [job.pk]
