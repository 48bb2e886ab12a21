"""A record that tasks write from any process, and gates at which they wait, both outside the database."""

import json
import os
import time
from pathlib import Path
from types import SimpleNamespace

from tests.support.waiting import wait_until


def _folder():
    return Path(os.environ["SCHEDULER_HOME"]) / "journal"


def note(event, **facts):
    line = json.dumps({"event": event, "pid": os.getpid(), "at": time.monotonic(), **facts})
    with (_folder() / "entries").open("a") as file:
        file.write(line + "\n")


def entries(event=None):
    """Return what was noted, in order. Each entry has `event`, `pid`, `at` and its own facts."""
    lines = (_folder() / "entries").read_text().split("\n")[:-1]
    start = f'{{"event": {json.dumps(event)},' if event else ""
    return [SimpleNamespace(**json.loads(line)) for line in lines if line.startswith(start)]


def wait_for(event, count=1):
    wait_until(lambda: len(entries(event)) >= count)
    return entries(event)


def is_open(gate):
    return (_folder() / f"gate-{gate}").exists()


def wait_at(gate):
    wait_until(lambda: is_open(gate), timeout=150)


def open_gate(gate):
    (_folder() / f"gate-{gate}").touch()


def close_gate(gate):
    (_folder() / f"gate-{gate}").unlink()


def clear():
    _folder().mkdir(mode=0o700, exist_ok=True)
    for path in _folder().iterdir():
        path.unlink()
    (_folder() / "entries").touch()
