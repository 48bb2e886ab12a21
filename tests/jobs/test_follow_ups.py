import threading

import pytest
from django.db import connection, transaction

from tasks_app import jobs
from tasks_app.engine import recurrence
from tasks_app.exceptions import InvalidInput, WrongState
from tasks_app.jobs.defining import definitions
from tasks_app.jobs.running import progress
from tasks_app.models import Job, JobRun, Tenant
from tasks_app.schedules import After, Cron
from tasks_app.worker import inline
from tests.sample.basics import fail
from tests.sample.slots import note_slot, noted
from tests.support.jobs import STEPS, history, work


def follower(name, *followed, on="success", **fields):
    return jobs.define(
        name, schedule=After(*followed, on=on), steps=[jobs.Call(note_slot, label=name)], **fields
    )


def test_a_chain_inherits_the_slot_with_its_zone(clock):
    jobs.define("extract", schedule=Cron("@monthly", "Asia/Tokyo"), steps=STEPS)
    load = follower("load", "extract")
    follower("report", "load")

    clock.fire_at("2027-02-01 00:00")
    work()

    assert noted("load") == noted("report") == ["2027-02-01T00:00:00+09:00"]
    assert load.runs.get().triggered_by.startswith("extract #")


def test_it_follows_the_ending_that_it_names_of_any_of_its_jobs(clock):
    leaders = [jobs.define("good", steps=STEPS), jobs.define("bad", steps=[jobs.Call(fail)])]
    for on in "success", "failure", "either":
        follower(on, ["good", "bad"], on=on)
    follower("off", "good", is_active=False)
    jobs.define("ended", schedule=After("good", end="2027-01-01"), steps=STEPS)
    tenant = Tenant.objects.create(name="other")
    jobs.define("good", steps=STEPS, tenant=tenant)
    follower("theirs", "good", tenant=tenant)

    for month, job in enumerate(leaders, start=1):
        jobs.run(job, slot=f"2026-{month}-01")
        work()
    jobs.cancel(jobs.run("good"))
    work()

    months = {on: [slot[:7] for slot in noted(on)] for on in ("success", "failure", "either")}
    assert months == {"success": ["2026-01"], "failure": ["2026-02"], "either": ["2026-01", "2026-02"]}
    assert not JobRun.objects.filter(job__name__in=["ended", "theirs"]).exists()
    reasons = {
        name: [run.why_skipped for run in skipped_runs(name)] for name in ("success", "failure", "off")
    }
    assert reasons == {
        "success": ["“bad” failed", "“good” was cancelled"],
        "failure": ["“good” succeeded", "“good” was cancelled"],
        "off": ["The job was inactive"] * 2,
    }
    assert not noted("off")


def skipped_runs(name):
    return jobs.get(name).runs.filter(status="skipped").order_by("id")


def test_slots_that_it_does_not_run_for_make_one_row_for_each_cause(clock):
    for name in "a", "b":
        jobs.define(name, schedule="* * * * *", steps=STEPS)
    cleaner = follower("clean up", "a", "b", on="failure")

    for minute in 1, 2, 3:
        clock.fire_at(f"12:0{minute}")
        work()

    assert history(cleaner) == ["12:01-12:03 unmet x3"] * 2
    assert {run.why_skipped for run in cleaner.runs.all()} == {"“a” succeeded", "“b” succeeded"}


def test_a_skipped_slot_is_on_record_all_down_the_chain(clock):
    jobs.define("a", schedule="* * * * *", steps=STEPS)
    second, third = follower("b", "a"), follower("c", "b")

    clock.fire_at("12:05")
    work()

    assert history(second) == history(third) == ["12:01-12:04 unmet x4", "12:05 succeeded"]
    assert skipped_runs("b").get().why_skipped == "“a” was skipped: no scheduler was running"
    assert skipped_runs("c").get().why_skipped.startswith("“b” was skipped: a job that it follows")


def test_a_run_that_is_cancelled_or_dropped_while_it_waits_leaves_a_reason(clock):
    jobs.define("a", steps=STEPS)
    follower("b", "a")
    _, cancelled, _ = (jobs.run("a", slot=f"2026-01-0{day}") for day in (1, 2, 3))

    jobs.cancel(cancelled)
    jobs.deactivate("a")
    work()

    assert [(run.slot.day, run.why_skipped) for run in skipped_runs("b")] == [
        (2, "“a” was cancelled"),
        (3, "“a” was skipped: the job was inactive"),
    ]


