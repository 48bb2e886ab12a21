"""Celery's calls on real workers: who takes them, how they end, and remote control."""

import celery
import pytest
from celery import chord, current_app
from celery.exceptions import TaskRevokedError, TimeLimitExceeded, WorkerLostError
from kombu import Queue

from tasks_app import TaskHandle
from tasks_app.celery.running import workers
from tasks_app.engine.heartbeat import Heartbeat
from tasks_app.models import TaskRun, Worker
from tasks_app.worker import lifecycle, remote_control
from tasks_app.worker.supervisor import UpkeepSupervisor
from tests.sample import adopted, concurrent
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
    if celery.VERSION >= (5, 7):  # Celery 5.5 tells no hook of a time limit.
        assert [each.id for each in journal.wait_for("on_failure")] == [slow.id]
    assert [(each.soft, each.timeout) for each in journal.entries("on_timeout")] == [(False, 1)]
    assert adopted.in_progress.delay().get(timeout=60) == "through"
    assert len(journal.entries("request succeeded")) == 1


@pytest.mark.once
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
@pytest.mark.parametrize("with_belfry", ["worker", "beat"])
def test_a_worker_without_belfry_gets_the_calls_of_its_queue(cluster, tmp_path, with_belfry):
    (tmp_path / "theirs.py").write_text(
        "import celery, os\n"
        "from tests.support import journal\n"
        "app = celery.Celery(broker=os.environ['CELERY_BROKER_URL'])\n"
        f"app.task(name={adopted.note.name!r})(journal.note)\n"
    )
    command = [*CELERY[:3], "-A", "theirs", "worker", "-Q", "old", "-P", "solo", "--without-mingle"]
    cluster.start("theirs", command, {"DJANGO_SETTINGS_MODULE": None}, cwd=tmp_path)
    if with_belfry == "worker":
        cluster.worker(queues="celery")
    else:
        cluster.beat()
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


def test_a_call_runs_only_where_celery_would_have_sent_it(cluster):
    worker = cluster.worker(concurrency=1)
    kept = adopted.plus.apply_async((1, 2), queue="scans")
    assert add.using(queue="sums").enqueue(1).wait(60) == 1
    assert adopted.plus.delay(1, 1).get(timeout=60) == 2
    assert TaskHandle.of(kept).status == "waiting"

    order(worker, "add_consumer", "scans")
    assert kept.get(timeout=60) == 3

    order(worker, "cancel_consumer", "scans")
    assert adopted.plus.delay(1, 1).get(timeout=60) == 2  # After any claim that was under way.
    again = adopted.plus.apply_async((1, 2), queue="scans")
    assert adopted.plus.delay(1, 1).get(timeout=60) == 2
    assert TaskHandle.of(again).status == "waiting"
    assert not Worker.objects.get().takes_celery_calls("scans")


@pytest.mark.once
def test_a_process_with_busy_slots_leaves_a_queue_that_is_cancelled(cluster):
    worker, scan = cluster.worker(concurrency=1), concurrent.coroutine.using(queue="scans")
    running = scan.enqueue(gate="never")
    journal.wait_for("start")

    order(worker, "cancel_consumer", "scans")
    concurrent.coroutine.enqueue().wait(60)  # After any claim that was under way.
    left = scan.enqueue()
    for _ in range(2):
        concurrent.coroutine.enqueue().wait(60)

    assert (running.status, left.status) == ("running", "waiting")


def test_a_queue_can_be_cancelled_before_the_first_heartbeat(transactional_db):
    supervisor = UpkeepSupervisor("new@test")
    supervisor.make_board()

    for queue in "scans", "sums":
        remote_control.EXTENSIONS["cancel_consumer"](dict, supervisor.worker, None, queue)
    Heartbeat(Worker(id=supervisor.worker.id, pid=1)).beat()

    assert Worker.objects.get().excluded_queues == ["scans", "sums"]


@pytest.mark.postgres
@pytest.mark.parametrize("pool", ["threads", "gevent"])
def test_pools_that_share_a_process_run_stored_calls(cluster, pool):
    cluster.start(pool, [*CELERY, "worker", "-P", pool, "-c", "4", "--without-mingle"])
    members = [
        adopted.in_progress.s() | adopted.plus.si(1, 1),
        adopted.count_down.s(1) | adopted.plus.si(2, 2),
    ]
    body = chord(members)(adopted.total.s())

    assert body.get(timeout=60) == 6
    assert TaskHandle.of(body).status == "succeeded"


IN_A_TEST = """
import scheduler_project.setup
from celery import current_app
from celery.contrib.testing.worker import start_worker
from tests.sample.adopted import plus

for _ in range(2):
    with start_worker(current_app._get_current_object(), perform_ping_check=False):
        print((plus.s(1, 2) | plus.s(3)).delay().get(timeout=30))
"""
IN_MEMORY = {"CELERY_BROKER_URL": "memory://", "CELERY_RESULT_BACKEND": "cache+memory://"}


@pytest.mark.parametrize(("env", "runs"), [({}, 4), (IN_MEMORY, 0)])
def test_celery_s_start_worker(cluster, env, runs):
    ran = cluster.python(IN_A_TEST, env)

    assert (ran.returncode, ran.stdout) == (0, "6\n6\n"), ran.stderr
    assert (TaskRun.objects.count(), Worker.objects.alive().count()) == (runs, 0)


@pytest.mark.once
def test_flower_counts_what_is_active_and_processed(cluster):
    flower = cluster.flower()
    worker = cluster.worker(args=["--task-events", "--heartbeat-interval=1"])
    wait_until(lambda: flower.api.get("/workers", json=1)["data"])
    calls = [adopted.plus.delay(number, 1) for number in range(20)]
    assert [call.get(timeout=60) for call in calls] == [*range(1, 21)]
    running = adopted.in_progress.delay("never")

    def counts():
        [shown] = flower.api.get("/workers", json=1)["data"]
        return [shown.get(key) for key in ("active", "task-received", "task-succeeded")]

    wait_until(lambda: counts() == [1, 21, 20])
    assert flower.api.tasks()[running.id]["state"] == "STARTED"
    wait_until(lambda: sum(ask(worker, "stats")["total"].values()) >= 20)


@pytest.mark.parametrize(
    ("has_other_default", "named", "excluded", "takes"),
    [
        (True, ["default"], [], {"celery.default"}),
        (True, [], ["default"], {"default"}),
        (True, ["celery"], [], {"default"}),
        (True, [], [], {"default", "celery.default"}),
        (False, ["default"], [], {"default", "celery.default"}),
        (False, [], ["default"], set()),
    ],
)
def test_the_name_default_means_celery_s_queue_if_it_has_one(
    transactional_db, has_other_default, named, excluded, takes
):
    app = celery.Celery(set_as_current=False, fixups=[], broker="memory://")
    app.conf.task_queues = [Queue("celery"), Queue("default")] if has_other_default else None
    app.amqp.queues.select(named)
    app.amqp.queues.deselect(excluded)
    worker = Worker(queues=lifecycle._queue_names(named), excluded_queues=lifecycle._queue_names(excluded))
    workers.match_queues(worker, app)

    assert {*filter(worker.takes_celery_calls, ["default", "celery.default"])} == takes
    assert worker.serves("default") is bool(takes)
