"""`keep` and `keep_failed`: records go at their own time, and not before nothing needs them."""

from datetime import timedelta
from io import StringIO

import pytest
from celery import chain, chord
from cryptography.fernet import Fernet
from django.core.management import call_command
from django.db.models import F
from django.utils import timezone

from tasks_app import Batch, Canvas, InvalidInput, TaskFailed, TaskHandle, jobs, notifications
from tasks_app.exceptions import NotFound, WrongState
from tasks_app.models import (
    AbsorbedCall,
    JobRun,
    JobVersion,
    Notification,
    RecurrentTask,
    TaskBatch,
    TaskCanvas,
    TaskRun,
    TypeStatistics,
    WorkerTask,
    WorkflowRun,
)
from tasks_app.models.periodic import ENTRY
from tasks_app.observability import numbers, rollup
from tasks_app.operations.acting import objections
from tasks_app.operations.reading import schedules
from tasks_app.retention import keep, removal
from tasks_app.schedules import After
from tasks_app.worker import inline
from tests.retention.test_purges import few_rows_in_time  # noqa: F401
from tests.sample import kept
from tests.sample.basics import add, fail
from tests.support import journal
from tests.support.dump import places_that_hold
from tests.support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("transactional_db")

ADDRESS = "ann@example.com"
TIMES = {
    TaskRun: ("finished_at", "keep_until"),
    JobRun: ("triggered_at", "started_at", "finished_at", "keep_until"),
    WorkflowRun: ("finished_at", "keep_until"),
    TaskBatch: ("finished_at",),
    TaskCanvas: ("created_at",),
}


def age(**duration):
    for model, columns in TIMES.items():
        model.objects.update(**{name: F(name) - timedelta(**duration) for name in columns})


def upkeep():
    notifications.send_pending()
    rollup.roll_up()
    keep.Sweeper().sweep()


def after(**duration):
    """Let the time pass, with a worker's upkeep and the daily purge."""
    age(**duration)
    upkeep()
    call_command("purgelogs", stdout=StringIO())


def on_record():
    return {*TaskRun.objects.values_list("task_id", flat=True)}


def test_one_type_stays_for_seven_years_and_another_for_an_hour():
    brief, usual = kept.greet_briefly.enqueue("a").id, add.enqueue(1).id
    long = kept.greet_briefly.using(keep="2555d").enqueue("b").id
    inline.run_due()

    after(minutes=59)
    assert on_record() == {brief, usual, long}
    after(minutes=2)
    assert on_record() == {usual, long}
    after(days=2554)
    assert on_record() == {long}
    after(days=1)
    assert on_record() == set()


@pytest.mark.parametrize(
    ("options", "days"),
    [
        ({"keep_failed": "2d"}, 2),
        ({"keep": "1h", "keep_failed": "3650d"}, 3650),
        ({"keep": "1h"}, 365),
        ({"keep": "2555d"}, 2555),
        ({"keep": "2555d", "keep_failed": "2d"}, 2),
    ],
)
def test_a_failure_stays_with_all_its_attempts(options, days):
    fail.using(attempts=2, **options).enqueue()
    inline.run_due()

    after(days=days - 1)
    assert TaskRun.objects.count() == 2
    after(days=3)
    assert TaskRun.objects.count() == 0


def test_the_last_attempt_decides_for_the_earlier_ones():
    fail.using(attempts=2, keep="1h", keep_failed="30d").enqueue(ADDRESS, until_attempt=2)
    waiting = fail.using(attempts=2, backoff="1d", keep="1m", keep_failed="1m").enqueue()
    inline.run_due()
    after(hours=2)
    assert (on_record(), places_that_hold(ADDRESS)) == ({waiting.id}, set())


def test_a_cancel_goes_by_keep_failed():
    add.using(run_after="1d", keep="30d", keep_failed="1h").enqueue(1).cancel()
    assert on_record()
    after(hours=2)
    assert not on_record()


