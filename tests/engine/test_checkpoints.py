"""A task saves its place, and goes on from there after a retry, a crash or a deploy."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import pytest
import time_machine
from django.contrib.auth.models import Group
from django.db import connections, transaction

from tasks_app import TaskFailed, TaskHandle, current_task, jobs
from tasks_app.engine import control
from tasks_app.engine.claiming import rescue
from tasks_app.engine.claiming.claim import Claimer, OneTask
from tasks_app.engine.enqueueing import future
from tasks_app.engine.settling.settle import settle
from tasks_app.engine.tasks import checkpoints, outcomes, task_locks
from tasks_app.exceptions import Interrupted, InvalidInput
from tasks_app.models import FutureTask, JobRun, TaskRun, Worker, WorkerTask
from tasks_app.models.tasks import Checkpoint
from tasks_app.testing import as_task, run_due
from tasks_app.worker import inline
from tasks_app.workflows import Step, Workflow, workflow
from tests.sample import checkpointed
from tests.sample.checkpointed import celery_counting, counting
from tests.sample.concurrent import query
from tests.support import journal
from tests.support.waiting import wait_until

pytestmark = pytest.mark.django_db(transaction=True)


def counted():
    return [entry.number for entry in journal.entries("counted")]


def statuses():
    return list(TaskRun.objects.order_by("id").values_list("status", flat=True))


def claim_one():
    future.move_due()
    [task] = Claimer("gone").claim("default", task_locks.new_token(), OneTask()).tasks
    return task


def take_for_dead(task):
    assert rescue.rescue(
        rescue.claimed_by("gone"), task_locks.prefix_of(task.token), rescue.Crash("it was tried")
    )


@pytest.mark.parametrize(
    "start",
    [
        lambda: counting.using(attempts=2).enqueue("fail"),
        lambda: counting.enqueue("retry"),
        lambda: celery_counting.delay("fail"),
        lambda: checkpointed.django_counting.enqueue("retry"),
    ],
    ids=["a failure", "Retry", "Celery's retry", "Django's task"],
)
def test_a_checkpoint_and_the_progress_outlast_a_retry(start):
    start()

    inline.InlineWorker().run_claim("default")
    assert FutureTask.objects.get().progress == [1, 3]
    future.move_due()
    assert TaskHandle(WorkerTask.objects.get().id).progress == (1, 3)

    assert run_due()[-1].result == 3
    assert counted() == [1, 2, 2, 3]


def test_a_checkpoint_and_the_progress_outlast_a_retry_by_hand_and_then_go():
    failed = counting.enqueue("fail")
    run_due(allow_failures=True)
    checkpoints.remove_unneeded()

    again = failed.retry()
    checkpoints.remove_unneeded()
    assert again.progress == (1, 3)
    run_due()
    assert (again.wait(0), counted()) == (3, [1, 2, 2, 3])

    checkpoints.remove_unneeded()
    assert not Checkpoint.objects.exists()


def test_a_resumed_job_goes_on_from_its_steps_checkpoint():
    jobs.define("count", steps=[jobs.Call(counting, then="fail")])
    jobs.run("count")
    run_due(allow_failures=True)

    jobs.resume(JobRun.objects.get())
    run_due()

    assert counted() == [1, 2, 2, 3]


@pytest.mark.parametrize(
    ("then", "params", "numbers"),
    [("fail", {"given": 3}, [2, 3]), (None, {}, [1, 2, 3]), ("fail", {"default": 2}, [1, 2, 3])],
)
def test_a_step_whose_arguments_or_parameters_have_changed_starts_over(then, params, numbers):
    defaults = {"default": 1, "given": 1}
    job = jobs.define("count", steps=[jobs.Call(counting, then="fail")], params=defaults)
    run = jobs.run(job, params={"given": 2})
    run_due(allow_failures=True)
    jobs.update("count", steps=[jobs.Call(counting, then=then), jobs.Shell("true")], params=defaults | params)

    jobs.resume(run, current_version=True)
    run_due()

    assert counted() == [1, 2, *numbers]


@pytest.mark.parametrize(("options", "changes"), [({}, {"then": None}), ({"unique": True}, {})])
def test_a_retry_by_hand_starts_over_if_it_is_edited_or_unique(options, changes):
    failed = counting.using(**options).enqueue("fail")
    run_due(allow_failures=True)

    failed.retry(**changes)
    run_due()

    assert counted() == [1, 2, 1, 2, 3]


def test_a_checkpoint_outlasts_a_resume_whose_task_never_looked_at_it():
    run = WORKFLOWS["as it failed"].start()
    run_due(allow_failures=True)
    run.resume()
    run.cancel()

    run.resume()
    run_due()

    assert counted() == [1, 2, 2, 3]


def count_in_a_step(flow):
    checkpointed.count("fail")


def nothing(flow):
    pass


WORKFLOWS = {
    "as it failed": Workflow("counting", [nothing, count_in_a_step]),
    "after an undo": Workflow("counting_undone", [Step(nothing, undo=nothing), count_in_a_step]),
}


@pytest.mark.parametrize(("name", "numbers"), [("as it failed", [2, 3]), ("after an undo", [1, 2, 3])])
def test_a_resumed_workflow_goes_on_from_its_steps_checkpoint_unless_it_was_undone(name, numbers):
    run = WORKFLOWS[name].start()
    run_due(allow_failures=True)

    run.resume()
    run_due()

    assert counted() == [1, 2, *numbers]


@workflow
def counting_function(flow):
    flow.run(checkpointed.count)


@workflow
def calling_function(flow):
    return flow.call(counting, "retry")


def test_a_workflow_that_is_a_function_is_told_to_call_a_task_which_then_works():
    refused, calling = counting_function.start(), calling_function.start()

    run_due(allow_failures=True)

    with pytest.raises(TaskFailed, match=r"flow\.call"):
        refused.wait(0)
    assert (calling.wait(0), counted()) == (3, [1, 2, 2, 3])


def test_a_unique_task_that_absorbs_a_newer_call_does_all_of_the_work_again():
    unique = counting.using(unique=True)
    unique.enqueue("retry")
    inline.InlineWorker().run_claim("default")
    newer = unique.enqueue("retry")

    run_due()

    assert (newer.wait(0), counted()[-3:]) == (3, [1, 2, 3])


def test_a_crash_still_follows_on_crash(cluster):
    cluster.worker(concurrency=1)

    assert counting.enqueue("die").wait(60) == 3
    assert counted() == [1, 2, 2, 3]

    journal.clear()
    lost = counting.using(on_crash="fail").enqueue("die")
    with pytest.raises(TaskFailed, match="Worker lost"):
        lost.wait(60)
    assert (lost.retry().wait(60), counted()) == (3, [1, 2, 2, 3])


@pytest.mark.parametrize(
    ("start", "pool"),
    [
        (lambda: counting.using(on_crash="fail").enqueue("wait"), "prefork"),
        (lambda: celery_counting.delay("wait"), "prefork"),
        (lambda: celery_counting.delay("wait"), "threads"),
        (checkpointed.counting_later.enqueue, "prefork"),
    ],
    ids=["task", "Celery", "threads", "coroutine"],
)
def test_a_stopping_worker_hands_a_task_over_at_its_next_checkpoint(cluster, start, pool):
    old = cluster.worker(concurrency=1, args=[f"--pool={pool}"])
    start()
    journal.wait_for("counted", 2)
    old.signal(signal.SIGTERM)
    wait_until(Worker.objects.filter(is_stopping=True).exists)

    journal.open_gate("go")
    assert old.wait() == 0
    assert (counted(), statuses(), journal.entries("caught")) == ([1, 2], ["postponed"], [])

    [run] = run_due()
    assert (run.result, run.attempt, counted()) == (3, 1, [1, 2, 3])


def test_a_task_that_was_handed_over_does_not_expire():
    Worker.objects.create(id="inline", pid=1, is_stopping=True)
    counting.using(expires="1h").enqueue()
    celery_counting.apply_async(expires=3600)
    runner = inline.InlineWorker()
    for _ in range(2):
        runner.run_claim("default")
    assert statuses() == ["postponed"] * 2
    Worker.objects.all().delete()
    FutureTask.objects.update(execution_time=datetime.now(UTC) - timedelta(hours=2))

    with time_machine.travel(datetime.now(UTC) + timedelta(hours=2)):
        assert [run.result for run in run_due()] == [3, 3]


def test_a_checkpoint_in_a_transaction_hands_nothing_over():
    Worker.objects.create(id="inline", pid=1, is_stopping=True)
    journal.open_gate("go")
    checkpointed.in_a_transaction.enqueue()

    assert [run.status for run in run_due()] == ["succeeded"]


def test_a_checkpoint_commits_and_rolls_back_with_its_transaction():
    counting.enqueue()
    task = claim_one()
    assert task.last_checkpoint is None

    with transaction.atomic():
        task.checkpoint({"row": 1})
    with suppress(ValueError), transaction.atomic():
        task.checkpoint({"row": 2})
        assert task.last_checkpoint == {"row": 2}
        raise ValueError

    assert task.last_checkpoint == {"row": 1}


def test_a_checkpoint_waits_for_the_commit_of_another_database():
    counting.enqueue()
    task, other = claim_one(), connections.create_connection("default")
    other.alias, connections["other"] = "other", other
    other.settings_dict = {**other.settings_dict, "OPTIONS": {}}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(connections, "all", lambda initialized_only: [connections["default"], other])
        patch.setattr(other, "ensure_connection", lambda: other.connection or other.connect())
        with transaction.atomic(using="other"):
            task.checkpoint(1)
            assert task.last_checkpoint is None
        with suppress(ValueError), transaction.atomic(using="other"):
            task.checkpoint(2)
            raise ValueError
    other.close()
    del connections["other"]

    assert task.last_checkpoint == 1


def test_only_the_holder_of_the_lock_can_make_a_checkpoint():
    counting.enqueue()
    former = claim_one()
    former.checkpoint(1)
    take_for_dead(former)
    holder = claim_one()

    @transaction.atomic
    def write_late():
        Group.objects.create(name="late")
        former.checkpoint(2)

    with pytest.raises(Interrupted, match="lost its lock"):
        write_late()

    assert (holder.last_checkpoint, Group.objects.count()) == (1, 0)


@pytest.mark.postgres
def test_an_uncommitted_checkpoint_blocks_no_rescue_or_cancel_and_the_next_holder_sees_it():
    handle = counting.enqueue()
    former, is_made, may_commit = claim_one(), threading.Event(), threading.Event()

    def freeze_in_a_transaction():
        with transaction.atomic():
            former.checkpoint("late")
            is_made.set()
            may_commit.wait(60)
        connections.close_all()

    with ThreadPoolExecutor(2) as threads:
        frozen = threads.submit(freeze_in_a_transaction)
        assert is_made.wait(60)
        take_for_dead(former)
        holder = claim_one()
        reading = threads.submit(lambda: holder.last_checkpoint)
        wait_until(lambda: query("SELECT count(*) FROM pg_locks WHERE NOT granted"))
        may_commit.set()
        frozen.result()
        assert reading.result() == "late"

        is_made.clear(), may_commit.clear()
        former = holder
        frozen = threads.submit(freeze_in_a_transaction)
        assert is_made.wait(60)
        assert control.cancel([handle.id]) == 1
        assert settle([outcomes.cancelled(holder)])
        assert not frozen.done()
        may_commit.set()

    assert handle.status == "cancelled"


def test_what_cannot_be_a_checkpoint_is_refused():
    handle = checkpointed.forgetting_to_await.enqueue()
    run_due(allow_failures=True)
    assert "use acheckpoint()" in handle.run.error

    with as_task(counting), pytest.raises(InvalidInput, match="checkpoint"):
        current_task().checkpoint({1, 2})


def test_a_test_can_call_a_task_with_a_checkpoint():
    with as_task(counting, checkpoint=1) as task:
        assert counting() == 3

    assert (counted(), task.last_checkpoint, Checkpoint.objects.count()) == ([2, 3], 3, 0)
