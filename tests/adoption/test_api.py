"""What a project's code meets: signals, `aenqueue` and types."""

import os
import subprocess
import sys
from datetime import timedelta
from importlib.resources import files

import pytest
from asgiref.sync import async_to_sync
from django.db import transaction
from django.db.models import F

from tasks_app import signals
from tasks_app.models import WorkerTask
from tests.sample.basics import add
from tests.support.cluster import ROOT

TYPED_USE = """\
from tasks_app import task

@task(attempts=3)
def send_invoice(order_id: int, *, copy: bool = False) -> str:
    return ""

async def view() -> str:
    await send_invoice.aenqueue("42")
    return (await send_invoice.aenqueue(42)).wait()

text: str = send_invoice.using(priority=1).enqueue(42, copy=True).wait()
send_invoice.enqueue("42")
send_invoice.using(queue="mail").delay(42, cpoy=True)
send_invoice.using(priority="high")
number: int = send_invoice.enqueue(42).wait()
"""


@pytest.fixture
def heard():
    heard = []
    names = {
        getattr(signals, f"task_{name}"): name for name in ("enqueued", "started", "succeeded", "failed")
    }

    def hear(signal, sender, **facts):
        heard.append((names[signal], sender, facts))

    def misbehave(**_):
        raise RuntimeError("A receiver's error changes nothing.")

    for signal in names:
        signal.connect(misbehave)
        signal.connect(hear)
    yield heard
    for signal in names:
        signal.disconnect(misbehave)
        signal.disconnect(hear)


def test_signals_of_a_success_follow_the_commit(run_due, heard):
    with transaction.atomic():
        add.enqueue(0)
        transaction.set_rollback(True)
    with transaction.atomic():
        task_id = add.enqueue(1, 2).id
        assert heard == []
    run_due()

    assert heard == [
        ("enqueued", add.type, {"task_id": task_id}),
        ("started", add.type, {"task_id": task_id, "attempt": 1}),
        ("succeeded", add.type, {"task_id": task_id, "attempt": 1, "result": 3}),
    ]


@pytest.mark.once
def test_signals_of_failures_tell_the_last_one(run_due, heard):
    add.using(attempts=2, backoff=0).enqueue(1, "two")
    run_due()

    assert [name for name, *_ in heard] == ["enqueued", "started", "failed", "started", "failed"]
    failures = [facts for name, _, facts in heard if name == "failed"]
    assert [(facts["attempt"], facts["final"]) for facts in failures] == [(1, False), (2, True)]
    assert failures[0]["error"].startswith("TypeError")


def test_aenqueue_from_a_running_event_loop(run_due):
    async def view():
        return await add.using(priority=1).aenqueue(1, b=2)

    handle = async_to_sync(view)()
    run_due()

    assert handle.wait(0) == 3


@pytest.mark.once
def test_a_task_that_waited_too_long_expires(run_due):
    stale, fresh = add.using(expires=3600).enqueue_many([{"a": 1}, {"a": 2}])
    WorkerTask.objects.filter(id=stale.id).update(due_time=F("due_time") - timedelta(hours=2))
    run_due()

    assert (stale.status, stale.run.error) == ("cancelled", "Expired before a worker could start it.")
    assert fresh.wait(0) == 2


def test_mypy_checks_enqueue_against_the_signature(tmp_path):
    (tmp_path / "use.py").write_text(TYPED_USE)
    # Following only Belfry's own modules spares the time that the stubs of Django would take.
    options = ["--no-site-packages", "--ignore-missing-imports", "--follow-imports=silent"]
    checked = subprocess.run(
        [sys.executable, "-m", "mypy", *options, f"--cache-dir={os.devnull}", "use.py"],
        cwd=tmp_path,
        env={**os.environ, "MYPYPATH": str(ROOT)},
        capture_output=True,
        text=True,
        check=False,
    )

    lines = {int(line.split(":")[1]) for line in checked.stdout.splitlines() if ": error:" in line}
    assert lines == {8, 12, 13, 14, 15}, checked.stdout + checked.stderr
    assert files("tasks_app").joinpath("py.typed").is_file()