@pytest.mark.once
@pytest.mark.parametrize("value", [59, "30s", 0, -60, True, 10**10, float("nan"), "7y", "soon"])
@pytest.mark.parametrize("option", ["keep", "keep_failed"])
def test_a_bad_time_is_refused(option, value):
    with pytest.raises(InvalidInput, match=r"from a minute to 100 years|Give days|not a duration"):
        add.using(**{option: value})


def test_a_failure_takes_its_notification_and_checkpoint_along_once_the_mail_is_out():
    kept.greet.using(keep_failed="1h").enqueue(ADDRESS, fails=True)
    inline.run_due()
    age(hours=2)
    Notification.objects.update(delivery="pending")
    rollup.roll_up()
    keep.Sweeper().sweep()
    assert {"tasks_app_notification.body", "tasks_app_checkpoint.value"} < places_that_hold(ADDRESS)

    Notification.objects.update(delivery="sent")
    keep.Sweeper().sweep()
    assert places_that_hold(ADDRESS) == set()


def test_a_record_stays_until_the_statistics_have_it_and_they_outlast_it():
    kept.greet_briefly.enqueue("a")
    inline.run_due()
    age(hours=2)
    keep.Sweeper().sweep()
    assert on_record()

    upkeep()
    total = numbers.decode(TypeStatistics.objects.get(width=0).numbers)
    assert (on_record(), total.statuses) == (set(), {"succeeded": 1})


def test_a_celery_call_leaves_no_result_and_no_state():
    result = kept.post.delay(to=ADDRESS)
    longer = kept.post.apply_async(kwargs={"to": "b"}, keep="1d")
    inline.run_due()
    after(hours=2)
    assert (places_that_hold(ADDRESS), result.state, longer.state) == (set(), "PENDING", "SUCCESS")


@pytest.mark.parametrize("encrypt", [False, True])
def test_an_ending_that_celery_has_yet_to_hear_of_stays(settings, encrypt):
    settings.SCHEDULER_ENCRYPTION_KEYS = [Fernet.generate_key().decode()]
    result = kept.post.apply_async(kwargs={"to": "a"}, countdown=600, keep_failed="1m", encrypt=encrypt)
    (cancelled := TaskHandle.of(result)).cancel()
    after(hours=2)
    assert on_record() == {cancelled.id}
    inline.run_due()
    assert result.state == "REVOKED"
    upkeep()
    assert cancelled.id not in on_record()


def test_a_call_that_was_absorbed_still_finds_the_outcome_of_its_leader():
    leader = kept.greet_briefly.enqueue("a").id
    inline.run_due()
    AbsorbedCall.objects.create(task_id=leader + 1, leader_id=leader)
    after(hours=2)
    assert on_record() == {leader}
    AbsorbedCall.objects.all().delete()
    upkeep()
    assert on_record() == set()


def test_a_canvas_keeps_its_parts_while_it_runs_or_can_be_repaired_and_then_goes():
    late = kept.post.s(to="late", fails=True).set(queue="slow")
    result = chord([kept.post.s(to=ADDRESS), late])(kept.post.s(to="body"))
    inline.run_due(serves=lambda queue: queue != "slow")
    after(hours=2)
    inline.run_due()
    after(days=100)

    journal.note("mended")
    assert Canvas.of(result).resume() == 1
    wait_until(lambda: inline.run_due() is not None and result.state == "SUCCESS")
    assert [each.to for each in journal.entries("posted")] == [ADDRESS, "late", "late", "body"]
    after(hours=2)
    assert not TaskRun.objects.filter(type=kept.post.name, status="succeeded").exists()


def test_a_canvas_goes_with_the_last_record_of_its_tasks():
    chain(*(kept.post.s(to=ADDRESS) for _ in range(3))).delay()
    inline.run_due()
    assert TaskCanvas.objects.exists()
    age(hours=2)
    upkeep()
    assert (TaskCanvas.objects.exists(), places_that_hold(ADDRESS)) == (False, set())


