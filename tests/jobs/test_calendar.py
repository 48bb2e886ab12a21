"""Slots as logical time, holidays on record, spread, exemptions, exit codes and the signal."""

import sys
from datetime import timedelta

import pytest

from tasks_app import jobs, signals, testing
from tasks_app.engine import recurrence
from tasks_app.exceptions import InvalidInput, WrongState
from tasks_app.jobs.scheduling import service
from tasks_app.jobs.timetable import slots
from tasks_app.models import Job, JobRun, WorkerTask
from tasks_app.schedules import Cron, days_off
from tests.sample.basics import fail
from tests.sample.slots import note_slot, noted
from tests.support import journal
from tests.support.jobs import STEPS, history, marks, utc, work


def test_every_step_has_the_slot_in_the_zone_of_the_schedule(clock):
    steps = [jobs.Call(note_slot), jobs.Shell("echo $BELFRY_SLOT"), jobs.Call(note_slot)]
    job = jobs.define("monthly", schedule=Cron("@monthly", "Europe/Berlin"), steps=steps)

    clock.fire_at("2027-02-03 10:00")
    work()

    assert noted() == ["2027-02-01T00:00:00+01:00"] * 2
    assert job.runs.get().step_runs[1].output == "2027-02-01T00:00:00+01:00\n"


def test_a_retry_with_headers_of_its_own_keeps_the_slot(transactional_db):
    jobs.run(jobs.define("a", steps=[jobs.Call(note_slot, comes_back=True)]), slot="2026-01-15")
    testing.run_due(after=timedelta(seconds=1))

    assert [slot[:10] for slot in noted()] == ["2026-01-15"]


def test_a_run_by_hand_has_the_slot_that_it_is_given_or_its_own_time(clock):
    job = jobs.define("monthly", schedule=Cron("@monthly", "Europe/Berlin"), steps=[jobs.Call(note_slot)])
    asked = [
        jobs.run(job, slot=slot) for slot in ("2027-02-01", "2026-07-01 06:00", "2026-07-01T04:00Z", None)
    ]
    note_slot.enqueue(label="alone")
    work()
    clock.fire_at("2027-02-01 00:00")
    work()

    february, july, now, fired = noted()
    assert (february, july, fired) == ("2027-02-01T00:00:00+01:00", "2026-07-01T06:00:00+02:00", february)
    assert (asked[1], asked[3].triggered_at) == (asked[2], asked[3].triggered_at.fromisoformat(now))
    assert noted("alone") == [None]
    for bad in "soon", 7, "0001-01-01":
        with pytest.raises(InvalidInput):
            jobs.run(job, slot=bad)


def test_a_slot_on_a_holiday_is_skipped_on_record(clock):
    job = jobs.define("a", schedule=Cron("0 9,15 * * *", holidays=["2027-01-05", "2027-01-07"]), steps=STEPS)
    clock.fire_at("15:00")
    work()
    assert jobs.get(job).next_run_at == utc("2027-01-06 09:00")

    for time in (
        "2027-01-05 08:59",
        "2027-01-05 09:00",
        "2027-01-05 15:01",
        "2027-01-06 09:00",
        "2027-01-08 09:00",
    ):
        clock.fire_at(time)
        service.review(0)
        work()

    assert history(job) == [
        *("15:00 succeeded", "09:00-15:00 holiday x2", "09:00 succeeded"),
        *("15:00-15:00 missed x1", "09:00-15:00 holiday x2", "09:00 succeeded"),
    ]


def test_spread_jobs_start_evenly_and_steadily_and_keep_their_slot(clock):
    definition = {"schedule": "@daily", "steps": [jobs.Call(note_slot)], "spread": "10m", "missed": "skip"}
    defined = jobs.define_many({"name": f"job-{n}", **definition} for n in range(100))
    per_minute = []
    for minute in range(1, 11):
        per_minute.append(len(clock.fire_at(f"2027-01-05 00:{minute:02}")))
    work()

    assert all(8 <= count <= 12 for count in per_minute), per_minute
    assert noted() == ["2027-01-05T00:00:00+00:00"] * 100
    later = Job.objects.with_next_run().order_by("id")
    assert [job.next_run_at for job in later] == [job.next_run_at + timedelta(days=1) for job in defined]


def test_changing_the_spread_neither_loses_nor_repeats_a_slot(clock):
    job = jobs.define("a", schedule="@daily", steps=STEPS, spread="20h")
    clock.fire_at("2027-01-05 00:00:01")
    assert history(job) == []

    jobs.update(job, spread=None)
    clock.fire_at("00:00:02")
    jobs.update(job, spread="20h")
    clock.fire_at("23:00")

    assert history(job) == ["00:00 running"]
    for bad in -1, "32d", True, float("nan"):
        with pytest.raises(InvalidInput, match="spread"):
            jobs.update(job, spread=bad)


