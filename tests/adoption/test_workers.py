"""Celery's calls on real workers: who takes them, how they end, and remote control."""

import pytest
from celery import chord, current_app
from celery.exceptions import TaskRevokedError, TimeLimitExceeded, WorkerLostError

from tasks_app import TaskHandle
from tests.sample import adopted
from tests.sample.basics import add
from tests.support import journal
from tests.support.cluster import CELERY
from tests.support.waiting import wait_until


def ask(worker, command, *args):
    inspect = current_app.control.inspect([worker.name], timeout=30, limit=1)
    return getattr(inspect, command)(*args)[worker.name]


def order(worker, command, *args):
    return getattr(current_app.control, command)(*args, destination=[worker.name], reply=True, timeout=30)


def test_endings_that_belfry_decides_reach_the_backend_the_hooks_and_the_errbacks(cluster):
    cluster.worker()
    errback = adopted.note_error.s()
    slow = adopted.in_progress.apply_async(["never"], time_limit=1, link_error=errback)
    killed = (adopted.in_progress.s(die=True).on_error(errback) | adopted.plus.s(1)).delay()

    with pytest.raises(TimeLimitExceeded):
        slow.get(timeout=60)
    with pytest.raises(WorkerLostError):
        killed.get(timeout=60, follow_parents=False)
    errors = {each.id: each.error for each in journal.wait_for("errback", 2)}
    assert errors == {slow.id: "TimeLimitExceeded", killed.parent.id: "WorkerLostError"}
    assert [each.id for each in journal.wait_for("on_failure")] == [slow.id]
    assert [(each.soft, each.timeout) for each in journal.entries("on_timeout")] == [(False, 1)]
    assert adopted.in_progress.delay().get(timeout=60) == "through"
    assert len(journal.entries("request succeeded")) == 1


def test_inspect_and_revoke(cluster):
    worker = cluster.worker(concurrency=2)
    spared, stopped = adopted.in_progress.delay("spared"), adopted.in_progress.delay("never")
    journal.wait_for("in progress", 2)
    own = add.enqueue(1)
    waiting = adopted.plus.apply_async((1, 2), task_id=str(own.id))
    later = adopted.plus.apply_async((3, 4), countdown=3600)

    assert (spared.state, spared.info) == ("PROGRESS", {"done": 1})
    pids = {each.id: each.pid for each in journal.entries("in progress")}
    assert {each["id"]: each["worker_pid"] for each in ask(worker, "active")} == pids
    assert [(each["id"], each["args"]) for each in ask(worker, "reserved")] == [(waiting.id, [1, 2])]
    assert [each["request"]["id"] for each in ask(worker, "scheduled")] == [later.id]
    assert ask(worker, "query_task", spared.id)[spared.id][0] == "active"

    for result, terminate in (waiting, False), (spared, False), (stopped, True):
        # As Flower and the command line send it, with no help from this process.
        arguments = {"task_id": result.id, "terminate": terminate}
        current_app.control.broadcast("revoke", arguments, reply=True, limit=1, timeout=30)
    with pytest.raises(TaskRevokedError, match="terminated"):
        stopped.get(timeout=60)
    journal.open_gate("spared")
    assert (spared.get(timeout=60), waiting.state, own.wait(60)) == ("through", "REVOKED", 1)


@pytest.mark.once
def test_a_rate_limit_can_be_set_from_afar(cluster):
    worker = cluster.worker()
    order(worker, "rate_limit", adopted.note.name, "2/s")
    for _ in range(3):
        adopted.note.delay("paced")

    first, _, last = journal.wait_for("paced", 3)
    assert last.at - first.at > 0.8


@pytest.mark.postgres
def test_a_chord_outlives_its_worker_and_its_broker(cluster):
    worker = cluster.worker(concurrency=1)
    members = [
        adopted.plus.s(1, 1),
        adopted.in_progress.s("on").set(on_crash="rerun") | adopted.plus.si(2, 2),
    ]
    body = chord(members)(adopted.total.s() | adopted.plus.s(1))
    journal.wait_for("in progress")
    worker.kill()
    cluster.redis.flush()
    journal.open_gate("on")
    cluster.worker(env={"SCHEDULER_LOCK_TIMEOUT": 2})

    assert body.get(timeout=60) == 7


@pytest.mark.postgres
def test_a_worker_without_belfry_gets_the_calls_of_its_queue(cluster, tmp_path):
    (tmp_path / "theirs.py").write_text(
        "import celery, os\n"
        "from tests.support import journal\n"
        "app = celery.Celery(broker=os.environ['CELERY_BROKER_URL'])\n"
        f"app.task(name={adopted.note.name!r})(journal.note)\n"
    )
    command = [*CELERY[:3], "-A", "theirs", "worker", "-Q", "old", "-P", "solo", "--without-mingle"]
    cluster.start("theirs", command, {"DJANGO_SETTINGS_MODULE": None}, cwd=tmp_path)
    cluster.worker(queues="celery")
    nobodys = adopted.note.apply_async(["nobody's"], queue="unserved")
    theirs = adopted.note.apply_async(["theirs"], queue="old")

    journal.wait_for("theirs")
    wait_until(lambda: TaskHandle.of(theirs).status == "forwarded")
    assert TaskHandle.of(nobodys).status == "waiting"


@pytest.mark.postgres
def test_an_eventlet_worker_runs_calls_and_chords(cluster):
    cluster.start("eventlet", [*CELERY, "worker", "-P", "eventlet", "--without-mingle"])
    body = chord([adopted.plus.s(1, 1), adopted.count_down.s(1) | adopted.plus.si(2, 2)])(adopted.total.s())

    assert body.get(timeout=60) == 6
