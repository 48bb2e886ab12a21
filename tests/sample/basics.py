"""Well-behaved tasks, and those that fail in ordinary ways."""

import asyncio
import os
import signal
from datetime import timedelta

from django.contrib.auth.models import Group

from tasks_app import Retry, current_task, task
from tests.support import journal


@task
def add(a: int, b: int = 0) -> int:
    return a + b


@task
def echo(value=None):
    return value


@task
async def echo_later(value=None):
    await asyncio.sleep(0)
    return [value, current_task().id]


@task
def mark(label=None, gate=None):
    """Note its start and its end, and wait at the gate between them."""
    journal.note("start", label=label, id=current_task().id, attempt=current_task().attempt)
    if gate:
        journal.wait_at(gate)
    journal.note("end", label=label, id=current_task().id)
    return os.getpid()


@task(backoff=0)
def fail(message="It broke.", until_attempt=None):
    attempt = current_task().attempt
    journal.note("attempt", attempt=attempt)
    if until_attempt is None or attempt < until_attempt:
        raise ValueError(message)
    return attempt


@task
def come_back(seconds, times=1):
    if current_task().attempt <= times:
        raise Retry(timedelta(seconds=seconds))
    return current_task().attempt


@task
def die(times=None):
    """Kill its own process, every time or only the first few."""
    journal.note("die")
    if times is None or len(journal.entries("die")) <= times:
        os.kill(os.getpid(), signal.SIGKILL)


@task(atomic=True, backoff=0)
def create_group(label, then=None, gate=None):
    Group.objects.create(name=f"{label} {os.getpid()} {len(journal.entries('created'))}")
    journal.note("created")
    if gate:
        journal.wait_at(gate)
    if len(journal.entries("created")) == 1:
        if then == "fail":
            raise ValueError("After the write.")
        if then == "die":
            os.kill(os.getpid(), signal.SIGKILL)
