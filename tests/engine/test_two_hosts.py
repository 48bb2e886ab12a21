"""Two worker hosts, each a network namespace with its own host name, on one PostgreSQL."""

import os
import secrets
import subprocess

import pytest
from celery import Celery
from django.db import connections

from tasks_app.models import TaskRun, Worker, WorkerTask
from tests.sample import basics, plain_celery
from tests.support import journal
from tests.support.cluster import CELERY
from tests.support.programs import require
from tests.support.servers import HOST
from tests.support.waiting import wait_until

pytestmark = pytest.mark.postgres


def ip(words):
    subprocess.run([require("ip"), *words.split()], check=True)


class Host:
    """Joined to this machine, which it knows as `gateway`, by a cable of its own."""

    def __init__(self):
        self.name = f"belfry{secrets.token_hex(3)}"
        network = f"198.18.{secrets.randbelow(256)}.{{}}"  # Reserved for tests of networks.
        first = 4 * secrets.randbelow(64)
        self.gateway, address = network.format(first + 1), network.format(first + 2)
        ip(f"netns add {self.name}")
        ip(f"link add {self.name} type veth peer name cable netns {self.name}")
        ip(f"address add {self.gateway}/30 dev {self.name}")
        ip(f"-netns {self.name} address add {address}/30 dev cable")
        ip(f"-netns {self.name} link set cable up")
        self.plug("up")

    def plug(self, state):
        ip(f"link set {self.name} {state}")

    def start_worker(self, cluster, broker=None):
        inside = [require("ip"), "netns", "exec", self.name, "unshare", "--uts"]
        named = ["sh", "-c", 'hostname "$0" && exec "$@"', self.name]
        environment = {
            "DATABASE_URL": cluster.postgres.url.replace(HOST, self.gateway),
            "CELERY_BROKER_URL": broker or cluster.redis.url.replace(HOST, self.gateway),
            "SCHEDULER_LOCK_TIMEOUT": 5,
        }
        worker = [*CELERY, "worker", "--concurrency=1", "--without-mingle", "--loglevel=INFO"]
        return cluster.start(self.name, [*inside, *named, *worker], environment)


@pytest.fixture
def hosts(cluster):
    if os.geteuid() != 0:
        pytest.skip("network namespaces need root")
    postgres, redis = cluster.postgres, cluster.redis.client()

    def listen_on(*addresses):
        postgres.settings["listen_addresses"] = ",".join(addresses)
        postgres.restart()
        connections.close_all()
        redis.config_set("bind", " ".join(addresses))
        redis.config_set("protected-mode", "yes" if addresses == (HOST,) else "no")

    pair = Host(), Host()
    with (postgres.folder / "data" / "pg_hba.conf").open("a") as rules:
        rules.write("host all all 198.18.0.0/16 trust\n")
    listen_on(HOST, *(host.gateway for host in pair))
    yield {host.name: host for host in pair}
    cluster.close()
    listen_on(HOST)
    for host in pair:
        ip(f"link delete {host.name}")
        ip(f"netns delete {host.name}")


def host_of(worker):
    return Worker.objects.get(pk=worker).host


def test_work_spreads_over_both_hosts_and_one_takes_over_when_the_other_is_cut_off(cluster, hosts):
    for host in hosts.values():
        host.start_worker(cluster)
    wait_until(lambda: Worker.objects.count() == 2)
    both = basics.mark.enqueue_many([{"gate": "both"}] * 2)
    journal.wait_for("start", 2)
    journal.open_gate("both")
    assert {handle.wait(30) and host_of(handle.run.worker) for handle in both} == set(hosts)

    handle = basics.mark.enqueue(gate="late")
    journal.wait_for("start", 3)
    cut_off = hosts.pop(host_of(WorkerTask.objects.get().worker))
    cut_off.plug("down")
    successor = journal.wait_for("start", 4)[-1]
    journal.open_gate("late")
    assert handle.wait(30) == successor.pid

    cut_off.plug("up")
    again = basics.add.using(queue=f"host.{cut_off.name}").enqueue(1, 2)
    assert again.wait(60) == 3
    wait_until(lambda: not WorkerTask.objects.exists())
    history = TaskRun.objects.filter(task_id=handle.id).order_by("id")
    assert [(run.status, host_of(run.worker)) for run in history] == [
        ("lost", cut_off.name),
        ("succeeded", *hosts),
    ]


def test_with_no_broker_commands_and_messages_reach_both_hosts(cluster, hosts, monkeypatch, tmp_path):
    monkeypatch.setenv("CELERY_BROKER_URL", "belfry://")
    log, gate = tmp_path / "log", tmp_path / "gate"
    workers = {name: host.start_worker(cluster, "belfry://") for name, host in hosts.items()}
    for worker in workers.values():
        worker.wait_for_log(" ready.")

    with Celery(set_as_current=False, fixups=[]) as app:  # It knows no task, so it sends a message.
        inspect = app.control.inspect(timeout=60, limit=2)
        assert set(inspect.ping()) == {f"celery@{name}" for name in hosts}
        app.send_task(plain_celery.note_start_then_wait.name, [str(log), str(gate)])
        wait_until(lambda: log.exists() and log.read_text())
        [busy] = wait_until(lambda: [name for name, active in inspect.active().items() if active])
    hosts[busy.removeprefix("celery@")].plug("down")

    wait_until(lambda: log.read_text() == "started\nstarted\n")
    gate.touch()
