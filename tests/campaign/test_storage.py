"""SQLite on a full disk, and locked by another program: a clear error, and nothing lost."""

import errno
import os
import sqlite3
import subprocess
from contextlib import closing

import pytest
from django.conf import settings

from tests.sample import basics
from tests.support import journal
from tests.support.waiting import wait_until

pytestmark = pytest.mark.once


@pytest.fixture
def small_disk(cluster):
    if os.geteuid() != 0:
        pytest.skip("mounting a small disk needs root")
    disk = cluster.folder / "disk"
    disk.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", disk], check=True)
    yield disk
    cluster.close()
    subprocess.run(["umount", "--lazy", disk], check=True)


def connect(path):
    return closing(sqlite3.connect(path, isolation_level=None))


def assert_one_clear_line(refused, cause):
    assert refused.returncode != 0
    [line] = refused.stderr.splitlines()
    assert cause in line


def test_a_full_disk(cluster, small_disk):
    handle = basics.mark.enqueue(gate="full")
    path = small_disk / "belfry.sqlite3"
    with connect(settings.DATABASES["default"]["NAME"]) as database:
        database.execute("VACUUM INTO ?", [str(path)])
    env = {"DATABASE_URL": f"sqlite:///{path}"}
    worker = cluster.worker(env=env)
    journal.wait_for("start")
    with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
        (small_disk / "filler").write_bytes(bytes(2**24))
    journal.open_gate("full")

    worker.wait_for_log("trying again")
    assert_one_clear_line(cluster.manage("schedule_task", basics.echo.type, env=env), "disk is full")

    (small_disk / "filler").unlink()
    with connect(path) as database:
        runs = wait_until(
            lambda: database.execute("SELECT task_id, status FROM tasks_app_taskrun").fetchall()
        )
    assert runs == [(handle.id, "succeeded")]
    assert len(journal.entries("start")) == 1


def test_a_locked_file(cluster):
    path = settings.DATABASES["default"]["NAME"]
    impatient = {"DATABASE_URL": f"sqlite:///{path}?timeout=1"}
    worker = cluster.worker(env=impatient)
    handle = basics.mark.enqueue(gate="locked")
    journal.wait_for("start")
    with connect(path) as other_program:
        other_program.execute("BEGIN IMMEDIATE")
        journal.open_gate("locked")
        assert_one_clear_line(cluster.manage("schedule_task", basics.echo.type, env=impatient), "is locked")
        worker.wait_for_log("trying again")

    assert handle.wait(30)
    assert len(journal.entries("start")) == 1
