"""A task that is told to stop does stop, and telling it holds no worker up."""

from datetime import timedelta

import pytest
from django.db import connection, transaction

from tasks_app import TaskCancelled, TaskFailed, scheduler_db
from tasks_app.exceptions import WrongState
from tests.sample.basics import add, mark
from tests.sample.lingering import linger
from tests.support import journal


@pytest.mark.once
def test_a_coroutine_has_ended_before_its_timeout_or_cancel_is_on_record(cluster):
    cluster.worker(concurrency=1)

    with pytest.raises(TaskFailed, match="Timed out"):
        linger.using(timeout=0.5).enqueue().wait(60)
    assert [entry.event for entry in journal.entries()] == ["start", "end"]

    handle = linger.enqueue()
    journal.wait_for("start", 2)
    handle.cancel()
    with pytest.raises(TaskCancelled):
        handle.wait(60)
    assert [entry.event for entry in journal.entries()] == ["start", "end"] * 2
    assert len({entry.pid for entry in journal.entries()}) == 1


@pytest.mark.postgres
def test_a_cancel_in_an_open_transaction_stalls_no_worker_and_counts_from_its_commit(cluster):
    cluster.worker(concurrency=1)
    running = mark.enqueue(gate="go")
    journal.wait_for("start")
    following = add.enqueue(1)
    with transaction.atomic():
        assert running.cancel()
        assert scheduler_db.task_delete(running.id)
        journal.open_gate("go")
        assert following.wait(60) == 1

    endless = mark.enqueue(gate="never")
    journal.wait_for("start", 2)
    with transaction.atomic():
        endless.cancel()
        connection.run_on_commit.clear()  # As if the caller died right after its commit.
    with pytest.raises(TaskCancelled):
        endless.wait(60)


@pytest.mark.once
@pytest.mark.django_db
def test_waiting_for_a_later_task_before_its_commit_is_refused():
    with pytest.raises(WrongState, match="before the transaction"):
        add.using(run_after=timedelta(0)).enqueue(1).wait(1)
