"""Tasks for slots, and tasks that do things to their database sessions."""

import asyncio
import ctypes
import os
import signal
import threading
import time
from contextlib import contextmanager, suppress
from unittest.mock import patch

from asgiref.sync import sync_to_async
from celery import shared_task
from celery.exceptions import WorkerShutdown
from django.contrib.auth.models import Group
from django.db import connection

from tasks_app import BelfryError, Middleware, TaskHandle, current_task, resource, task
from tests.support import journal


async def at_gate(gate):
    while gate and not journal.is_open(gate):
        await asyncio.sleep(0.01)


@task
async def coroutine(gate=None, blocks_at=None, dies=False):
    journal.note("start", id=current_task().id, loop=id(asyncio.get_running_loop()))
    if blocks_at:
        journal.wait_at(blocks_at)
    await at_gate(gate)
    if dies:
        os.kill(os.getpid(), signal.SIGKILL)
    journal.note("end", id=current_task().id)
    return current_task().id


@task(per_process=5)
def threaded(gate=None, stuck=False):
    journal.note("start", id=current_task().id, thread=threading.get_ident())
    while stuck:
        with suppress(BaseException):
            journal.note("stuck")
            time.sleep(150)
    if gate:
        journal.wait_at(gate)
    journal.note("end", id=current_task().id)
    return current_task().id


@task(on_crash="fail")
def once(then=None):
    journal.note("start", id=current_task().id, token=current_task().token)
    if then == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    if then == "freeze":
        os.killpg(0, signal.SIGSTOP)
    if then == "fail":
        raise ValueError("On purpose.")
    return current_task().id


@task
def share_claims():
    """From now on this process takes tasks of a type that it knows together, however slow the machine is."""
    for name in "capacity.CLAIM_SECONDS", "monitor.SLOW_SECONDS":
        patch(f"tasks_app.worker.{name}", 3600).start()


@task
def hog_the_gil():
    ctypes.PyDLL(None).sleep(150)


@task
def wait_for_child():
    return TaskHandle(threaded.enqueue().id).wait(60)


@resource
async def client():
    journal.note("opened")
    yield object()
    journal.note("closed")


@task
async def use_client():
    return id(await client())


def query(statement):
    with connection.cursor() as cursor:
        cursor.execute(statement)
        return cursor.fetchone()[0] if cursor.description else None


@task
def run_sql(*statements):
    Group.objects.create(name=f"{current_task().id} {time.monotonic()}")
    return [query(statement) for statement in statements][-1]


@task
async def await_sql(first, then, gate=None):
    await sync_to_async(query)(first)
    journal.note("queried")
    await at_gate(gate)
    return await sync_to_async(query)(then)


class Speechless(BelfryError):
    def __str__(self):
        raise RuntimeError("No words.")


@task
def raise_speechless():
    raise Speechless


@shared_task
def celery_at_gate(gate=None):
    journal.note("start")
    if gate:
        journal.wait_at(gate)
    return os.getpid()


_leaked = []


@task
def leak(megabytes=0):
    _leaked.append(b"x" * megabytes * 2**20)
    return os.getpid()


class SlowForSecondSteps(Middleware):
    @contextmanager
    def enqueue(self, call):
        if call.owner and call.owner.step == 1:
            journal.note("enqueueing")
            journal.wait_at("middleware")
        yield


class Stamp(Middleware):
    @contextmanager
    def enqueue(self, call):
        call.headers["stamp"] = os.getpid()
        yield

    @contextmanager
    def attempt(self, task):
        try:
            yield
        except ValueError as error:
            journal.note("raised", error=str(error))
            raise
        journal.note("wrapped", id=task.id, current=current_task().id, stamp=task.headers["stamp"])


@task
async def call_at_gate(gate, after=None):
    journal.note("start", id=current_task().id)
    await at_gate(after)
    await sync_to_async(lambda: (journal.note("called"), gate and journal.wait_at(gate)))()


@task(per_process=5)
def shut_down():
    raise WorkerShutdown


@task(per_process=5)
def refuse_threads():
    """As at a container's limit, until the gate opens."""
    start = threading.Thread.start

    def start_if_allowed(thread):
        if thread.name == "belfry-task" and not journal.is_open("threads"):
            raise RuntimeError("can't start new thread")
        start(thread)

    threading.Thread.start = start_if_allowed
    journal.note("refusing")
    journal.wait_at("go")
