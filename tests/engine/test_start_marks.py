"""Tasks that must not start twice share a claim, and a crash costs only the one that was running."""

import pytest
from django.db import connections

from tasks_app.engine.claiming import marks, rescue
from tasks_app.engine.claiming.claim import Claimer
from tasks_app.engine.database import db
from tasks_app.engine.enqueueing import future
from tasks_app.engine.settling.settle import settle
from tasks_app.engine.tasks import outcomes, task_locks
from tasks_app.engine.tasks.outcomes import Outcome
from tasks_app.models import RunStatus, StartMark, TaskRun
from tasks_app.worker.capacity import Capacity, Durations
from tasks_app.worker.sequence import TaskSequence
from tests.sample.concurrent import once, share_claims
from tests.support import journal
from tests.support.waiting import wait_until

pytestmark = pytest.mark.django_db(transaction=True)


def claim_all():
    return Claimer("gone").claim("default", task_locks.new_token(), Capacity(Durations({once.type: 0.0})))


def take_for_dead(claim):
    assert rescue.rescue(
        rescue.claimed_by("gone"), task_locks.prefix_of(claim.token), rescue.Crash("it was tried")
    )


def test_a_crash_loses_only_the_task_that_was_running(cluster):
    cluster.worker(concurrency=1)
    for task in share_claims, once:
        task.enqueue().wait(60)
    journal.clear()
    fates = [None, "fail", None, "die", None, None]

    handles = once.enqueue_many({"then": fate} for fate in fates)

    wait_until(lambda: not any(handle.status.is_live for handle in handles))
    runs = [TaskRun.objects.get(task_id=handle.id) for handle in handles]
    assert [run.status for run in runs] == [
        "succeeded",
        "failed",
        "succeeded",
        "lost",
        "succeeded",
        "succeeded",
    ]
    assert (runs[0].result, runs[1].error) == (handles[0].id, "ValueError: On purpose.")
    starts = journal.entries("start")
    assert [entry.id for entry in starts] == [handle.id for handle in handles]
    assert len({entry.token for entry in starts[:4]}) == 1


def test_a_worker_that_was_taken_for_dead_starts_nothing():
    handles = once.enqueue_many([{}] * 4)
    claim = claim_all()
    first, second, third, _ = claim.tasks
    marker = marks.Marker(claim.token)
    assert marker.mark(first, connections["default"])
    first.output = "Done."
    marker.note(Outcome(first, RunStatus.SUCCEEDED, "7"))
    assert marker.mark(second, connections["default"])

    take_for_dead(claim)

    assert not marker.mark(third, connections["default"])
    assert [handle.status for handle in handles] == ["succeeded", "failed", "waiting", "waiting"]
    assert (handles[0].wait(0), handles[0].run.output) == (7, "Done.")
    assert not StartMark.objects.exists()


def test_without_its_marks_any_task_of_a_claim_may_have_started():
    handles = once.enqueue_many([{}] * 3)
    claim = claim_all()
    StartMark.objects.all().delete()

    take_for_dead(claim)

    assert all("may have started" in handle.run.error for handle in handles)


@pytest.mark.postgres
def test_a_worker_that_outlives_a_crash_of_the_database_loses_nothing(cluster):
    handles = once.enqueue_many([{}] * 3)
    claim = claim_all()
    cluster.postgres.restart("immediate")
    db.disconnect()

    started = TaskSequence("default", claim).run(execute=pytest.fail, must_stop=lambda: False)

    assert started == []
    assert [handle.status for handle in handles] == ["waiting"] * 3
    assert not TaskRun.objects.exists()


def test_a_mark_says_nothing_of_the_next_attempt_in_another_claim():
    handle, _ = once.enqueue_many([{}] * 2)
    claim = claim_all()
    first, second = claim.tasks
    marker, put_off = marks.Marker(claim.token), outcomes.not_started(first)
    marker.note(put_off)
    assert marker.mark(second, connections["default"])
    settle([put_off])
    future.move_due()
    token = task_locks.new_token(task_locks.prefix_of(claim.token))
    assert Claimer("gone").claim("default", token, Capacity(Durations())).tasks

    take_for_dead(claim)

    assert "may have started" in handle.run.error
