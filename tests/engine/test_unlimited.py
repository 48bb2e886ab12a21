"""Tasks with no limits are claimed in one round trip, and nothing else is."""

import pytest
from django.db import OperationalError, connection

from tasks_app.engine import queues
from tasks_app.engine.claiming.claim import Claimer, Remainder
from tasks_app.engine.database import db, dead_rows
from tasks_app.engine.gate import overrides
from tasks_app.engine.tasks import task_locks
from tasks_app.models import WorkerTask
from tasks_app.worker.capacity import Capacity, Durations
from tests.sample.basics import add, echo

pytestmark = [pytest.mark.postgres, pytest.mark.usefixtures("transactional_db")]


@pytest.fixture
def claim(monkeypatch):
    """Of a claimer that has met `echo`, and has found it quick."""
    monkeypatch.setattr(overrides, "FRESH_SECONDS", 0)
    # After a slow read, as on a busy machine, a claimer also asks whether dead rows were the cause.
    monkeypatch.setattr(dead_rows, "SLOW_SECONDS", float("inf"))
    claimer, durations = Claimer("test"), Durations({echo.type: 0.0})

    def claim():
        return claimer.claim("default", task_locks.new_token(), Capacity(durations))

    echo.enqueue()
    claim()
    return claim


def scripts_of(action, monkeypatch):
    scripts, script = [], db.script
    with monkeypatch.context() as patch:
        patch.setattr(db, "script", lambda sent, **values: scripts.append(sent) or script(sent, **values))
        return action(), len(scripts)


@pytest.mark.parametrize("count", [0, 1, 5])
def test_they_are_claimed_in_one_round_trip_and_in_order(claim, monkeypatch, count):
    ids = [echo.enqueue(number).id for number in range(count)]

    taken, scripts = scripts_of(claim, monkeypatch)

    assert ([task.id for task in taken.tasks], taken.remainder, scripts) == (ids, Remainder.NOTHING, 1)
    assert WorkerTask.objects.filter(lock_token=taken.token, worker="test").count() == count


@pytest.mark.parametrize(
    "enqueue",
    [
        lambda: add.enqueue(1),
        lambda: echo.using(max_running=5).enqueue(),
        lambda: echo.enqueue("large" * 10_000),
        lambda: WorkerTask.objects.filter(id=echo.enqueue().id).update(alone=True),
    ],
)
def test_any_other_task_at_the_head_goes_through_the_gate(claim, monkeypatch, enqueue):
    enqueue()
    first = WorkerTask.objects.latest("id").id
    echo.enqueue()

    taken, scripts = scripts_of(claim, monkeypatch)

    assert taken.tasks[0].id == first
    assert scripts > 2


@pytest.mark.parametrize(
    "pause", [lambda: queues.pause("default"), lambda: overrides.set_paused(echo.type, True)]
)
def test_a_pause_holds_them(claim, pause):
    pause()
    echo.enqueue()

    assert not claim().tasks


@pytest.mark.needs("psycopg")
def test_a_claim_that_commits_after_its_connection_broke_is_found(claim, monkeypatch):
    handle, script = echo.enqueue(), db.script

    def send_and_hang_up(statements, **parameters):
        if statements[-1] != "COMMIT":
            return script(statements, **parameters)
        script(statements[:-1], **parameters)
        connection.connection.pgconn.send_query(b"SELECT pg_sleep(0.2); COMMIT")
        raise OperationalError("The network has failed.")

    monkeypatch.setattr(db, "script", send_and_hang_up)

    assert [task.id for task in claim().tasks] == [handle.id]