def test_a_batch_keeps_its_failures_until_it_has_ended():
    with Batch("mixed") as batch:
        add.using(batch=batch, keep="1m").enqueue(1)
        fail.using(batch=batch, keep_failed="1m").enqueue()
        add.using(batch=batch, queue="slow", keep="2555d").enqueue(1)
    inline.run_due(serves=lambda queue: queue != "slow")
    after(hours=1)
    assert [*TaskRun.objects.values_list("status", flat=True)] == ["failed"]

    inline.run_due()
    after(hours=1)
    assert (batch.counts.succeeded, batch.counts.failed, TaskRun.objects.get().queue) == (2, 1, "slow")
    after(days=400)
    assert (TaskBatch.objects.count(), TaskRun.objects.count()) == (0, 1)


def finished(workflow, **options):
    run = workflow.start({"to": ADDRESS, **options}, key=7)
    run.send_event("answer", ADDRESS)
    inline.run_due()
    return run


@pytest.mark.parametrize("workflow", [kept.welcome, kept.listed], ids=["function", "list"])
def test_a_workflow_is_emptied_and_its_key_starts_nothing_again(workflow):
    run = finished(workflow)
    after(minutes=59)
    assert ADDRESS in run.wait(0)

    after(minutes=2)
    assert (places_that_hold(ADDRESS), on_record()) == (set(), set())
    assert workflow.start({"to": "b"}, key=7) == run
    assert (run.status, run.send_event("answer", 1), WorkerTask.objects.count()) == ("done", False, 0)
    with pytest.raises(NotFound, match="is done, but its contents are no longer kept"):
        run.wait(0)
    with pytest.raises(WrongState, match="no longer kept"):
        run.send_event("answer", 1, reopen=True)

    after(days=360)
    assert WorkflowRun.objects.exists()
    after(days=10)
    assert not WorkflowRun.objects.exists()


def test_an_unfinished_workflow_keeps_all():
    run = kept.welcome.start({"to": ADDRESS})
    inline.run_due()
    before = on_record()
    after(days=800)
    assert on_record() == before
    run.send_event("answer", "yes")
    inline.run_due()
    assert run.wait(0) == [ADDRESS, ADDRESS, "others", "yes"]


@pytest.mark.parametrize(
    ("workflow", "days"), [(kept.welcome, 29), (kept.listed, 29), (kept.archived, 2000), (kept.audited, 300)]
)
def test_a_failed_workflow_can_be_resumed_for_as_long_as_it_is_kept(workflow, days):
    run = finished(workflow, fails=True)
    before = on_record()
    after(days=days)
    assert on_record() == before

    journal.note("mended")
    run.resume()
    inline.run_due()
    assert ADDRESS in run.wait(0)


@pytest.mark.parametrize("workflow", [kept.welcome, kept.listed], ids=["function", "list"])
def test_a_failed_workflow_that_was_emptied_is_not_resumed(workflow):
    run = finished(workflow, fails=True)
    after(days=31)
    assert places_that_hold(ADDRESS) == set()
    with pytest.raises(WrongState, match="no longer kept"):
        run.resume()
    with pytest.raises(TaskFailed, match="no longer kept"):
        run.wait(0)


def test_steps_and_children_go_by_a_keep_of_their_own():
    run = finished(kept.audited)
    after(hours=2)
    assert not TaskRun.objects.filter(type=kept.greet_briefly.type).exists()
    assert run.wait(0) == [ADDRESS]
    after(days=400)
    assert (WorkflowRun.objects.count(), TaskRun.objects.get().type) == (0, "workflow.kept.audited._note")


def test_a_run_stays_until_the_task_that_called_it_has_its_result():
    call = kept.listed.task.using(queue="slow").enqueue(to=ADDRESS)
    inline.run_due(serves=lambda queue: queue == "slow")
    inline.run_due(serves=lambda queue: queue != "slow")
    assert WorkflowRun.objects.get().status == "done"
    after(hours=2)
    wait_until(lambda: inline.run_due() is not None and call.status == "succeeded")
    assert call.wait(0) == [ADDRESS]
    after(hours=2)
    assert places_that_hold(ADDRESS) == set()


