"""One application's environment, and the commands that run in it."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ops.hosts.applications import Application
from tests.support.backend import unconfigured_environment
from tests.support.processes import Process
from tests.support.servers import HOST, Postgres, Redis, Smtp, Webhook

SITES = Path(__file__).with_name("sites")
UV = (sys.executable, "-m", "uv", "--quiet")


@dataclass(frozen=True)
class Servers:
    postgres: Postgres
    redis: Redis
    smtp: Smtp
    proxy: Webhook  # Should an application try to call out after all, it gets no further than this.


class Environment:
    """A virtual environment, which is kept between runs because some applications take minutes to build."""

    def __init__(self, application: Application, folder: Path, python: str) -> None:
        self.folder = folder
        if not folder.exists():
            subprocess.run([*UV, "venv", "--python", python, folder], check=True)
        self._own_pins = folder / "pins.txt"
        if self._own_pins.exists():
            self.restore()
        else:
            self.install(*application.requirements)
            self._own_pins.write_text(self._pip("freeze"))

    def install(self, *requirements: str | Path) -> None:
        self._pip("install", *requirements)

    def restore(self) -> None:
        """Leave exactly the packages that the application came with."""
        self._pip("sync", self._own_pins)

    def versions(self) -> dict[str, str]:
        return {each["name"]: each["version"] for each in json.loads(self._pip("list", "--format=json"))}

    def _pip(self, *arguments: str | Path) -> str:
        command = [*UV[:-1], "pip", *arguments, "--python", self.folder]
        done = subprocess.run(command, capture_output=True, text=True, cwd=self.folder, check=False)
        if done.returncode:
            raise RuntimeError(done.stderr)
        return done.stdout


class Site:
    """The application with a database, a folder for its files and logs, and Belfry's setting or not."""

    def __init__(
        self,
        application: Application,
        environment: Environment,
        servers: Servers,
        label: str,
        *,
        belfry: bool,
    ) -> None:
        self.application = application
        self.database = f"{application.name}_{label}"
        self.folder = environment.folder.with_name(label)
        self._servers = servers
        code = SITES / application.name
        proxy = f"http://{servers.proxy.address}"
        self._variables = unconfigured_environment() | {
            "PATH": os.pathsep.join([str(environment.folder / "bin"), os.environ["PATH"]]),
            "PYTHONPATH": os.pathsep.join([str(code), str(SITES)]),
            "PYTHONUNBUFFERED": "1",
            "DJANGO_SETTINGS_MODULE": "site_settings",
            # Nautobot reads these before its settings, and its test runner reads them again.
            "NAUTOBOT_CONFIG": str(code / "site_settings.py"),
            "NAUTOBOT_REDIS_HOST": HOST,
            "NAUTOBOT_REDIS_PORT": str(servers.redis.port),
            "NAUTOBOT_ROOT": str(self.folder),
            "C_FORCE_ROOT": "1",
            "http_proxy": proxy,
            "https_proxy": proxy,
            "LAB_ADDED_APPS": "tasks_app" if belfry else "",
            "LAB_DATABASE": self.database,
            "LAB_FOLDER": str(self.folder),
            "LAB_POSTGRES_PORT": str(servers.postgres.port),
            "LAB_REDIS": f"redis://{HOST}:{servers.redis.port}",
            "LAB_SMTP_PORT": str(servers.smtp.port),
        }

    def create(self, template: str = "template1") -> None:
        """Begin with an empty folder, and a copy of that database."""
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir()
        self.copy_database(template, self.database)

    def copy_database(self, template: str, name: str) -> None:
        self._servers.postgres.execute(f"DROP DATABASE IF EXISTS {name}")
        self._servers.postgres.execute(f"CREATE DATABASE {name} TEMPLATE {template}")

    def column(self, statement: str) -> list[object]:
        url = self._servers.postgres.url.removesuffix("postgres") + self.database
        with self._servers.postgres.session(url) as cursor:
            cursor.execute(statement)
            return [row[0] for row in cursor.fetchall()]

    def manage(self, *arguments: str, check: bool = True) -> str:
        """Run a management command to its end, and return all that it wrote."""
        process = self.start(arguments[0], [*self.application.manage, *arguments])
        try:
            status = process.wait(timeout=3600)
        finally:
            process.kill()
        if status and check:
            raise RuntimeError(f"{' '.join(arguments)} failed:\n{process.log[-4000:]}")
        return process.log

    def celery(self, role: str, *arguments: str) -> Process:
        command = [*self.application.celery, f"--app={self.application.celery_app}", role, "--loglevel=INFO"]
        return self.start(role, [*command, *arguments])

    def start(self, role: str, command: Sequence[str]) -> Process:
        return Process(
            command, self.folder / f"{role}.log", self._variables | {"LAB_ROLE": role}, cwd=self.folder
        )
