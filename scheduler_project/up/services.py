"""What `up` runs here besides a worker and a beat, and how to tell that all are ready."""

import socket
import sys
from dataclasses import dataclass

from django.conf import settings

from scheduler_project import celery_app, environment
from tasks_app import conf
from tasks_app.management.up import project

LOOPBACK = "127.0.0.1"
USERNAME = "admin"


@dataclass(frozen=True)
class Services:
    port: int
    flower_port: int

    @property
    def url(self) -> str:
        return f"http://{LOOPBACK}:{self.port}"

    @property
    def flower_url(self) -> str:
        return f"http://{LOOPBACK}:{self.flower_port}"

    @property
    def worker_name(self) -> str:
        return f"belfry-{self.port}@{conf.host_name()}"

    def commands(self) -> dict[str, list[str]]:
        if not settings.HAS_SERVER:
            return {}
        return {
            "web server": [sys.executable, "-m", "scheduler_project.up.web", f"{LOOPBACK}:{self.port}"],
            "Flower server": project.celery(
                "flower",
                f"--address={LOOPBACK}",
                f"--port={self.flower_port}",
                # At its start Flower warns of each question that the worker is not yet there to answer.
                "--logging=error",
            ),
        }

    def environment(self, flower_password: str) -> dict[str, str]:
        if not settings.HAS_SERVER:
            return project.environment()  # Mail must not link to pages that nothing serves.
        return {
            **project.environment(),
            "SCHEDULER_BASE_URL": environment.text("SCHEDULER_BASE_URL") or self.url,
            "SCHEDULER_FLOWER_URL": environment.text("SCHEDULER_FLOWER_URL") or self.flower_url,
            "FLOWER_BASIC_AUTH": f"{USERNAME}:{flower_password}",  # Any user could read a command line.
        }

    def are_ready(self, worker_name: str | None) -> bool:
        """While the broker is down, the worker cannot be asked, and is given no name."""
        listening = not settings.HAS_SERVER or all(map(_is_listening, (self.port, self.flower_port)))
        return listening and (not worker_name or bool(celery_app.control.ping([worker_name], timeout=0.5)))


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0
