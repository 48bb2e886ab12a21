"""Real Belfry processes on the test run's database and broker."""

import base64
import json
import os
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import ProxyHandler, Request, build_opener

from django.db import transaction

from tests.support import forking
from tests.support.backend import configuration
from tests.support.processes import Process
from tests.support.servers import HOST, free_port, is_listening

ROOT = Path(__file__).resolve().parents[2]
CELERY = [sys.executable, "-m", "celery", "-A", "scheduler_project"]
MANAGE = [sys.executable, str(ROOT / "manage.py")]
USUAL_CONFIGURATION = configuration()


def open_url(url, credentials=None, data=None):
    """`urlopen` with HTTP basic authentication ("user:password") and never through a proxy."""
    headers = (
        {"Authorization": f"Basic {base64.b64encode(credentials.encode()).decode()}"} if credentials else {}
    )
    return build_opener(ProxyHandler({})).open(Request(url, data, headers), timeout=60)


class FlowerApi:
    def __init__(self, url, credentials):
        self.url = url
        self.credentials = credentials

    def get(self, path, **query):
        return self._call(f"{path}?{urlencode(query)}")

    def post(self, path, **form):
        return self._call(path, urlencode(form).encode())

    def tasks(self, **query):
        """The tasks that Flower knows, by id."""
        return self.get("/api/tasks", **query)

    def workers(self):
        return self.get("/api/workers", refresh=1)

    def revoke(self, task_id, terminate=False):
        return self.post(f"/api/task/revoke/{task_id}", terminate=str(terminate).lower())

    def _call(self, path, data=None):
        with open_url(self.url + path, self.credentials, data) as response:
            is_json = response.headers.get_content_type() == "application/json"
            return json.load(response) if is_json else response.read().decode()


class Cluster:
    """Each `env` is laid over this process's environment; a value of None removes the variable.

    The processes run the Belfry that lies in `root`.
    """

    def __init__(self, backend, folder, root=ROOT, env=None):
        self.root = root
        self.env = {"PYTHONPATH": os.pathsep.join(map(str, dict.fromkeys([root, ROOT]))), **(env or {})}
        self.postgres = backend.postgres
        self.redis = backend.redis
        self.folder = folder
        self.processes = []

    def worker(self, concurrency=2, queues=None, args=(), env=None, wait=True):
        """Start a worker, whose Celery node name is its `name`."""
        name = f"worker{len(self.processes)}@test"
        options = [f"--hostname={name}", f"--concurrency={concurrency}", "--loglevel=INFO"]
        options += ["--without-mingle", "--without-gossip"]  # Mingling costs a second at each start.
        if queues:
            options += ["--queues", queues if isinstance(queues, str) else ",".join(queues)]
        worker = self._fork("worker", [*CELERY, "worker", *options, *args], env)
        worker.name = name
        if wait:
            worker.wait_for_log(" ready.")
        return worker

    def beat(self, env=None, args=(), wait=True):
        beat = self._fork("beat", [*CELERY, "beat", "--loglevel=INFO", *args], env)
        if wait:
            beat.wait_for_log("beat: Starting")
        return beat

    def flower(self, env=None):
        """Start Flower, with its `url` and a client as `api`."""
        port, credentials = free_port(), "test:test"
        options = [f"--address={HOST}", f"--port={port}", f"--basic-auth={credentials}"]
        flower = self._serve("flower", [*CELERY, "flower", *options], port, env)
        flower.wait_for_log("Connected to")
        flower.api = FlowerApi(flower.url, credentials)
        return flower

    def web(self, env=None):
        """Start the web server, with its `url`."""
        port = free_port()
        waitress = [sys.executable, "-m", "waitress", f"--listen={HOST}:{port}"]
        return self._serve("web", [*waitress, "scheduler_project.wsgi:application"], port, env)

    def manage(self, *args, input=None, env=None):
        return self.run([sys.executable, self.root / "manage.py", *args], input, env)

    def python(self, code, env=None, fresh=False):
        """Run a script, which has to `import scheduler_project.setup` itself."""
        return self.run([sys.executable, "-c", code], env=env, fresh=fresh)

    def run(self, command, input=None, env=None, cwd=None, fresh=False):
        """Run any command to its end, and return the `CompletedProcess`, with text output.

        Unless it is to be `fresh`, Python starts with the libraries imported.
        """
        command, env = [str(word) for word in command], self.environment(env)
        options = {"input": input or "", "env": env, "cwd": cwd or self.root, "timeout": 120}
        if not fresh and forking.can_run(command, env):
            return forking.run(command, **options)
        return subprocess.run(command, capture_output=True, text=True, check=False, **options)

    def start(self, label, command, env=None, cwd=None):
        """Start any command, to be killed when the test ends."""
        return self._add(Process, label, command, env, cwd=cwd or self.root)

    def freeze_between_writes(self, process):
        """Freeze it, but not while it has SQLite's one write lock, which would stop everybody."""
        with transaction.atomic():
            process.freeze()

    def environment(self, env=None):
        merged = {**os.environ, "PYTHONUNBUFFERED": 1, **self.env, **(env or {})}
        return {name: str(value) for name, value in merged.items() if value is not None}

    def close(self):
        for process in self.processes:
            process.kill()

    def _fork(self, label, command, env):
        is_usual = (
            not env and self.env == {"PYTHONPATH": str(ROOT)} and configuration() == USUAL_CONFIGURATION
        )
        # Django's checks are a fifth of a start. Whatever `start` starts still runs them.
        env = {"CELERY_SKIP_CHECKS": 1, **(env or {})}
        return self._add(forking.ForkedProcess, label, command, env, cwd=self.root, set_up=is_usual)

    def _add(self, kind, label, command, env, **options):
        log_path = self.folder / f"{label}{len(self.processes)}.log"
        self.processes.append(kind(command, log_path, self.environment(env), **options))
        return self.processes[-1]

    def _serve(self, label, command, port, env):
        process = self._fork(label, command, env)
        process.url = f"http://{HOST}:{port}"
        process.wait_until(lambda: is_listening(port))
        return process
