"""A full disk, and an SQLite file that another program has locked: a clear error, and nothing lost."""

import errno
import os
import shutil
import sqlite3
import subprocess
from contextlib import closing, contextmanager

import pytest
from django.conf import settings
from django.db import connection

from tests.sample import basics
from tests.support import journal
from tests.support.waiting import wait_until

HISTORY = "SELECT task_id, status FROM tasks_app_taskrun"


@contextmanager
def small_disk(folder):
    if os.geteuid() != 0:
        pytest.skip("mounting a small disk needs root")
    folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", folder], check=True)
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def connect(path):
    return closing(sqlite3.connect(path, isolation_level=None))


def assert_one_clear_line(refused, cause):
    assert refused.returncode != 0
    [line] = refused.stderr.splitlines()
    assert cause in line


def outlast_a_full_disk(cluster, disk, url, cause):
    """Fill the disk while the one waiting task runs, and make room once that has been noticed."""
    env = {"DATABASE_URL": url}
    worker = cluster.worker(env=env)
    journal.wait_for("start")
    with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
        (disk / "filler").write_bytes(bytes(2**26))
    journal.open_gate("full")

    worker.wait_for_log("trying again")
    assert_one_clear_line(cluster.manage("schedule_task", basics.echo.type, "--in", "1h", env=env), cause)
    (disk / "filler").unlink()


@pytest.mark.once
def test_a_full_disk_under_sqlite(cluster):
    handle = basics.mark.enqueue(gate="full")
    with small_disk(cluster.folder / "disk") as disk:
        path = disk / "belfry.sqlite3"
        with connect(settings.DATABASES["default"]["NAME"]) as database:
            database.execute("VACUUM INTO ?", [str(path)])

        outlast_a_full_disk(cluster, disk, f"sqlite:///{path}", "disk is full")

        with connect(path) as database:
            assert wait_until(lambda: database.execute(HISTORY).fetchall()) == [(handle.id, "succeeded")]
    assert len(journal.entries("start")) == 1


@contextmanager
def copy_on(disk, postgres):
    """Yield the URL of a copy of the database. Its write-ahead log is not on that disk."""
    shutil.chown(disk, postgres.folder.owner())
    connection.close()
    postgres.cut_connections()
    postgres.execute(f"CREATE TABLESPACE small LOCATION '{disk}'")
    postgres.execute("CREATE DATABASE cramped TEMPLATE postgres TABLESPACE small")
    try:
        yield f"{postgres.url.rpartition('/')[0]}/cramped"
    finally:
        postgres.execute("DROP DATABASE cramped WITH (FORCE)")
        postgres.execute("DROP TABLESPACE small")


@pytest.mark.postgres
def test_a_full_disk_under_postgresql(cluster):
    # Earlier tests must leave no free pages, which new rows would fit into.
    cluster.postgres.execute("VACUUM FULL")
    handle = basics.mark.enqueue(gate="full")
    with (
        small_disk(cluster.postgres.folder / "disk") as disk,
        copy_on(disk, cluster.postgres) as url,
        cluster.postgres.session(url) as database,
    ):
        outlast_a_full_disk(cluster, disk, url, os.strerror(errno.ENOSPC))

        def history():
            database.execute(HISTORY)
            return database.fetchall()

        assert wait_until(history) == [(handle.id, "succeeded")]
    assert len(journal.entries("start")) == 1


@pytest.mark.once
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
