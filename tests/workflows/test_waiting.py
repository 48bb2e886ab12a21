"""Runs that wait for an event."""

from datetime import UTC, datetime, timedelta

import pytest

from tasks_app import WaitTimeout
from tasks_app.engine import control
from tasks_app.models import FutureTask, Notification, WorkerTask
from tasks_app.workflows import JobQueue, Step, Workflow, steps
from tests.sample.flows import park, patient, twice, woken

pytestmark = pytest.mark.django_db


@pytest.mark.parametrize("early", [False, True])
def test_an_event_resumes_a_run_once_whenever_it_comes(work, early):
    handle = twice.start({"seconds": 60})
    if not early:
        work()
        assert (handle.run.waits_for, WorkerTask.objects.count()) == ("go", 0)

    assert handle.send_event("go", {"n": 1})
    work()
    assert not handle.send_event("go", {"n": 1})
    work()

    assert (handle.run.step, handle.run.waits_for, FutureTask.objects.count()) == ("again", "go", 1)
    handle.send_event("go", {"n": 2})
    work()
    assert handle.wait(0) == {"event": {"n": 2}}
    assert not FutureTask.objects.exists()


def test_other_events_leave_a_run_waiting(work):
    handle = patient.start({"event_id": "b"})
    work()

    handle.send_event("stop", event_id="b")
    handle.send_event("go", event_id="a")
    work()
    assert handle.run.waits_for == "go"

    handle.send_event("go", "yes", event_id="b")
    work()
    assert handle.wait(0) == {"event": "yes"}


def test_a_run_that_is_done_takes_an_event_only_to_reopen(work):
    handle = patient.start()
    handle.send_event("go", 1)
    work()

    assert not handle.send_event("go", 2)
    assert handle.send_event("go", 2, reopen=True)
    work()

    assert handle.wait(0) == {"event": 2}
    assert handle.run.meta["log"] == ["park", "woken"]


def test_an_event_for_a_locked_run_takes_effect_when_the_lock_is_gone(work):
    handle, jobs = patient.start(), JobQueue()
    work()
    jobs.lock_job(handle.run.message)

    handle.send_event("go")
    work()
    assert handle.status == "pending"

    jobs.unlock_job(handle.run.message)
    work(hurry=True)
    assert handle.status == "done"


def test_a_deadline_fails_the_run_and_a_late_event_serves_its_resumption(work):
    handle = patient.start({"seconds": 0})
    work()

    assert handle.run.error == "The event 'go' did not come before its deadline."
    assert Notification.objects.count() == 1
    handle.send_event("go", "late")
    assert handle.status == "failed"
    handle.resume()
    work()
    assert handle.wait(0) == {"event": "late"}


def test_a_deadline_may_let_the_run_continue(work):
    handle = patient.start({"seconds": 0, "on_deadline": "continue"})
    work()
    assert handle.wait(0) == {"event": None}


@pytest.mark.django_db(transaction=True)
def test_waiting_for_a_parked_run_times_out(work):
    handle = patient.start()
    work()
    with pytest.raises(WaitTimeout):
        handle.wait(0.01)


@pytest.mark.parametrize("queue", ["default", "orders"])
def test_a_workflow_needs_no_queue_but_those_of_its_steps(work, monkeypatch, queue):
    workflow = Workflow(f"on {queue}", [park, woken], queue=queue)
    late, paid = workflow.start({"seconds": 0, "on_deadline": "continue"}), workflow.start()
    others = {"workflow", "default"} - {queue}
    work(spare=others)
    with monkeypatch.context() as patch:
        patch.delitem(steps.plans, workflow.name)
        paid.send_event("go", "paid")
    work(spare=others)

    assert [late.wait(0), paid.wait(0)] == [{"event": None}, {"event": "paid"}]


def test_a_deadline_on_a_date_is_kept_exactly_even_from_an_async_step_and_after_a_resumption(work):
    date = datetime.now(UTC).replace(microsecond=0) + timedelta(days=1)

    async def until(flow):
        flow.wait_for("go", deadline=date)

    handle = Workflow("dated", [until]).start()
    work()
    assert (handle.run.error, handle.run.deadline) == ("", date)

    handle.cancel()
    handle.resume()
    assert handle.run.deadline == FutureTask.objects.get().execution_time == date


def test_a_second_wait_in_one_step_replaces_the_first(work):
    def waver(flow):
        flow.wait_for("stop", deadline=timedelta(0), event_id="a")
        flow.wait_for("go")

    handle = Workflow("wavering", [waver, woken]).start()
    work()
    handle.send_event("go", 1)
    work()
    assert handle.wait(0) == {"event": 1}


def test_a_run_is_reopened_with_the_event_given_and_not_with_a_leftover(work):
    handle = patient.start()
    handle.send_event("go", "used")
    handle.send_event("go", "left over")
    work()

    handle.send_event("go", "new", reopen=True)
    work()

    assert handle.wait(0) == {"event": "new"}


@pytest.mark.parametrize(
    ("deployed", "then", "skipped"),
    [
        ("create provision finish welcome", "provision finish", None),
        ("provision welcome finish create", "provision finish", None),
        ("welcome finish create provision", "finish provision", None),
        ("create welcome new finish", "new finish", ["provision"]),
        ("renamed welcome provision finish", "provision finish", ["renamed"]),
    ],
)
def test_a_deploy_makes_a_waiting_run_neither_lose_nor_repeat_a_step(
    work, no_grace, caplog, deployed, then, skipped
):
    def deploy(names):
        steps.plans.pop("signup", None)
        return Workflow(
            "signup", [Step(park if name == "welcome" else woken, name=name) for name in names.split()]
        )

    handle = deploy("create welcome provision finish").start()
    work()
    deploy(deployed)

    handle.send_event("go")
    work()
    work(hurry=True)

    assert (handle.status, handle.run.meta["log"]) == ("done", ["create", "welcome", *then.split()])
    assert (handle.run.meta.get("skipped"), "without the steps" in caplog.text) == (skipped, bool(skipped))


def test_cancelling_the_task_of_a_deadline_cancels_its_run_which_can_be_resumed(work):
    handle = patient.start({"seconds": 60})
    work()

    control.cancel([FutureTask.objects.get().pk])
    assert handle.status == "cancelled"

    handle.resume()
    assert handle.run.deadline == FutureTask.objects.get().execution_time


def test_cancelling_the_task_that_hands_over_an_event_does_not_lose_the_event(work):
    handle, jobs = patient.start({"seconds": 60}), JobQueue()
    work()
    jobs.lock_job(handle.run.message)
    handle.send_event("go", 1)
    jobs.unlock_job(handle.run.message)

    control.cancel([WorkerTask.objects.get().pk])
    work()

    assert handle.wait(0) == {"event": 1}


def test_cancelling_a_message_to_the_router_cancels_the_run_that_depends_on_it(work):
    def halt(flow):
        flow.stopped = True

    handle = Workflow("halting", [halt, woken]).start()
    work()
    JobQueue().queue("workflow", handle.run.message)

    control.cancel([WorkerTask.objects.get().pk])

    assert handle.status == "cancelled"


def test_a_step_that_spoils_its_wait_fails_at_once(work):
    def spoil(flow):
        flow.wait_for("go")
        flow.meta["wait_seconds"] = "soon"

    handle = Workflow("spoilt wait", [spoil]).start()
    work()

    assert (handle.status, "wait_seconds" in handle.run.error) == ("failed", True)
