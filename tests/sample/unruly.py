"""Tasks that misbehave, and tasks for testing limits and failure mail."""

import ctypes
import faulthandler
import os
import resource
import signal
import sys
import time
from contextlib import suppress

from django.contrib.auth.models import Group
from django.db import connection, transaction

from tasks_app import current_task, task
from tests.sample.basics import add
from tests.support import journal


def _segfault():
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def _raise(error):
    raise error


def _leave_atomic_open():
    _leave_atomic_open.block = transaction.atomic()
    _leave_atomic_open.block.__enter__()
    Group.objects.create(name="never committed")


def _leave_begin_open():
    connection.cursor().execute("BEGIN")
    connection.cursor().execute("INSERT INTO auth_group (name) VALUES ('never committed')")


def _print_badly():
    current_task().output = "a\0b\ud800"


def _fork(in_the_child):
    if (child := os.fork()) == 0:
        return in_the_child()
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError("No words.")


MISDEEDS = {
    "nothing": lambda: "fine",
    "exit": lambda: sys.exit(3),
    "hard exit": lambda: os._exit(0),
    "segfault": _segfault,
    "unserialisable": object,
    "huge": lambda: "x" * 2_000_000,
    "NUL result": lambda: "a\0b",
    "surrogate result": lambda: "a\ud800b",
    "NUL error": lambda: _raise(ValueError("a\0b")),
    "surrogate error": lambda: _raise(ValueError("a\ud800b")),
    "huge error": lambda: _raise(ValueError("x" * 2_000_000)),
    "unprintable error": lambda: _raise(Unprintable()),
    "bad output": _print_badly,
    "published bytes": lambda: current_task().publish_output(b"raw"),
    "output of another type": lambda: setattr(current_task(), "output", 42),
    "exit code of another type": lambda: setattr(current_task(), "exit_code", [object()]),
    "fork and exit": lambda: _fork(lambda: sys.exit(7)),
    "fork and return": lambda: _fork(lambda: "from the child"),
    "open atomic": _leave_atomic_open,
    "open BEGIN": _leave_begin_open,
    "autocommit off": lambda: transaction.set_autocommit(False),
    "close": lambda: connection.close(),
    "close raw": lambda: connection.connection.close(),
}


@task
def commit(misdeed):
    """One type for the good and the bad, so that they share a batch. The good use the database."""
    journal.note("misdeed", misdeed=misdeed, token=current_task().token)
    if misdeed == "nothing":
        Group.objects.create(name=f"{current_task().id} {time.monotonic()}")
    return MISDEEDS[misdeed]()


@task(timeout=0.2)
def swallow_timeout(and_go_on):
    with suppress(BaseException):
        time.sleep(150)
    while and_go_on:
        with suppress(BaseException):
            time.sleep(150)
    return "As if nothing had happened."


@task
def hold(gate=None, die=False, gil_seconds=0):
    """Note the time for which it holds a place. With the gate "own", each process has a gate of its own."""
    me = current_task()
    journal.note("start", id=me.id, name=me.name)
    if gate:
        journal.wait_at(os.getpid() if gate == "own" else gate)
    if gil_seconds:
        ctypes.PyDLL(None).sleep(gil_seconds)
    time.sleep(0.002)
    journal.note("end", id=me.id, name=me.name)
    if die and not me.crashes:
        os.kill(os.getpid(), signal.SIGKILL)
    return os.getpid()


@task
def maybe_fail(error=None, password=None):
    if error:
        raise ValueError(f"{error} {password!r}" if password else error)


@task
def write_group(label, then=None):
    Group.objects.create(name=label)
    if then == "fail":
        raise ValueError("After the write.")
    if then == "bad SQL":
        connection.cursor().execute("SELECT * FROM no_such_table")
    if then == "enqueue":
        transaction.on_commit(lambda: add.enqueue(1, 2))


@task(on_crash="fail")
def end_slowly():
    """Its process has closed its descriptors but cannot be reaped yet, as any has for a moment as it ends."""
    os.execvp("sleep", ["sleep", "20"])
