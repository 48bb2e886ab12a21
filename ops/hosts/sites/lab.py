"""What the settings and the work of every application share. It runs in the application's own environment.

Importing it makes each process write down the Celery calls that it sends and ends. It hears of them by
Celery's signals, so the journal is made in the same way with Belfry and without it.
"""

import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from celery import signals

ADDED_APPS = os.environ["LAB_ADDED_APPS"].split()
FOLDER = Path(os.environ["LAB_FOLDER"])
REDIS = os.environ["LAB_REDIS"]  # Without the number of a database.
SMTP_PORT = int(os.environ["LAB_SMTP_PORT"])
HOST = "127.0.0.1"
OPERATOR = "operator@example.org"
SECRET_KEY = "a key for a throw-away database, which is long enough for every application's check"
DATABASE = {
    "ENGINE": "django.db.backends.postgresql",
    "HOST": HOST,
    "PORT": os.environ["LAB_POSTGRES_PORT"],
    "USER": "postgres",
    "PASSWORD": "",
    "NAME": os.environ["LAB_DATABASE"],
}
JOURNAL = FOLDER / "journal.jsonl"
PATIENCE_SECONDS = 300


def _write(**entry: Any) -> None:
    with JOURNAL.open("a") as journal:
        journal.write(json.dumps(entry, default=str) + "\n")


@signals.before_task_publish.connect
def _note_call(headers: dict[str, Any], **_: Any) -> None:
    _write(id=headers["id"], task=headers["task"], root=headers["root_id"], sent_by=os.environ["LAB_ROLE"])


@signals.task_postrun.connect
def _note_end(task_id: str, task: Any, state: str, **_: Any) -> None:
    if not task.request.is_eager:
        _write(id=task_id, task=task.name, state=state)


def journal() -> list[dict[str, Any]]:
    lines = JOURNAL.read_text().split("\n")[:-1] if JOURNAL.exists() else []
    return [json.loads(line) for line in lines]


def wait_until(condition: Callable[[], Any]) -> Any:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {PATIENCE_SECONDS} s for {condition}")
        time.sleep(0.2)
    return value


def wait_for_calls() -> None:
    """Wait until every call has ended, with the calls that it made in its turn."""

    def all_have_ended() -> bool:
        entries = journal()
        ended = {entry["id"] for entry in entries if entry.get("state") not in (None, "RETRY")}
        return {entry["id"] for entry in entries} == ended

    wait_until(all_have_ended)


def wait_for_beat(task: str, times: int = 2) -> bool:
    """Wait until calls of that task, which the application's beat has sent, have succeeded that often."""

    def successes() -> int:
        entries = journal()
        sent = {entry["id"] for entry in entries if entry["task"] == task and entry.get("sent_by") == "beat"}
        return sum(entry["id"] in sent and entry.get("state") == "SUCCESS" for entry in entries)

    return bool(wait_until(lambda: successes() >= times))


def report(**outcome: Any) -> None:
    """End the work with what it has brought about. That must be the same with Belfry and without it."""
    wait_for_calls()
    (FOLDER / "outcome.json").write_text(json.dumps(outcome, default=str))
