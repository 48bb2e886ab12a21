"""The loop on real workers: it needs no broker, and shares its processes with the broker's messages."""

import os
import signal

import pytest

from tasks_app import jobs
from tasks_app.models import TaskRun
from tests.sample.basics import add, mark
from tests.sample.plain_celery import note_start_then_wait, touch
from tests.sample.unruly import end_slowly
from tests.support import journal
from tests.support.cluster import CELERY
from tests.support.servers import Redis
from tests.support.waiting import wait_until

POOLS = ["prefork", "solo", "threads"]


@pytest.fixture
def own_redis():
    with Redis() as server:
        yield server


@pytest.mark.postgres
@pytest.mark.parametrize("pool", POOLS)
def test_a_worker_runs_stored_tasks_before_its_broker_first_answers(cluster, own_redis, pool):
    own_redis.stop()
    worker = cluster.worker(args=[f"--pool={pool}"], env={"CELERY_BROKER_URL": own_redis.url}, wait=False)

    assert add.enqueue(1).wait(60) == 1
    assert " ready." not in worker.log

    own_redis.start()
    worker.wait_for_log(" ready.")
    assert add.enqueue(2).wait(60) == 2


@pytest.mark.postgres
@pytest.mark.parametrize("when", ["from the start", "later"])
def test_processes_are_replaced_while_the_broker_is_down(cluster, own_redis, tmp_path, when):
    env = {"CELERY_BROKER_URL": own_redis.url}
    if when == "from the start":
        own_redis.stop()
    worker = cluster.worker(concurrency=1, args=["--max-tasks-per-child=2"], env=env, wait=when == "later")
    own_redis.stop()

    os.kill(killed := mark.enqueue().wait(60), signal.SIGKILL)
    assert len({mark.enqueue().wait(60) for _ in range(3)} - {killed}) == 2

    own_redis.start()
    call = f"from tests.sample.plain_celery import touch; touch.delay({str(tmp_path / 'done')!r})"
    assert cluster.python(f"import scheduler_project.setup; {call}", env=env).returncode == 0
    worker.wait_until((tmp_path / "done").exists)


@pytest.mark.postgres
def test_a_worker_connects_again_while_one_of_its_processes_is_ending(cluster, own_redis):
    worker = cluster.worker(env={"CELERY_BROKER_URL": own_redis.url})
    end_slowly.enqueue()
    wait_until(TaskRun.objects.filter(status="lost").exists)

    own_redis.client().client_kill_filter(_type="normal")

    worker.wait_until(lambda: worker.log.count("Connected to") == 2)
    ping = cluster.run(
        [*CELERY, "inspect", "ping", "-t", 30, "-d", worker.name], env={"CELERY_BROKER_URL": own_redis.url}
    )
    assert "pong" in ping.stdout


@pytest.mark.postgres
@pytest.mark.parametrize("fault", ["frozen", "full"])
@pytest.mark.parametrize("when", ["from the start", "later"])
def test_stored_tasks_go_on_beside_a_broker_that_is_sick(cluster, own_redis, fault, when):
    strike = own_redis.freeze if fault == "frozen" else lambda: own_redis.client().config_set("maxmemory", 1)
    if when == "from the start":
        strike()
    worker = cluster.worker(env={"CELERY_BROKER_URL": own_redis.url}, wait=when == "later")
    if when == "later":
        strike()
    if (fault, when) == ("full", "from the start"):
        worker.wait_for_log("maxmemory")

    assert [add.enqueue(number).wait(60) for number in range(3)] == [0, 1, 2]
    assert worker.running


@pytest.mark.once
@pytest.mark.parametrize("pool", POOLS)
def test_a_worker_whose_broker_reaches_no_other_process_runs_stored_tasks(cluster, pool):
    cluster.worker(args=[f"--pool={pool}"], env={"CELERY_BROKER_URL": "memory://"})

    assert add.enqueue(1).wait(60) == 1


def test_messages_go_to_the_process_that_is_free(cluster, tmp_path):
    cluster.worker(concurrency=2)
    slow = mark.enqueue(gate="go")
    journal.wait_for("start")

    for path in (tmp_path / str(number) for number in range(6)):
        touch.delay(str(path))
        wait_until(path.exists)

    assert slow.status == "running"


def test_a_message_and_a_stored_task_never_share_a_process(cluster, tmp_path):
    cluster.worker(concurrency=2)
    note_start_then_wait.delay(str(tmp_path / "log"), str(tmp_path / "gate"))
    wait_until((tmp_path / "log").exists)

    assert len({mark.enqueue().wait(60) for _ in range(6)}) == 1


def test_a_message_does_not_wait_for_the_end_of_a_backlog(cluster, tmp_path):
    cluster.worker(concurrency=1)
    backlog = [mark.enqueue(gate="go"), *mark.enqueue_many([{"gate": "never"}] * 2)]
    journal.wait_for("start")
    result = touch.delay(str(tmp_path / "done"))
    wait_until(lambda: result.id in cluster.run([*CELERY, "inspect", "reserved"]).stdout)

    journal.open_gate("go")

    wait_until((tmp_path / "done").exists)
    assert backlog[-1].status.is_live


@pytest.mark.postgres
def test_a_message_can_be_revoked_while_it_waits_behind_a_stored_task(cluster, tmp_path):
    worker = cluster.worker(concurrency=1)
    mark.enqueue(gate="go")
    journal.wait_for("start")
    revoked = touch.delay(str(tmp_path / "revoked"))
    touch.delay(str(tmp_path / "kept"))
    worker.wait_for_log(f"[{revoked.id}] received")
    revoked.revoke()
    worker.wait_for_log("flagged as revoked")

    journal.open_gate("go")

    wait_until((tmp_path / "kept").exists)
    assert not (tmp_path / "revoked").exists()


@pytest.mark.parametrize("pool", ["prefork", "solo"])
def test_a_message_does_not_wait_behind_a_shell_step(cluster, tmp_path, pool):
    began, gate = tmp_path / "began", tmp_path / "gate"
    command = f"touch {began}; until [ -e {gate} ]; do sleep 0.05; done"
    cluster.worker(concurrency=1, args=[f"--pool={pool}"])
    jobs.run(jobs.define("long", steps=[jobs.Shell(command)]))
    wait_until(began.exists)

    note_start_then_wait.delay(str(tmp_path / "log"), str(tmp_path / "never"))
    wait_until((tmp_path / "log").exists)

    gate.touch()
    wait_until(TaskRun.objects.filter(status="succeeded").exists)  # While the message still runs.
