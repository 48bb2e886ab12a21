from datetime import date

import pytest

from tasks_app import jobs
from tasks_app.engine import recurrence
from tasks_app.exceptions import InvalidInput, NotFound, WrongState
from tasks_app.models import Job, JobRun, WorkerTask
from tasks_app.schedules import After, Cron
from tasks_app.worker import inline
from tests.sample.slots import note_slot, noted
from tests.support.jobs import STEPS, utc, work


def monthly(fail_in=None, **fields):
    steps = [jobs.Call(note_slot, fail_in=fail_in)]
    return jobs.define("monthly", schedule=Cron("0 9 1 * *", "Asia/Tokyo"), steps=steps, **fields)


def months(label=""):
    return [int(slot[5:7]) for slot in noted(label)]


def test_slots_run_in_order_and_those_that_succeeded_only_if_asked(clock):
    job = monthly(fail_in=10)
    recurrence.suspend()

    first = jobs.backfill(job, date(2026, 9, 1), "2026-11-01")
    assert WorkerTask.objects.count() == 1
    repeated = jobs.backfill(job, "2026-09-01", "2026-11-01")
    work()
    second = jobs.backfill(job, "2026-09-01", "2030-01-01")
    work()
    jobs.backfill(job, "2026-09-01 09:00", "2026-09-01 09:00", rerun=True)
    work()

    assert months() == [9, 10, 11, 10, 12, 1, 9]
    assert [run.status for run in first.runs] == ["succeeded", "failed", "succeeded"]
    assert (repeated.id, repeated.slots, repeated.unfinished) == (None, [], first.slots)
    assert second.succeeded == [utc("2026-09-01"), utc("2026-11-01")]


def test_slots_whose_runs_may_have_been_purged_run_only_if_asked(clock):
    job = monthly()
    jobs.backfill(job, "2025-03-01", "2025-03-01")  # The job is new, so none of its runs can be gone.
    work()
    Job.objects.update(created_at=utc("2025-01-01"))

    with pytest.raises(InvalidInput, match=r"before 2026-01-04 .* may have been purged"):
        jobs.backfill(job, "2026-01-01", "2026-02-01")
    assert jobs.backfill(job, "2025-03-01", "2025-03-01").succeeded == [utc("2025-03-01")]
    jobs.backfill(job, "2026-02-01", "2026-02-01")
    jobs.backfill(job, "2026-01-01", "2026-01-01", rerun=True)
    work()

    assert months() == [3, 2, 1]


@pytest.mark.parametrize(
    ("fields", "at_once"),
    [({"max_parallel_runs": 3}, 3), ({"overlap": "allow"}, 12), ({"overlap": "skip"}, 1)],
)
def test_the_overlap_rule_says_how_many_run_at_once(clock, fields, at_once):
    jobs.backfill(monthly(**fields), "2026-01-01", "2026-12-31")

    assert WorkerTask.objects.count() == at_once
    work()
    assert sorted(months()) == list(range(1, 13))


def test_the_schedule_goes_on_beside_a_long_backfill(clock):
    job = jobs.define("a", schedule="* * * * *", steps=STEPS)
    clock.set("12:01:10")
    backfill = jobs.backfill(job, "2027-01-04 09:00", "now")

    clock.fire_at("12:01:20")
    clock.fire_at("12:02")

    assert (len(backfill.slots), backfill.unfinished) == (181, [utc("2027-01-04 12:01")])
    assert backfill.runs.unfinished().count() == 181
    assert [run.status for run in job.runs.scheduled().order_by("slot")] == ["skipped", "due"]


def test_followers_get_every_slot_and_a_cancel_reaches_them(clock):
    job = monthly()
    jobs.define("b", schedule=After("monthly"), steps=[jobs.Call(note_slot, label="b")], queue="slow")
    jobs.backfill(job, "2026-01-01", "2026-04-01")
    inline.run_due(lambda queue: queue != "slow")
    work()
    assert months("b") == [1, 2, 3, 4]

    jobs.backfill(job, "2026-05-01", "2026-07-01")
    inline.run_due(lambda queue: queue != "slow")
    last = jobs.backfill(job, "2026-08-01", "2026-12-01")
    cancelled = [
        jobs.cancel_backfill(each)
        for each in (JobRun.objects.get(job=job, slot=utc("2026-05-01")).backfill_id, last, last)
    ]
    work()

    assert (cancelled, months("b"), months()) == ([3, 5, 0], [1, 2, 3, 4], [1, 2, 3, 4, 5, 6, 7])


def test_what_cannot_be_done_is_refused_and_a_dry_run_stores_nothing(clock):
    job, dense = monthly(), jobs.define("dense", schedule="* * * * *", steps=STEPS)
    after = jobs.define("after", schedule=After("monthly"), steps=STEPS)
    for arguments, cause in [
        ((dense, "1990-01-01", "now"), "at most 10,000 slots"),
        ((job, "2026-03-01", "2026-01-01"), "before its start"),
        ((job, "2028-01-01", "2029-01-01"), "no past slot"),
        ((job, "01/02/2026", "now"), "ambiguous"),
        ((after, "2026-01-01", "now"), "Backfill 'monthly'"),
        ((jobs.define("off", steps=STEPS, is_active=False), "2026-01-01", "now"), "inactive"),
    ]:
        with pytest.raises((InvalidInput, WrongState), match=cause):
            jobs.backfill(*arguments)
    with pytest.raises(NotFound):
        jobs.cancel_backfill(1)

    assert len(jobs.backfill(job, "2026-01-01", "now", dry_run=True).slots) == 13
    assert not JobRun.objects.exists()
