"""What a claim takes, and what it leaves when it goes wrong half-way."""

from types import SimpleNamespace

import pytest
from django.db import OperationalError, connection

from tasks_app.engine.claiming.claim import Claimer
from tasks_app.engine.database import db
from tasks_app.engine.gate.usage import Usage
from tasks_app.engine.tasks import task_locks
from tasks_app.engine.tasks.outcomes import Outcome
from tasks_app.models import RunStatus, WorkerTask
from tasks_app.worker.capacity import Capacity, Durations
from tasks_app.worker.inline import InlineWorker
from tests.sample.basics import add, echo

pytestmark = pytest.mark.django_db(transaction=True)


def test_a_list_of_ids_finds_those_rows_and_none_between_them():
    ids = [handle.id for handle in echo.enqueue_many([{}] * 60)]
    with_a_gap = ids[:25] + ids[26:50]
    for wanted in [], ids[:1], ids[5:45], ids[::-1], with_a_gap, [*with_a_gap, ids[0]]:
        found = db.query(f"SELECT id FROM {WorkerTask._meta.db_table} WHERE id {db.among(wanted)}")
        assert {row[0] for row in found} == set(wanted)
        assert WorkerTask.objects.exclude(id__in=db.id_list(wanted)).count() == 60 - len(set(wanted))


def test_a_claim_takes_about_50_ms_of_work_and_believes_slowness_at_once():
    echo.enqueue_many([{}] * 40)
    claimer, durations = Claimer("test"), Durations()

    def taken_after(seconds):
        durations.learn([Outcome(first, RunStatus.SUCCEEDED, duration=seconds)])
        return len(claimer.claim("default", task_locks.new_token(), Capacity(durations, 8)).tasks)

    [first] = claimer.claim("default", task_locks.new_token(), Capacity(durations, 8)).tasks
    assert [taken_after(seconds) for seconds in (0.0101, 0.04, 0.0, 0.0)] == [5, 1, 2, 5]


def test_a_suspect_or_a_new_type_joins_no_claim_and_is_joined_by_none(monkeypatch):
    monkeypatch.setattr("tasks_app.worker.capacity.CLAIM_SECONDS", 3600)  # However slow the first task is.
    kinds = [echo, echo, echo.using(on_crash="fail"), echo, echo, add.using(name="new type"), echo]
    handles = [kind.enqueue(1) for kind in kinds]
    WorkerTask.objects.filter(id=handles[3].id).update(alone=True)
    runner = InlineWorker()
    assert [len(runner.run_claim("default")) for _ in range(6)] == [1, 2, 1, 1, 1, 1]


def test_a_claim_whose_reply_was_lost_is_found_again_by_its_token(monkeypatch):
    handle, lock = echo.enqueue("once"), task_locks.lock

    def lock_and_lose_the_reply(*arguments):
        lock(*arguments)
        raise OperationalError("The server closed the connection.")

    monkeypatch.setattr(task_locks, "lock", lock_and_lose_the_reply)
    assert len(InlineWorker().run_claim("default")) == 1
    assert handle.wait(0) == "once"


def test_a_claim_that_fails_leaves_no_transaction_open(monkeypatch):
    handle = echo.using(max_running=1).enqueue("later")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):  # noqa: PT012
        patch.setattr(Usage, "room", lambda *_: 1 / 0)
        InlineWorker().run_claim("default")
    InlineWorker().run_claim("default")
    assert handle.wait(0) == "later"


@pytest.mark.postgres
@pytest.mark.needs("psycopg")
def test_a_claim_that_commits_after_its_connection_broke_is_found_too(monkeypatch):
    handle, script = echo.using(on_crash="fail").enqueue("once"), db.script

    def send_and_hang_up(statements, **parameters):
        if "COMMIT" not in statements:
            return script(statements, **parameters)
        slowed = connection.ops.compose_sql(";".join(["SELECT pg_sleep(0.2)", *statements]), parameters)
        connection.connection.pgconn.send_query(slowed.encode())
        raise OperationalError("The network has failed.")

    monkeypatch.setattr(db, "script", send_and_hang_up)
    assert len(InlineWorker().run_claim("default")) == 1
    assert handle.wait(0) == "once"


@pytest.mark.postgres
def test_the_engines_statements_are_never_compiled():
    assert db.probe("SHOW jit") == [("off",)]
    with db.transaction():
        assert db.query("SHOW jit") == [("off",)]
    assert db.query("SHOW jit") == [("on",)]


def test_the_time_between_tasks_counts_towards_them():
    task, durations = SimpleNamespace(type="marked"), Durations()

    durations.learn([Outcome(task, RunStatus.SUCCEEDED, started=at, duration=1) for at in (100, 105)])

    assert durations == {"marked": 3}
