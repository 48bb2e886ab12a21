import threading
from datetime import datetime

import pytest
from django.db import connection, transaction

from tasks_app import jobs
from tasks_app.exceptions import InvalidInput, WrongState
from tasks_app.jobs.following import open_slots
from tasks_app.jobs.importing import from_settings
from tasks_app.jobs.running import progress
from tasks_app.models import Job, JobVersion, OpenSlot
from tasks_app.schedules import After, Cron, Every, Manual, Once
from tasks_app.worker import inline
from tests.sample.slots import note_slot, noted
from tests.support.jobs import STEPS, history, utc, work
from tests.support.waiting import wait_until

NIGHTLY = "0 3 * * *"
NIGHT = "2027-01-05T03:00:00+00:00"
FAILING = [jobs.Call(note_slot, label="failing", fail_in=1)]


def define(name, schedule=NIGHTLY, steps=STEPS, **fields):
    return jobs.define(name, schedule=schedule, steps=steps, **{"queue": name, **fields})


def report(*followed, on="success", **fields):
    schedule = After(followed or ["orders", "customers"], on=on, wait_for="all")
    return define("report", schedule, [jobs.Call(note_slot)], **fields)


def work_on(*queues):
    inline.run_due(lambda queue: queue in queues)


def settle():
    progress.start_unattended()
    work()


def awaited(job):
    return [each.words for slot in open_slots.awaited(job) for each in slot.missing]


def reasons(job):
    return [run.why_skipped for run in job.runs.filter(status="skipped").order_by("id")]


def test_it_runs_once_when_the_last_has_ended(clock):
    define("orders"), define("customers")
    job = report()

    clock.fire_at("2027-01-05 03:00")
    work_on("orders", "report")
    assert (noted(), awaited(job)) == ([], ["“customers” has yet to end"])
    work()

    assert noted() == [NIGHT]
    assert "orders #" in job.runs.get().triggered_by
    assert "customers #" in job.runs.get().triggered_by
    for name in "orders", "customers":
        jobs.run(name, slot=NIGHT)
        work()
    assert noted() == [NIGHT]
    assert not OpenSlot.objects.exists()


def test_slots_match_by_their_instant(clock):
    define("orders", Cron("0 12 * * *", "Asia/Tokyo")), define("customers")
    report()

    clock.fire_at("2027-01-05 03:00")
    work()

    assert [*map(datetime.fromisoformat, noted())] == [datetime.fromisoformat(NIGHT)]


def test_a_failure_leaves_the_slot_open_for_a_resume(clock):
    define("orders")
    customers, job = define("customers", steps=FAILING), report()
    clock.fire_at("2027-01-05 03:00")
    work()
    failed = customers.runs.get()
    assert (job.runs.count(), awaited(job)) == (0, ["“customers” failed, and can be resumed"])

    jobs.update(customers, steps=STEPS)
    clock.fire_at("2027-01-06 03:00")
    work()
    jobs.resume(failed, current_version=True)
    work()

    assert [slot[:10] for slot in noted()] == ["2027-01-06", "2027-01-05"]
    assert awaited(job) == []


def test_the_latest_ending_counts(clock):
    orders, _, job = define("orders"), define("customers"), report()
    clock.fire_at("2027-01-05 03:00")
    work_on("orders")

    jobs.update(orders, steps=FAILING)
    clock.advance(minutes=1)
    again = jobs.run(orders, slot=NIGHT)
    work_on("customers")
    assert awaited(job) == ["“orders” has yet to end"]
    work()
    assert (noted(), awaited(job)) == ([], ["“orders” failed, and can be resumed"])

    jobs.update(orders, steps=STEPS)
    jobs.resume(again, current_version=True)
    work()
    assert noted() == [NIGHT]


def test_a_repeat_that_is_cancelled_before_it_begins_changes_nothing(clock):
    orders, _, _ = define("orders"), define("customers"), report()
    clock.fire_at("2027-01-05 03:00")
    work_on("orders")
    jobs.run(orders, slot="2020-01-01")
    held = jobs.run(orders, slot=NIGHT)
    work_on("customers")

    clock.advance(minutes=1)
    jobs.cancel(held)
    work_on("report")

    assert noted() == [NIGHT]


