"""Runs that wait for an event."""

import pytest

from tasks_app import WaitTimeout
from tasks_app.models import FutureTask, Notification, WorkerTask
from tasks_app.workflows import JobQueue
from tests.sample.flows import patient, twice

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