def test_an_exempt_job_fires_during_a_suspension(clock):
    exempt, other = (jobs.define(name, schedule="* * * * *", steps=STEPS) for name in "ab")
    recurrence.suspend(exempt_jobs=[exempt.pk])

    clock.fire_at("12:01")
    clock.fire_at("12:02")
    work()

    assert history(exempt) == ["12:01 succeeded", "12:02 succeeded"]
    assert history(other) == ["12:01-12:02 suspended x2"]


@pytest.mark.quick_on_sqlite
@pytest.mark.parametrize("step", [jobs.Shell("true", cwd="/no/such"), jobs.Shell("true", run_as="no-such")])
def test_a_command_that_cannot_start_has_the_exit_code_255(clock, step):
    run = jobs.run(jobs.define("a", steps=[step]))
    work()

    assert jobs.get_run(run).exit_code == 255


def test_an_unknown_task_has_the_exit_code_255_and_a_failing_one_none(clock, settings):
    settings.SCHEDULER_UNKNOWN_TYPE_GRACE = 0
    unknown = jobs.run(jobs.define("a", steps=STEPS))
    WorkerTask.objects.update(type="gone")
    failing = jobs.run(jobs.define("b", steps=[jobs.Call(fail)]))
    work()

    assert [jobs.get_run(run).exit_code for run in (unknown, failing)] == [255, None]


@pytest.mark.quick_on_sqlite
def test_a_run_that_its_workers_death_cut_off_has_the_exit_code_254(cluster):
    worker = cluster.worker()
    run = jobs.run(jobs.define("a", steps=[jobs.Shell("kill -9 $PPID")]))

    assert (jobs.wait(run, 60).status, jobs.get_run(run).exit_code) == ("failed", 254), worker


def test_a_signal_tells_of_each_start_and_end(clock):
    heard = []

    def receiver(sender, run_id, status, **_):
        heard.append((sender, status, JobRun.objects.get(pk=run_id).status))

    signals.job_run_changed.connect(receiver)
    jobs.define("fired", schedule="* * * * *", steps=STEPS * 2)
    clock.fire_at("12:01")
    work()
    jobs.run(jobs.define("asked", steps=[jobs.Call(fail)]))
    work()
    signals.job_run_changed.disconnect(receiver)

    expected = [("fired", "running"), ("fired", "succeeded"), ("asked", "running"), ("asked", "failed")]
    assert heard == [(name, status, status) for name, status in expected]


def failed_at_step_two():
    run = jobs.run(jobs.define("a", steps=[*marks("one"), jobs.Call(fail), *marks("three")]))
    work()
    return run


def test_a_run_resumes_in_the_current_version_without_repeating_a_step(clock):
    run = failed_at_step_two()
    jobs.update("a", steps=marks("one", "two", "three", "four"))

    jobs.resume(run, current_version=True)
    work()

    assert [entry.label for entry in journal.entries("end")] == ["one", "two", "three", "four"]
    assert (jobs.get_run(run).status, jobs.get_run(run).version) == ("succeeded", 2)


@pytest.mark.quick_on_sqlite
@pytest.mark.parametrize(
    ("steps", "cause"), [(["new", "one", "two"], "step 1 has changed"), (["one"], "no step 2")]
)
def test_it_does_not_if_it_would_skip_a_step(clock, steps, cause):
    run = failed_at_step_two()
    jobs.update("a", steps=marks(*steps))

    with pytest.raises(WrongState, match=cause):
        jobs.resume(run, current_version=True)


def test_a_beat_without_the_extra_reports_once_and_leaves_the_slot_to_one_that_has_it(clock, monkeypatch):
    job = jobs.define("a", schedule=Cron("0 15 * * *", holidays="BE"), missed="all", steps=STEPS)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "holidays.registry", None)
        for cached in days_off._places, days_off._spelled, slots.schedule_from:
            cached.cache_clear()
        clock.fire_at("2027-01-04 15:00")
        clock.fire_at("2027-01-04 15:05")
        assert "django-belfry[holidays]" in job.runs.get().error

    for moment in "2027-01-04 15:10", "2027-01-05 15:00":
        clock.fire_at(moment)
        work()

    runs = job.runs.exclude(slot=None).order_by("slot").values_list("slot", "status")
    assert list(runs) == [(utc("2027-01-04 15:00"), "succeeded"), (utc("2027-01-05 15:00"), "succeeded")]