def test_the_last_outcome_of_a_schedule_outlasts_its_record():
    task = kept.greet_briefly.enqueue("a")
    inline.run_due()
    TaskRun.objects.update(owner_kind=ENTRY, owner_id=1)
    RecurrentTask.objects.create(
        name="n", type="t", owner_kind=ENTRY, owner_id=1, last_worker_task_id=task.id
    )
    before = schedules.entries(RecurrentTask.objects.all())
    after(hours=2)
    assert (on_record(), schedules.entries(RecurrentTask.objects.all())) == (set(), before)


def test_chunks_pass_over_what_must_stay_and_the_command_counts_the_rest(monkeypatch):
    monkeypatch.setattr(removal, "CHUNK_ROWS", 2)
    handles = kept.greet_briefly.enqueue_many([{"to": "a"}] * 9)
    inline.run_due()
    needed = {each.id for each in handles[:5]}
    AbsorbedCall.objects.bulk_create(AbsorbedCall(task_id=-pk, leader_id=pk) for pk in needed)
    age(hours=2)
    rollup.roll_up()

    for arguments, verb in (["--dry-run"], "Would remove"), ([], "Removed"):
        call_command("purgelogs", *arguments, stdout=(output := StringIO()))
        assert f"{verb} tasks past their keep: 4\n" in output.getvalue()
    assert on_record() == needed


def test_what_was_still_needed_is_looked_at_again_only_after_a_pause():
    leader = kept.greet_briefly.enqueue("a").id
    inline.run_due()
    AbsorbedCall.objects.create(task_id=0, leader_id=leader)
    age(hours=2)
    rollup.roll_up()
    (sweeper := keep.Sweeper()).sweep()
    AbsorbedCall.objects.all().delete()
    sweeper.sweep()
    assert on_record() == {leader}
    sweeper.start_over_at = 0
    sweeper.sweep()
    assert on_record() == set()


@pytest.mark.postgres
@pytest.mark.usefixtures("few_rows_in_time")
def test_a_delete_that_is_too_slow_is_made_smaller():
    kept.greet_briefly.enqueue_many([{"to": "a"}] * 100)
    inline.run_due()
    age(hours=2)
    upkeep()
    assert on_record() == set()


def test_a_worker_removes_records_with_no_beat(cluster):
    cluster.worker(concurrency=1)
    brief, usual = kept.greet_briefly.using(keep="1m").enqueue("a"), add.enqueue(1)
    assert (brief.wait(30), usual.wait(30)) == ("a", 1)
    assert brief.run.keep_until - brief.run.finished_at == timedelta(minutes=1)
    age(minutes=1)
    wait_until(lambda: on_record() == {usual.id})


def nightly(**options):
    return jobs.define("nightly", schedule="0 3 * * *", steps=[jobs.Call(kept.greet, to="a")], **options)


def test_a_job_run_is_emptied_and_its_slot_is_not_run_again():
    job, period = nightly(keep="1h"), (timezone.now() - timedelta(days=2), timezone.now())
    slots = jobs.backfill(job, *period).slots
    inline.run_due()
    after(minutes=59)
    assert len(on_record()) == len(slots)

    after(minutes=2)
    assert (on_record(), jobs.get(job).run_count) == (set(), len(slots))
    assert jobs.backfill(job, *period).succeeded == slots
    after(days=370)
    assert not JobRun.objects.exists()