def test_a_follower_that_was_cancelled_before_it_began_runs_after_the_next_ending(clock):
    orders, _, job = define("orders"), define("customers"), report()
    jobs.run(job, slot="2020-01-01")  # The follow-up has to wait behind it.
    for name in "orders", "customers":
        jobs.run(name, slot="2027-01-03 03:00")
    work_on("orders", "customers")
    jobs.cancel(job.runs.get(slot__year=2027))

    clock.advance(minutes=1)
    jobs.run(orders, slot="2020-01-02")
    jobs.cancel(jobs.run(orders, slot="2027-01-03 03:00"))
    settle()
    assert [slot[:10] for slot in noted()] == ["2020-01-01"]

    jobs.run(orders, slot="2027-01-03 03:00")
    settle()
    assert [slot[:10] for slot in noted()] == ["2020-01-01", "2027-01-03"]


def test_backfills_complete_each_slot_once(clock):
    define("orders"), define("customers")
    job = report()
    with pytest.raises(WrongState, match="Backfill 'customers' and 'orders'"):
        jobs.backfill(job, "2027-01-01", "2027-01-03")

    jobs.backfill("orders", "2027-01-01", "2027-01-03")
    work()
    assert awaited(job) == ["“customers” has not run for this slot"] * 3
    second = jobs.backfill("customers", "2027-01-01", "2027-01-03")
    work_on("customers")
    work()

    assert [slot[:10] for slot in noted()] == ["2027-01-01", "2027-01-02", "2027-01-03"]
    assert second.runs.filter(job=job).count() == 3


def test_an_ending_from_before_it_was_defined_counts(clock):
    define("orders"), define("customers")
    clock.fire_at("2027-01-05 03:00")
    work_on("orders")

    report()
    work()

    assert noted() == [NIGHT]


@pytest.mark.parametrize(("on", "ran", "why"), [("either", 1, []), ("failure", 0, ["“orders” succeeded"])])
def test_each_must_end_as_asked(clock, on, ran, why):
    define("orders"), define("customers", steps=FAILING)
    job = report(on=on)

    clock.fire_at("2027-01-05 03:00")
    work()

    assert (len(noted()), reasons(job), awaited(job)) == (ran, why, [])


def test_skipped_slots_are_on_record_once_and_a_backfill_still_completes_them(clock):
    define("orders", "* * * * *", missed="all"), define("customers", "* * * * *")
    job = report(missed="all")

    clock.fire_at("12:04")
    settle()
    assert history(job) == ["12:01-12:03 unmet x3", "12:04 succeeded"]
    assert reasons(job) == ["“customers” was skipped: no scheduler was running"]

    jobs.backfill("customers", "2027-01-04 12:02", "2027-01-04 12:02")
    work()
    assert [slot[11:16] for slot in noted()] == ["12:04", "12:02"]
    assert not OpenSlot.objects.exists()


def test_slots_that_all_its_jobs_skip_are_on_record(clock):
    define("orders", "* * * * *", missed="skip"), define("customers", "*/2 * * * *", missed="skip")
    job = report()

    clock.fire_at("12:05:30")
    settle()

    assert [(f"{run.slot:%H:%M}", run.slot_count) for run in job.runs.order_by("slot")] == [
        ("12:02", 1),
        ("12:04", 1),
    ]


def test_an_open_slot_is_closed_when_the_last_job_skips_it(clock):
    define("orders", "* * * * *"), define("customers", "* * * * *")
    job = report()
    clock.fire_at("12:01")
    work_on("orders")
    clock.fire_at("12:02")
    work_on("orders")
    assert len(awaited(job)) == 2

    clock.fire_at("12:03")
    settle()

    assert history(job) == ["12:01 succeeded", "12:02-12:02 unmet x1", "12:03 succeeded"]
    assert reasons(job) == ["“customers” was skipped: an earlier run was still going"]


def test_slots_that_only_one_job_has_are_one_row(clock):
    define("orders", "* * * * *"), define("customers", "*/4 * * * *")
    job = report()

    for minute in 1, 2, 3, 4:
        clock.fire_at(f"12:0{minute}")
        work()

    assert history(job) == ["12:01-12:03 unmet x3", "12:04 succeeded"]
    assert reasons(job) == ["“customers” has no slot at that time"]


