"""Which slots run, and what is on record for the others."""

import pytest
from django.db import connection

from tasks_app import jobs
from tasks_app.engine import recurrence
from tasks_app.jobs.monitoring import reporting
from tasks_app.jobs.scheduling import firing, service
from tasks_app.jobs.timetable import slots
from tasks_app.models import Job, JobRun, RecurrentTask, Suspension, WorkerTask
from tasks_app.schedules import Cron, Every, Once
from tests.support.jobs import STEPS, history, utc, work
from tests.support.statements import round_trips


def minutely(name="job", **fields):
    return jobs.define(name, schedule="* * * * *", steps=STEPS, **fields)


def slots_fired(clock, job, until):
    """Wake at each of the job's slots, as a beat does."""
    while (due := jobs.get(job).next_run_at) and due <= utc(until):
        clock.now = due
        recurrence.fire_due()
        work()
    return [f"{run.slot:%m-%d %H:%M}" for run in job.runs.filter(status="succeeded").order_by("slot")]


def test_a_slot_fires_once_and_not_early(clock):
    job = minutely()

    assert not clock.fire_at("12:00:59.999")
    assert clock.fire_at("12:01:00")
    assert not clock.fire_at("12:01:00")
    work()

    assert history(job) == ["12:01 succeeded"]
    assert jobs.get(job).next_run_at == utc("2027-01-04 12:02")


@pytest.mark.parametrize(
    ("missed", "expected"),
    [
        ("skip", ["12:01-12:10 missed x10"]),
        ("latest", ["12:01-12:09 missed x9", "12:10 succeeded"]),
        ("all", [f"12:{minute:02} succeeded" for minute in range(1, 11)]),
    ],
)
def test_slots_that_passed_while_no_scheduler_ran(clock, missed, expected):
    job = minutely(missed=missed)

    clock.fire_at("12:10:30")
    assert WorkerTask.objects.count() == (missed != "skip")
    work()

    assert history(job) == expected


def test_catching_up_is_capped(clock):
    job = minutely(missed="all")

    clock.fire_at("2027-01-05 12:00:30")

    assert history(job)[:3] == ["12:01-10:20 missed x1340", "10:21 running", "10:22 due"]
    assert job.runs.count() == 101


def test_a_short_restart_does_not_swallow_a_daily_job(clock):
    job = jobs.define("daily", schedule="1 12 * * *", steps=STEPS, missed="skip")

    clock.fire_at("12:01:15")

    assert history(job) == ["12:01 running"]


def test_nothing_catches_up_after_the_end_but_a_single_slot_does(clock):
    ended = jobs.define("ended", schedule=Every("1m", end=utc("2027-01-04 12:03")), steps=STEPS)
    once = jobs.define("once", schedule=Once(utc("2027-01-04 12:03")), steps=STEPS)

    clock.fire_at("15:00")
    work()

    assert (history(ended), history(once)) == (["12:01-12:03 missed x3"], ["12:03 succeeded"])
    assert jobs.statuses([jobs.get(once)]) == {once.pk: "done"}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, ["12:01 running", "12:02-12:04 overlap x3", "12:05 due"]),
        ({"overlap": "skip"}, ["12:01 running", "12:02-12:05 overlap x4"]),
        ({"overlap": "allow"}, [f"12:0{minute} running" for minute in range(1, 6)]),
        ({"max_parallel_runs": 2}, ["12:01 running", "12:02 running", "12:03-12:04 overlap x2", "12:05 due"]),
    ],
)
def test_slots_that_meet_an_earlier_run(clock, fields, expected):
    job = minutely(**fields)

    for minute in range(1, 6):
        clock.fire_at(f"12:0{minute}")

    assert history(job) == expected
    assert WorkerTask.objects.count() == sum("running" in line for line in expected)
    work()
    assert not job.runs.unfinished()


def test_a_run_that_is_still_going_two_slots_later_is_reported_once(clock, monkeypatch):
    reported = []
    monkeypatch.setattr(reporting, "overrun", lambda run: reported.append(f"{clock.now:%H:%M}"))
    job = minutely()
    clock.fire_at("12:01")
    job.runs.update(triggered_at=clock.now)

    for minute in range(2, 6):
        clock.fire_at(f"12:0{minute}")

    assert reported == ["12:03"]


