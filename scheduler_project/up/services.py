"""The four processes that `up` runs, and how to tell that they are ready."""

import os
import socket
import sys
from dataclasses import dataclass
from pathlib import Path

from scheduler_project import celery_app, environment

LOOPBACK = "127.0.0.1"
USERNAME = "admin"
PROJECT_ROOT = Path(__file__).resolve().parents[2]


@dataclass(frozen=True)
class Services:
    port: int
    flower_port: int
    concurrency: int
    log_level: str

    @property
    def url(self) -> str:
        return f"http://{LOOPBACK}:{self.port}"

    @property
    def flower_url(self) -> str:
        return f"http://{LOOPBACK}:{self.flower_port}"

    @property
    def worker_name(self) -> str:
        return f"belfry-{self.port}@{socket.gethostname()}"

    def commands(self) -> dict[str, list[str]]:
        celery = [sys.executable, "-m", "celery", "--app=scheduler_project", "--quiet"]
        return {
            "worker": [
                *celery,
                "worker",
                f"--hostname={self.worker_name}",
                f"--concurrency={self.concurrency}",
                f"--loglevel={self.log_level}",
                "--task-events",
                "--without-gossip",
                "--without-mingle",
            ],
            "beat": [*celery, "beat", f"--loglevel={self.log_level}"],
            "web server": [sys.executable, "-m", "scheduler_project.up.web", f"{LOOPBACK}:{self.port}"],
            "Flower server": [
                *celery,
                "flower",
                f"--address={LOOPBACK}",
                f"--port={self.flower_port}",
                # At its start Flower warns of each question that the worker is not yet there to answer.
                "--logging=error",
            ],
        }

    def environment(self, flower_password: str) -> dict[str, str]:
        env = {
            **os.environ,
            "SCHEDULER_BASE_URL": environment.text("SCHEDULER_BASE_URL") or self.url,
            "SCHEDULER_FLOWER_URL": environment.text("SCHEDULER_FLOWER_URL") or self.flower_url,
            "FLOWER_BASIC_AUTH": f"{USERNAME}:{flower_password}",  # Any user could read a command line.
        }
        if Path(sys.argv[0]).resolve() == PROJECT_ROOT / "manage.py":
            # That script works without an installation, so its children have to as well.
            env["PYTHONPATH"] = os.pathsep.join(filter(None, [env.get("PYTHONPATH"), str(PROJECT_ROOT)]))
        return env

    def are_ready(self) -> bool:
        listening = _is_listening(self.port) and _is_listening(self.flower_port)
        return listening and bool(celery_app.control.ping([self.worker_name], timeout=0.5))


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0