def test_it_runs_after_each_of_its_jobs_even_for_one_slot(clock):
    leaders = [jobs.define(name, steps=STEPS) for name in ("east", "west")]
    follower("load", ["east", "west"])

    for job in leaders:
        jobs.run(job, slot="2026-01-01")
    work()

    assert [slot[:10] for slot in noted("load")] == ["2026-01-01"] * 2


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, ["succeeded", "overlap", "succeeded"]),
        ({"missed": "all"}, ["succeeded"] * 3),
        ({"overlap": "skip"}, ["succeeded", "overlap", "overlap"]),
        ({"overlap": "allow"}, ["succeeded"] * 3),
    ],
)
def test_a_slow_follower_keeps_to_its_overlap_rule(clock, fields, expected):
    jobs.define("a", schedule="* * * * *", steps=STEPS)
    slow = follower("b", "a", queue="slow", **fields)
    for minute in 1, 2, 3:
        clock.fire_at(f"12:0{minute}")
        inline.run_due(lambda queue: queue != "slow")
    work()

    assert history(slow) == [f"12:0{minute} {what}" for minute, what in enumerate(expected, start=1)]


def test_a_suspension_skips_follow_ups_on_record(clock):
    jobs.define("a", steps=STEPS)
    skipped, exempt = follower("b", "a"), follower("c", "a")
    recurrence.suspend(exempt_jobs=[exempt.pk])

    jobs.run("a", slot="2027-01-01 09:00")
    work()

    assert (history(skipped), history(exempt)) == (["09:00 suspended"], ["09:00 succeeded"])


def test_a_namesake_in_another_tenant_closes_no_circle(clock):
    Tenant.objects.create(name="acme")
    for tenant, first, second in (None, "a", "b"), ("acme", "b", "a"):
        jobs.define(first, steps=STEPS, tenant=tenant)
        jobs.define(second, schedule=After(first), steps=STEPS, tenant=tenant)

    with pytest.raises(InvalidInput, match="circle"):
        jobs.define("b", schedule=After("a"), steps=STEPS, tenant="acme")


def test_circles_and_missing_jobs_are_refused(clock):
    jobs.define_many([{"name": "b", "schedule": After("a"), "steps": STEPS}, {"name": "a", "steps": STEPS}])
    follower("c", "b")

    with pytest.raises(InvalidInput, match=r"circle: '.' after '.' after '.' after '.'"):
        jobs.update("a", schedule=After("c"))
    with pytest.raises(InvalidInput, match="circle: 'd' after 'd'"):
        follower("d", "d")
    with pytest.raises(InvalidInput, match=r"no job 'aa' for 'd' to follow. Did you mean 'a'"):
        follower("d", "aa")
    with pytest.raises(InvalidInput, match="Write on='failure'"):
        After("a", "failure")
    assert list(Job.objects.order_by("name").values_list("name", "version")) == [("a", 1), ("b", 1), ("c", 1)]


def test_a_job_that_is_followed_keeps_its_name(clock):
    job = jobs.define("a", steps=STEPS)
    follower("b", "a")

    for change in (
        jobs.delete,
        lambda job: jobs.update(job, name="z"),
        lambda job: jobs.define("z", uuid=job.uuid, steps=STEPS),
    ):
        with pytest.raises(WrongState, match="'b' follows 'a'"):
            change(job)
    jobs.update("b", schedule=None)
    jobs.delete(job)


@pytest.mark.postgres
def test_a_follower_that_is_held_delays_only_itself(clock):
    run, held = jobs.run(jobs.define("a", steps=STEPS)), follower("b", "a")
    is_locked, is_done = threading.Event(), threading.Event()

    def hold():
        with transaction.atomic():
            definitions.lock(held)
            is_locked.set()
            is_done.wait(30)
        connection.close()

    (holder := threading.Thread(target=hold)).start()
    is_locked.wait(30)
    work()
    meanwhile = jobs.get_run(run).status, held.runs.get().status
    is_done.set()
    holder.join()
    progress.start_unattended()
    work()

    assert (meanwhile, held.runs.get().status) == (("succeeded", "due"), "succeeded")