def test_reports_of_many_overruns_are_spread_over_slots(clock, monkeypatch):
    monkeypatch.setattr(firing, "OVERRUN_REPORTS_AT_ONCE", 2)
    for name in "abc":
        minutely(name)
    clock.fire_at("12:01")
    JobRun.objects.update(triggered_at=clock.now)

    for time, reported in ("12:03", 2), ("12:04", 3):
        clock.fire_at(time)
        assert JobRun.objects.filter(overrun_reported=True).count() == reported


def test_a_waiting_run_is_skipped_when_its_job_is_switched_off(clock):
    job = minutely()
    clock.fire_at("12:01")
    clock.fire_at("12:02")

    jobs.deactivate(job)
    work()

    assert history(job) == ["12:01 succeeded", "12:02 inactive"]


def test_suspension_skips_slots_on_record_and_allows_runs_by_hand(clock):
    job = minutely(missed="all")
    assert recurrence.suspend()
    assert not recurrence.suspend()
    clock.fire_at("12:01")
    clock.fire_at("12:02")
    by_hand = jobs.run(job)
    work()

    assert recurrence.resume()
    Suspension.objects.update(ended_at=utc("2027-01-04 12:04:30"))  # No beat saw the last two slots of it.
    clock.fire_at("12:05")

    assert jobs.get_run(by_hand).status == "succeeded"
    assert history(job) == ["12:01-12:04 suspended x4", "12:05 running"]


def test_editing_or_reactivating_fires_no_past_slot(clock):
    job = jobs.define("job", schedule="20 12 * * *", steps=STEPS)
    clock.fire_at("12:20")
    clock.set("12:30")

    assert jobs.update(job, schedule="25 12 * * *").next_run_at == utc("2027-01-05 12:25")
    assert jobs.deactivate(job).next_run_at is None
    clock.set("2027-01-05 12:30")
    assert jobs.activate(job).next_run_at == utc("2027-01-06 12:25")
    assert not recurrence.fire_due()


def test_an_edit_loses_no_slot_that_is_due(clock):
    described, directly, rescheduled = minutely("a"), minutely("b"), minutely("c")
    clock.set("12:01:00.2")

    jobs.update(described, description="New.")
    Job.objects.filter(pk=directly.pk).update(description="New.")
    jobs.update(rescheduled, schedule="@daily")
    recurrence.fire_due()
    recurrence.fire_due()

    assert history(described) == history(directly) == ["12:01 running"]
    assert directly.runs.get().version == 2
    assert history(rescheduled) == ["12:01-12:01 missed x1"]


def test_changes_made_directly_take_effect(clock):
    by_orm, by_sql, moved, moved_then_edited = (minutely(name) for name in "abcd")
    Job.objects.filter(pk=by_orm.pk).update(is_active=False)
    with connection.cursor() as cursor:
        cursor.execute("UPDATE tasks_app_job SET is_active = false WHERE id = %s", [by_sql.pk])
    Job.objects.filter(name__in="cd").update(schedule=Cron("1 12 * * *", "UTC").to_json())
    clock.set("12:02")
    jobs.update(moved_then_edited, description="New.")

    clock.fire_at("12:02")
    clock.fire_at("12:03")

    assert not WorkerTask.objects.exists()
    assert jobs.get(moved).next_run_at == jobs.get(moved_then_edited).next_run_at == utc("2027-01-05 12:01")


@pytest.mark.parametrize(
    ("damage", "repair", "message"),
    [
        ({"schedule": {"kind": "cron", "expression": "0 0 31 2 *"}}, {"schedule": "* * * * *"}, "schedule"),
        ({"schedule": "nonsense"}, {"schedule": "* * * * *"}, "schedule"),
        ({"steps": []}, {"steps": STEPS}, "steps"),
    ],
)
def test_a_damaged_job_is_flagged_stops_no_other_and_can_be_repaired(clock, damage, repair, message):
    broken, sound = minutely("broken"), minutely("sound")
    Job.objects.filter(pk=broken.pk).update(**damage)
    service.review(0)

    clock.fire_at("12:01")
    clock.fire_at("12:02")

    assert history(sound) == ["12:01 running", "12:02 due"]
    assert broken.runs.get().status == "failed"
    assert message in jobs.get(broken).last_error
    assert jobs.update(broken, **repair).next_run_at == utc("2027-01-04 12:03")