@pytest.mark.parametrize(
    ("inactive", "why"), [("customers", "“customers” is inactive"), ("report", "The job was inactive")]
)
def test_an_inactive_job_is_the_reason(clock, inactive, why):
    define("orders"), define("customers")
    job = report()
    jobs.deactivate(inactive)

    clock.fire_at("2027-01-05 03:00")
    work()
    jobs.activate(inactive)
    settle()

    assert (noted(), reasons(job)) == ([], [why])


def test_an_edit_decides_its_open_slots_anew(clock):
    define("orders"), define("customers", steps=FAILING), define("stock")
    job = report("orders", "customers", "stock")
    clock.fire_at("2027-01-05 03:00")
    work()

    report("orders", "stock")
    settle()
    assert noted() == [NIGHT]

    report()
    clock.fire_at("2027-01-06 03:00")
    work()
    jobs.update(job, schedule=None)
    settle()
    assert reasons(job) == ["Its schedule was changed meanwhile"]
    assert not OpenSlot.objects.exists()


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ({"schedule": "0 3 * * MON"}, ["“customers” has no slot at that time"]),
        ({"is_active": False}, ["“customers” is inactive"]),
        ({"description": "Still nightly."}, []),
    ],
)
def test_an_edit_of_a_job_that_it_waits_for_decides_its_open_slots_anew(clock, change, why):
    _, customers, job = define("orders"), define("customers"), report()
    jobs.backfill("orders", "2027-01-01", "2027-01-01")
    work()

    jobs.update(customers, **change)
    settle()

    assert (reasons(job), OpenSlot.objects.count()) == (why, 0 if why else 1)
    jobs.run(jobs.activate(customers), slot="2027-01-01T03:00:00+00:00")
    work()
    assert len(noted()) == 1


def test_a_resume_weeks_later_completes_its_slot_once(clock):
    define("orders")
    customers, job = define("customers", steps=FAILING), report()
    clock.fire_at("2027-01-05 03:00")
    work()
    failed = customers.runs.get()
    jobs.update(customers, steps=STEPS)
    clock.fire_at("2027-01-25 03:00")
    settle()

    jobs.resume(failed, current_version=True)
    settle()

    assert [slot[:10] for slot in noted()] == ["2027-01-25", "2027-01-05"]
    assert awaited(job) == []


@pytest.mark.parametrize("overlap", ["wait", "skip"])
@pytest.mark.parametrize("way", ["resumed", "run by hand"])
def test_nights_that_are_made_up_for_together_each_get_their_run(clock, way, overlap):
    define("orders")
    customers, job = define("customers", steps=FAILING), report(overlap=overlap)
    mail = define("mail", After("report"), overlap=overlap)
    for day in 5, 6, 7:
        clock.fire_at(f"2027-01-0{day} 03:00")
        work()
    jobs.update(customers, steps=STEPS)
    clock.advance(minutes=1)

    for run in customers.runs.order_by("id"):
        if way == "resumed":
            jobs.resume(run, current_version=True)
        else:
            jobs.run(customers, slot=run.slot)
    for queue in "customers", "report", "mail":
        work_on(queue)

    assert history(job) == history(mail) == ["03:00 succeeded"] * 3


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (jobs.deactivate, "can be resumed once it is active"),
        (lambda job: job.runs.update(emptied_at=utc("2027-01-06")), "needs a new run for this slot"),
    ],
)
def test_it_promises_no_resume_that_would_be_refused(clock, change, words):
    define("orders")
    customers, job = define("customers", steps=FAILING), report()
    clock.fire_at("2027-01-05 03:00")
    work()

    change(customers)

    assert awaited(job) == [f"“customers” failed, and {words}"]


@pytest.mark.parametrize("schedule", [NIGHTLY, Manual()])
def test_branches_of_one_job_meet_again_after_a_run_by_hand(clock, schedule):
    define("extract", schedule)
    for name, leader in ("left", "extract"), ("middle", "extract"), ("right", "middle"):
        define(name, After(leader))
    job = report("extract", "left", "right")

    jobs.run("extract")
    work_on("extract", "left")
    work()

    assert [run.status for run in job.runs.all()] == ["succeeded"]


@pytest.mark.parametrize(
    "other",
    [
        Cron("0 4 * * *"),
        Cron(NIGHTLY, "Asia/Tokyo"),
        Every("1d"),
        Once(utc("2027-02-01 03:01")),
        Manual(),
    ],
    ids=str,
)
def test_schedules_that_share_no_instant_are_refused(clock, other):
    define("orders"), define("customers", other)

    with pytest.raises(
        InvalidInput, match=r"share no instant \('customers': .*; 'orders': At 03:00 every day"
    ):
        report()

    assert not Job.objects.filter(name="report").exists()


