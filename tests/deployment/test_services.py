"""Runs the command lines and environments of docker-compose.yml without Docker, on local ports."""

import json
import os
import re
import sys
from pathlib import Path

import pytest

from tests.support.backend import unconfigured_environment
from tests.support.cluster import MANAGE, FlowerApi
from tests.support.programs import require
from tests.support.servers import HOST, free_port
from tests.support.waiting import wait_until

pytestmark = pytest.mark.postgres

FIRST_USE = """
from django.contrib.auth.models import User
from tasks_app import jobs
from tasks_app.models import ApiToken
from tasks_app.schedules import Every
from datetime import timedelta

steps = [jobs.Shell("test -z $SECRET_KEY$POSTGRES_PASSWORD$REDIS_PASSWORD$NATS_PASSWORD$FLOWER_PASSWORD")]
job = jobs.define("pulse", schedule=Every(timedelta(seconds=1)), steps=[*steps, jobs.NatsPublish("pulse")])
print(job.pk, ApiToken(user=User.objects.create_superuser("root"), name="test").issue())
"""


class Host:
    """Stands in for Docker: a service's name and address become loopback, and its ports free ones."""

    def __init__(self, cluster, services, folder):
        self.cluster, self.services, self.folder = cluster, services, folder
        self.ports = {port: free_port() for port in ("6379", "4222", "8222", "8000", "5555")}
        self.ports["5432"] = cluster.postgres.port

    def local(self, text):
        text = re.sub(r"(?<=@)(postgres|redis|nats)(?=:)|0\.0\.0\.0", HOST, text)
        return re.sub(r"(?<=[:=])\d{4}\b", lambda port: str(self.ports[port[0]]), text)

    def start(self, name, *more):
        command = self._command([*self.services[name]["command"], *more])
        return self.cluster.start(name, command, self._environment(name), cwd=self.folder)

    def run(self, name, *command):
        return self.cluster.run(self._command(command), env=self._environment(name), cwd=self.folder)

    def output(self, name, *command):
        result = self.run(name, *command)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def is_healthy(self, name):
        return self.run(name, *self.services[name]["healthcheck"]["test"][1:]).returncode == 0

    def _command(self, words):
        program, *arguments = map(self.local, words)
        if program == "belfry":
            return [*MANAGE, *arguments]
        installed = Path(sys.executable).with_name(program)
        return [installed if installed.exists() else require(program), *arguments]

    def _environment(self, name):
        unset = dict.fromkeys(os.environ.keys() - unconfigured_environment().keys())
        given = {key: self.local(value) for key, value in self.services[name].get("environment", {}).items()}
        return {**unset, "SCHEDULER_HOME": self.folder / "home", "no_proxy": HOST, **given}


@pytest.fixture
def host(cluster, compose):
    cluster.postgres.execute("CREATE USER belfry")
    cluster.postgres.execute("CREATE DATABASE belfry OWNER belfry")
    services = compose.services(SCHEDULER_BASE_URL="https://jobs.example.org")
    yield Host(cluster, services, compose.folder)
    cluster.postgres.execute("DROP DATABASE belfry WITH (FORCE)")
    cluster.postgres.execute("DROP USER belfry")


def test_the_services_pass_their_checks_and_run_a_job_together(host, compose):
    host.start("redis", "--bind", HOST, "--port", str(host.ports["6379"])).wait_for_log("Ready to accept")
    host.start("nats", f"--addr={HOST}", "--port=4222").wait_for_log("Server is ready")
    host.output("migrate", *host.services["migrate"]["command"])
    assert "no issues" in host.output("web", "belfry", "check", "--deploy", "--fail-level=WARNING")
    assert not host.is_healthy("worker")

    web, flower, beat = host.start("web"), host.start("flower"), host.start("beat")
    worker = host.start("worker", "--concurrency=1")
    job, token = host.output("web", "belfry", "shell", "-v0", "-c", FIRST_USE).split()

    def get(path, *options):
        address = f"http://{HOST}:8000{path}"
        return host.run("web", "curl", "--silent", "--oauth2-bearer", token, *options, address).stdout

    proxied = ("--header", "X-Forwarded-Proto: https", "--header", "Host: jobs.example.org")
    web.wait_until(
        lambda: re.search("<lastrun_status>(OK|Failed)", get(f"/.Node/?do=875&id={job}", *proxied))
    )
    assert "<lastrun_status>OK" in get(f"/.Node/?do=875&id={job}", *proxied)
    assert json.loads(get("/healthz")) == {"healthy": True, "problems": []}
    assert "belfry_beats 1.0" in get("/metrics")
    assert "Location: https://" in get("/admin/", "--include")
    for name, process in (("web", web), ("flower", flower), ("beat", beat), ("worker", worker)):
        process.wait_until(lambda name=name: host.is_healthy(name))

    monitor = FlowerApi(host.local(f"http://{HOST}:5555"), f"admin:{compose.secrets['FLOWER_PASSWORD']}")
    wait_until(monitor.workers)
    assert worker.stop() == 0
    assert not (compose.folder / "home").exists()
    assert [
        name
        for name, secret in compose.secrets.items()
        for each in (web, flower, beat, worker)
        if secret in each.log
    ] == []
