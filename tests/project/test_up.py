import re
import shlex
import signal
import socket
from urllib.error import HTTPError

import psutil
import pytest
from django.contrib.auth.models import User
from django.core.management import CommandError, call_command

from tests.sample import plain_celery
from tests.support.cluster import MANAGE, FlowerApi, open_url
from tests.support.servers import HOST, free_port, is_listening
from tests.support.waiting import wait_until


def start_up(cluster, env=None):
    port, flower_port = free_port(), free_port()
    options = ["--port", port, "--flower-port", flower_port, "--concurrency", 1]
    up = cluster.start("up", [*MANAGE, "up", *options], env, cwd=cluster.folder)
    up.wait_for_log("changepassword")
    up.port, up.flower_port = port, flower_port
    return up


def start_task_that_waits(tmp_path):
    """Return the file whose creation ends the task."""
    log, gate = tmp_path / "log", tmp_path / "gate"
    plain_celery.note_start_then_wait.delay(str(log), str(gate))
    wait_until(log.exists)
    return gate


def listening_addresses(up):
    family = {process.pid for process in up.family()}
    connections = [each for each in psutil.net_connections() if each.pid in family]
    return {tuple(each.laddr) for each in connections if each.status == psutil.CONN_LISTEN}


@pytest.mark.quick_on_sqlite
def test_a_first_start_is_private_runs_the_example_and_stops_gently(cluster, backend, tmp_path):
    up = start_up(cluster, env={"PYTHONPATH": None})
    admin_password, flower_password = re.findall(r"user admin, password (\S+)", up.log)
    flower = FlowerApi(f"http://{HOST}:{up.flower_port}", f"admin:{flower_password}")

    assert listening_addresses(up) == {(HOST, up.port), (HOST, up.flower_port)}
    assert User.objects.get(username="admin", is_superuser=True).check_password(admin_password)
    assert open_url(f"http://{HOST}:{up.port}/").url.endswith("/admin/login/?next=/admin/tasks_app/")
    assert open_url(f"http://{HOST}:{up.port}/static/admin/css/base.css").status == 200
    with pytest.raises(HTTPError, match="401"):
        open_url(flower.url)
    assert not any(flower_password in " ".join(process.cmdline()) for process in up.family())
    assert [path for path in backend.home.glob("*") if path.stat().st_mode & 0o077] == []

    example = cluster.manage(*shlex.split(re.search(r"schedule_task tasks_app.hello .*", up.log)[0]))
    assert (example.returncode, "Ada" in example.stdout) == (0, True), example.stderr
    assert wait_until(flower.workers)

    with pytest.raises(CommandError, match=f"already running at http://{HOST}:{up.port} .process {up.pid}"):
        call_command("up")

    gate = start_task_that_waits(tmp_path)
    up.signal(signal.SIGINT)
    wait_until(lambda: not is_listening(up.port) and not is_listening(up.flower_port))
    assert up.running
    gate.touch()
    assert up.wait() == 0
    assert "Traceback" not in up.log
    wait_until(lambda: not up.family())


@pytest.mark.quick_on_postgres
def test_a_later_start_shows_no_password_and_leaves_nothing_when_killed(cluster, admin_user):
    up = start_up(cluster)
    assert "user admin, password" not in up.log
    assert User.objects.get().password == admin_user.password

    up.signal(signal.SIGKILL)

    wait_until(lambda: not up.family())


@pytest.mark.once
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--port {taken} --flower-port {free}", "port {taken}: address already in use. .* with --port"),
        (
            "--port {free} --flower-port {taken}",
            "port {taken}: address already in use. .* with --flower-port",
        ),
        ("--port {free} --flower-port {free}", "must differ"),
        ("--port 70000", "--port must be from 1 to 65535"),
        ("--concurrency 0", "at least 1"),
    ],
)
def test_unusable_options_are_refused(db, options, message):
    with socket.create_server((HOST, 0)) as server:
        ports = {"taken": server.getsockname()[1], "free": free_port()}
        with pytest.raises(CommandError, match=message.format(**ports)):
            call_command("up", *options.format(**ports).split())


@pytest.mark.postgres
def test_a_database_that_is_down_is_named(cluster):
    cluster.postgres.stop()
    result = cluster.manage("up", "--port", free_port(), "--flower-port", free_port())
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert "(DATABASE_URL)" in line


@pytest.mark.postgres
def test_a_broker_that_is_down_is_named_and_stops_nothing(cluster):
    cluster.redis.stop()
    up = cluster.start("up", [*MANAGE, "up", "--port", free_port(), "--flower-port", free_port()])
    up.wait_for_log("Belfry is running")
    assert "Check CELERY_BROKER_URL" in up.log
