"""A cancel in a transaction that stays open holds up no worker."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from threading import Event

import pytest
from django.db import connections, transaction

from tasks_app.engine import control
from tasks_app.engine.tasks import task_locks
from tasks_app.models import WorkerTask
from tests.sample.basics import echo
from tests.support.waiting import wait_until

WAITING_FOR_A_LOCK = "SELECT 1 FROM pg_stat_activity WHERE wait_event_type = 'Lock'"


@pytest.mark.postgres
def test_a_task_that_is_claimed_during_the_cancel_stays_free_to_be_settled(transactional_db, backend):
    running, waiting = echo.enqueue_many([{}, {}])
    has_cancelled, may_commit = Event(), Event()

    def cancel():
        with closing(connections["default"]), transaction.atomic():
            count = control.cancel([running.id, waiting.id])
            has_cancelled.set()
            may_commit.wait(60)
        return count

    with ThreadPoolExecutor(1) as caller:
        try:
            with transaction.atomic():
                task_locks.lock([running.id], task_locks.new_token(), 1, "a worker")
                cancelling = caller.submit(cancel)
                wait_until(lambda: backend.postgres.execute(WAITING_FOR_A_LOCK))
            assert has_cancelled.wait(60)
            with transaction.atomic():
                assert not WorkerTask.objects.select_for_update(nowait=True).get(id=running.id).cancelled
        finally:
            may_commit.set()

    assert cancelling.result() == 2
    assert (WorkerTask.objects.get(id=running.id).cancelled, waiting.status) == (True, "cancelled")
