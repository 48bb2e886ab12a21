"""What a caller's open transaction does to the workers. SQLite has one writer at a time, whatever we do."""

from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest
from django.db import connections, transaction
from django.db.models.functions import Now

from tasks_app import jobs, scheduler_db
from tasks_app.engine import control
from tasks_app.engine.settling import pending_endings, settle
from tasks_app.models import FutureTask, PendingEnding, TaskRun, WorkflowRun
from tasks_app.worker.inline import InlineWorker
from tasks_app.workflows import JobQueue, Workflow
from tests.sample.basics import add, echo, mark
from tests.sample.flows import first, mixed, park, patient, woken
from tests.support import journal
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.postgres, pytest.mark.django_db(transaction=True)]

gated = Workflow("gated", [first, park, woken])


@pytest.fixture
def elsewhere(work):
    """Work as another process would, on a connection of its own."""

    def run():
        try:
            work()
        finally:
            connections.close_all()

    with ThreadPoolExecutor(1) as pool:
        yield lambda: pool.submit(run)
        journal.open_gate("open")


def test_neither_an_event_nor_a_refused_edit_keeps_a_step_from_ending(elsewhere, work):
    handle, queue = gated.start({"gate": "open"}), JobQueue()
    queue.jobqueue_sync_delay = 0
    worker = elsewhere()
    journal.wait_for("at gate")

    with transaction.atomic():
        message = handle.run.message
        assert handle.send_event("go", "paid")
        assert not handle.send_event("go", "paid")
        assert queue.job_done(message) is None
        assert not queue.lock_job(dict(message))
        queue.unlock_job(message)
        journal.open_gate("open")
        worker.result(60)
        assert handle.run.waits_for == "go"
    work()

    assert handle.wait(0) == {"event": "paid"}


@pytest.mark.parametrize("commit", [True, False])
def test_a_step_that_ends_during_a_cancel_waits_for_nobody_and_loses_nothing(elsewhere, work, commit):
    handle = gated.start({"gate": "open"})
    worker = elsewhere()
    journal.wait_for("at gate")

    with transaction.atomic():
        handle.cancel()
        journal.open_gate("open")
        worker.result(60)
        assert TaskRun.objects.get().status == "succeeded"
        transaction.set_rollback(not commit)
    work()

    assert (handle.status, handle.run.step) == (("cancelled", "first") if commit else ("pending", "park"))
    assert (handle.options["trail"], len(journal.entries("at gate"))) == (["first"], 1)


def test_a_run_stays_locked_until_it_has_taken_the_ending_of_its_step(elsewhere):
    handle, queue = gated.start(), JobQueue()
    queue.jobqueue_sync_delay = 0
    with transaction.atomic():
        list(WorkflowRun.objects.select_for_update(no_key=True))
        elsewhere().result(60)

    assert queue.job_done(handle.run.message) is None
    assert (pending_endings.redeliver(), handle.run.step, PendingEnding.objects.count()) == (1, "park", 0)


@pytest.mark.parametrize("due", ["deadline", "hook", "router"])
def test_a_task_for_a_run_that_is_being_edited_comes_back_later(elsewhere, work, due):
    handle = (mixed if due == "hook" else patient).start({"seconds": 0.001} if due == "deadline" else {})
    InlineWorker().run_claim("default")
    if due == "router":
        JobQueue().queue("workflow", handle.run.message)
    if due == "deadline":
        FutureTask.objects.update(execution_time=Now())

    with transaction.atomic():
        list(WorkflowRun.objects.select_for_update(no_key=True))
        elsewhere().result(60)
        assert TaskRun.objects.latest("id").status == "postponed"
    work(hurry=True)

    assert handle.status == ("failed" if due == "deadline" else "done")


@pytest.mark.parametrize("kind", ["workflow", "job"])
def test_a_cancel_that_meets_the_ending_of_its_step_does_not_deadlock(
    elsewhere, work, monkeypatch, caplog, kind
):
    """The worker has the task and wants the owner's row, while the cancel has that row and wants the task."""
    if kind == "job":
        run = jobs.run(jobs.define("job", steps=[jobs.Call(mark, gate="open"), jobs.Call(add, a=1)]))
        cancel, status = lambda: jobs.cancel(run), lambda: jobs.get_run(run).status
    else:
        handle = gated.start({"gate": "open"})
        cancel, status = handle.cancel, lambda: handle.status
    settling, notify, cancel_tasks = Event(), settle.notify_owners, control.cancel

    def cancel_while_settling(ids):
        journal.open_gate("open")
        assert settling.wait(60)
        return cancel_tasks(ids)

    monkeypatch.setattr(
        settle, "notify_owners", lambda *given, **how: settling.set() or notify(*given, **how)
    )
    monkeypatch.setattr(control, "cancel", cancel_while_settling)
    monkeypatch.setattr(control, "_request_where_running", lambda ids: set())  # As if claimed a moment later.
    worker = elsewhere()
    journal.wait_for("start" if kind == "job" else "at gate")

    with transaction.atomic():
        assert cancel()
    worker.result(60)
    work()

    assert (status(), TaskRun.objects.count(), "deadlock" in caplog.text) == ("cancelled", 1, False)


def test_a_lock_that_is_refused_holds_up_no_task(elsewhere):
    narrow = Workflow("narrow", [first], max_running=1)
    running = narrow.start({"gate": "open"})
    worker = elsewhere()
    journal.wait_for("at gate")
    refused = narrow.start().run.task_id

    with transaction.atomic():
        assert not scheduler_db.task_lock(refused, 1, 1)
        assert not scheduler_db.task_lock(running.run.task_id, 1, 1)
        journal.open_gate("open")
        worker.result(60)

    assert running.status == "done"


def test_a_task_that_ends_while_its_limit_is_being_taken_waits_for_nobody(elsewhere):
    limited = Workflow("limited", [first], max_running=2)
    running = limited.start({"gate": "open"})
    worker = elsewhere()
    journal.wait_for("at gate")
    by_hand = limited.start().run.task_id

    with transaction.atomic():
        assert scheduler_db.task_lock(by_hand, 1, 1)
        journal.open_gate("open")
        wait_until(lambda: running.status == "done")
    worker.result(60)

    assert (running.status, TaskRun.objects.count()) == ("done", 1)


def test_a_limit_that_is_being_taken_holds_up_no_task_behind_it(elsewhere):
    by_hand, *_ = echo.using(max_running=2).enqueue_many([{}] * 20)
    other, *_ = echo.using(max_running=2, name="other").enqueue_many([{}] * 20)
    behind = add.enqueue(1, 2)

    with transaction.atomic():
        assert scheduler_db.task_lock(by_hand.id, 1, 1)
        assert scheduler_db.task_lock(other.id, 1, 1)
        worker = elsewhere()
        wait_until(lambda: behind.status == "succeeded")
    scheduler_db.task_delete(by_hand.id)
    scheduler_db.task_delete(other.id)
    worker.result(60)