def test_a_slot_that_the_database_refuses_is_on_record_and_stops_no_other(clock):
    broken = minutely("broken", overlap="allow")
    clock.fire_at("12:01")
    sound = minutely("sound")
    RecurrentTask.objects.update(next_execution_time=clock.now)

    recurrence.fire_due()

    assert history(sound) == history(broken) == ["12:01 running"]
    assert "could not fire" in broken.runs.get(status="failed").error


def test_an_error_in_firing_costs_only_the_slots_that_were_due_and_they_are_on_record(clock, monkeypatch):
    job = jobs.define("job", schedule=Every("20s"), steps=STEPS)

    with monkeypatch.context() as patch:
        patch.setattr(slots, "plan", None)
        clock.fire_at("12:01:00")
        clock.fire_at("12:01:20")
    clock.fire_at("12:01:40")

    assert history(job) == ["12:00-12:01 error x3", "12:01 running"]
    assert job.runs.filter(status="failed").count() == 2


def test_a_fault_that_cannot_be_put_on_record_stops_no_other_job(clock, monkeypatch):
    monkeypatch.setattr(reporting, "fault", None)
    broken = minutely("broken", overlap="allow")
    clock.fire_at("12:01")
    sound = minutely("sound")
    RecurrentTask.objects.update(next_execution_time=clock.now)

    recurrence.fire_due()

    assert (history(sound), jobs.get(broken).next_run_at) == (["12:01 running"], utc("2027-01-04 12:02"))


def test_firing_takes_as_many_queries_for_many_jobs_as_for_one(clock):
    def queries_at(time):
        with round_trips() as queries:
            clock.fire_at(time)
        return len(queries)

    jobs.define("one", schedule="1 12 * * *", steps=STEPS)
    for_one = queries_at("12:01")
    jobs.define_many(
        {"name": f"{n}", "schedule": f"{2 + n % 3} 12 * * *", "steps": STEPS} for n in range(300)
    )

    assert queries_at("12:02") == for_one
    assert JobRun.objects.count() == WorkerTask.objects.count() == 101


@pytest.mark.once
@pytest.mark.parametrize(
    ("schedule", "since", "until", "expected"),
    [
        (Cron("0 15 * * *", start=utc("2027-01-04 13:58")), "01-04 14:00", "01-04 23:00", ["01-04 15:00"]),
        (Every("14d", start=utc("2027-01-05 09:00")), "01-04 14:00", "01-20", ["01-05 09:00", "01-19 09:00"]),
        (Cron("4 16 * * *", "America/New_York"), "03-13", "03-15", ["03-13 21:04", "03-14 20:04"]),
        (Cron("30 2 * * *", "Europe/Paris"), "03-27 12:00", "03-28 12:00", ["03-28 01:00"]),
        (Cron("30 2 * * *", "Europe/Paris"), "10-30 12:00", "10-31 12:00", ["10-31 00:30"]),
        (
            Cron("*/15 * * * *", "Europe/Paris"),
            "10-31 00:40",
            "10-31 01:15",
            ["10-31 00:45", "10-31 01:00", "10-31 01:15"],
        ),
        (
            Cron("*/15 * * * *", "Europe/Paris"),
            "03-28 00:40",
            "03-28 01:15",
            ["03-28 00:45", "03-28 01:00", "03-28 01:15"],
        ),
        (Cron("0 7 * * *", "America/Los_Angeles"), "01-04", "01-05", ["01-04 15:00"]),
        (Cron("0 7 * * *", "Asia/Kolkata"), "01-04", "01-05", ["01-04 01:30"]),
        (Cron("0 0 L * *"), "02-01", "03-01", ["02-28 00:00"]),
        (Cron("0 0 29 2 *"), "01-01", "12-31", []),
        (
            Cron("0 22 1-7 * 6"),
            "01-01",
            "02-01",
            [f"01-{day:02} 22:00" for day in [*range(1, 8), 9, 16, 23, 30]],
        ),
    ],
)
def test_jobs_fire_at_the_right_instants(clock, schedule, since, until, expected):
    clock.set(f"2027-{since}")
    job = jobs.define("job", schedule=schedule, steps=STEPS)

    assert slots_fired(clock, job, f"2027-{until}") == expected
    assert job.runs.count() == len(expected)