def test_a_failed_job_run_keeps_its_steps_until_its_own_time_and_is_then_not_resumed():
    steps = [jobs.Call(add, a=1), jobs.Call(fail, message=ADDRESS)]
    run = jobs.run(jobs.define("job", steps=steps, keep="1h", keep_failed="30d"))
    inline.run_due()
    after(days=29)
    jobs.resume(run)
    assert jobs.get_run(run).keep_until is None
    inline.run_due()
    after(days=29)
    assert run.step_runs.count() == 3

    after(days=2)
    assert places_that_hold(ADDRESS) == {"tasks_app_job.steps", "tasks_app_jobversion.steps"}
    assert (jobs.get_run(run).status, on_record()) == ("failed", set())
    with pytest.raises(WrongState, match="no longer kept"):
        jobs.resume(run)


def test_a_job_run_goes_by_its_own_version_which_stays_with_it():
    run = jobs.run(job := nightly(keep="2555d"))
    jobs.update(job, keep="1h")
    inline.run_due()
    long_ago = timezone.now() - timedelta(days=2000)
    JobVersion.objects.filter(version=1).update(valid_from=long_ago, valid_to=long_ago + timedelta(days=1))
    after(days=2000)
    call_command("purgeversions", stdout=StringIO())
    assert (run.step_runs.count(), run.definition.options) == (1, {"keep": 2555 * 86400})

    after(days=600)
    call_command("purgeversions", stdout=StringIO())
    assert (on_record(), JobRun.objects.count(), JobVersion.objects.get().version) == (set(), 0, 2)


@pytest.mark.parametrize("ending", ["cancelled", "skipped"])
def test_a_job_run_that_never_started_goes_by_keep_failed(ending):
    job = nightly(keep_failed="1h")
    jobs.run(job)
    waiting = jobs.run(job)
    jobs.cancel(waiting) if ending == "cancelled" else jobs.deactivate(job)
    inline.run_due()
    after(hours=2)
    assert JobRun.objects.exclude(emptied_at=None).values_list("pk", "status").get() == (waiting.pk, ending)


def test_parameters_stay_until_the_jobs_that_follow_have_them_and_no_repeat_goes_without():
    def define(name, **more):
        return jobs.define(name, params={"to": "nobody"}, steps=[jobs.Call(add, a=1)], **more)

    define("orders", schedule="0 3 * * *", keep="1h")
    define("customers", schedule="0 3 * * *")
    report = define("report", schedule=After("orders", "customers", wait_for="all"), keep="1h")
    slot = "2026-03-01 03:00"
    first = jobs.run("orders", slot=slot, params={"to": ADDRESS})
    inline.run_due()
    after(hours=2)
    jobs.run("customers", slot=slot)
    inline.run_due()
    assert report.runs.get().params == {"to": ADDRESS}

    after(hours=2)
    assert places_that_hold(ADDRESS) == set()
    assert objections.to_repeating_job_run(jobs.get_run(first)) == "its contents are no longer kept"


def test_a_job_that_follows_an_emptied_run_does_not_fall_back_on_its_defaults():
    for name in "orders", "customers":
        jobs.define(name, schedule="0 3 * * *", params={"to": "a"}, steps=[jobs.Call(add, a=1)], keep="1h")
    both = After("orders", "customers", wait_for="all")
    report = jobs.define("report", schedule=both, params={"to": "a"}, steps=[jobs.Call(add, a=1)])
    for name, params in ("orders", {"to": ADDRESS}), ("customers", None):
        jobs.run(name, slot="2026-03-01 12:34", params=params)
        inline.run_due()
        after(hours=2)
    assert {*report.runs.values_list("status", flat=True)} == {"skipped"}


def test_the_pages_of_an_emptied_run_say_so(admin_client):
    workflow_run, job_run = finished(kept.welcome), jobs.run(nightly(keep="1h"))
    inline.run_due()
    after(hours=2)
    for page in f"workflowrun/{workflow_run.run.pk}", f"jobrun/{job_run.pk}":
        assert "no longer kept" in admin_client.get(f"/admin/tasks_app/{page}/change/").text
    assert "<dd>1 hour</dd>" in admin_client.get(f"/admin/tasks_app/job/{job_run.job_id}/change/").text