@pytest.mark.parametrize(
    "other",
    [Cron("0 3 29 2 *"), Every("7h"), Cron("@hourly"), Cron(NIGHTLY, end=utc("2026-01-01"))],
    ids=str,
)
def test_one_shared_instant_is_enough(clock, other):
    define("orders"), define("customers", other)

    assert report().version == 1


def test_a_later_edit_must_keep_an_instant_in_common(clock):
    define("extract"), define("orders", After("extract")), define("customers")
    report()

    for edit in (
        lambda: jobs.update("customers", schedule="0 4 * * *"),
        lambda: define("extract", "0 4 * * *"),
        lambda: jobs.update("orders", schedule=None),
    ):
        with pytest.raises(InvalidInput, match="'report' waits until all its jobs"):
            edit()
    assert JobVersion.objects.count() == 4
    jobs.define_many(
        {"name": name, "schedule": "0 4 * * *", "steps": STEPS} for name in ("extract", "customers")
    )


def test_such_an_edit_in_the_settings_holds_up_no_other_entry(clock, settings, caplog):
    def entry(name, schedule):
        return {
            "task_name": name,
            "schedule": schedule,
            "module": "tests.sample.slots",
            "function": "note_slot",
        }

    define("customers")
    settings.SCHEDULER_CRON_TASKS = {1: entry("orders", NIGHTLY)}
    from_settings.keep_in_step()
    report()

    settings.SCHEDULER_CRON_TASKS = {1: entry("orders", "0 4 * * *"), 2: entry("new", NIGHTLY)}
    from_settings.keep_in_step()

    assert (jobs.get("orders").version, jobs.get("new").version) == (1, 1)
    assert "share no instant" in caplog.text


def test_any_is_stored_as_earlier_releases_stored_it(clock):
    stored = {"kind": "after", "jobs": ["orders"], "on": "success", "start": None, "end": None, "tz": "UTC"}
    define("orders")

    assert list(define("load", After("orders", wait_for="any")).schedule.items()) == list(stored.items())
    with pytest.raises(InvalidInput, match="'wait_for' cannot be 'both'"):
        After("a", "b", wait_for="both")
    words = "After each of a, b and c succeeds, once for each slot"
    assert After("c", "b", "a", wait_for="all").describe() == words


@pytest.mark.postgres
def test_two_endings_that_cannot_see_each_other_give_one_run(clock):
    define("orders"), define("customers")
    job = report()
    clock.fire_at("2027-01-05 03:00")
    both_have_ended = threading.Barrier(2, timeout=60)

    def end(queue):
        try:
            with transaction.atomic():
                work_on(queue)
                both_have_ended.wait()
        finally:
            connection.close()

    threads = [threading.Thread(target=end, args=[queue]) for queue in ("orders", "customers")]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not both_have_ended.broken
    assert not job.runs.exists()
    settle()
    settle()

    assert noted() == [NIGHT]


def test_workers_that_end_both_jobs_side_by_side_run_it_once_for_each_slot(cluster):
    for name in "orders", "customers":
        define(name, Cron("@hourly", "UTC"), overlap="allow")
    job = report(overlap="allow", queue="orders")
    for name in "orders", "customers":
        cluster.worker(queues=name, concurrency=1)

    with transaction.atomic():
        for name in "orders", "customers":
            slots = jobs.backfill(name, "2020-01-01", "2020-01-02").slots
    wait_until(lambda: job.runs.filter(status="succeeded").count() >= 48 and not OpenSlot.objects.exists())

    assert sorted(job.runs.values_list("slot", flat=True)) == slots


def test_two_beats_give_it_one_run_for_each_slot(cluster):
    for name in "orders", "customers":
        define(name, Every("1s"), overlap="allow", queue="default")
    job = report(overlap="allow", queue="default")
    cluster.beat(), cluster.beat(), cluster.worker(concurrency=2)

    wait_until(lambda: job.runs.filter(status="succeeded").count() >= 4)

    slots = list(job.runs.exclude(status="skipped").values_list("slot", flat=True))
    assert len(slots) == len(set(slots))
