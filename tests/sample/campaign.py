"""The mixed load of the fault campaign. Each task writes down what it did, for the checker to judge."""

import asyncio
import os
import time
from contextlib import suppress
from uuid import uuid4

from celery import shared_task
from django.contrib.auth.models import Group
from django.db import connection

from tasks_app import Canvas, Concurrency, Rate, current_task, task
from tasks_app.engine.database import db, db_errors
from tasks_app.exceptions import WrongState
from tasks_app.models import WorkerTask
from tasks_app.workflows import Workflow
from tests.support import journal

LIMIT, LIMIT_FOR_A_KEY = 3, 1
SHARED = Concurrency(LIMIT_FOR_A_KEY, key="{key}", scope="campaign")
RATE, RATE_SECONDS = 5, 0.25
WORK_SECONDS = 0.02

if hours := os.environ.get("WRONG_CLOCK_HOURS"):
    import time_machine

    time_machine.travel(time.time() + 3600 * int(hours)).start()


def note(event, **facts):
    journal.note(event, id=current_task().id, **facts)


@task
def plain(seconds=0):
    time.sleep(seconds)
    note("done")


@task(per_process=8)
def threaded(seconds=WORK_SECONDS):
    time.sleep(seconds)
    note("done")


@task
async def coroutine(seconds=WORK_SECONDS):
    await asyncio.sleep(seconds)
    note("done")


@task(timeout=0.1)
def overdue():
    while True:
        time.sleep(WORK_SECONDS)


@task(timeout=0.1)
async def overdue_coroutine():
    await asyncio.Event().wait()


@task(attempts=10, backoff=0.1)
def untidy(inherits=False):
    """Leave a temporary table behind, and say if another task has left one."""
    with connection.cursor() as cursor:
        for _ in range(1 + inherits):
            cursor.execute("CREATE TEMPORARY TABLE IF NOT EXISTS leftovers (task bigint)")
            cursor.execute("INSERT INTO leftovers VALUES (%s)", [current_task().id])
        cursor.execute("SELECT count(*) FROM leftovers")
        if cursor.fetchone() != (1,):
            note("inherited a session")
    note("done")


def outlast_outages(action):
    """Belfry's own retry gives up in a process that is told to stop, and that would fail the task."""
    while True:
        with db_errors.suppress_transient():
            return db.retry_through_outages(action)


def hold(seconds, key=None, together=None):
    """Take some time, or wait until so many run together. Note it if the task had its lock throughout."""
    me = current_task()
    # A rate counts the moment at which it let the task start. On a busy machine, the body comes much later.
    began = me.permit.started - me.permit.clock_offset if me.permit else time.monotonic()
    time.sleep(seconds)
    if together:
        note(f"waiting in {me.type}")
        journal.wait_for(f"waiting in {me.type}", together)
    ended = time.monotonic()
    # A lock never comes back, so a task that has it now has had it all along.
    if outlast_outages(WorkerTask.objects.filter(id=me.id, lock_token=me.token).exists):
        note("held", type=me.type, key=key, began=began, ended=ended)


@task(max_running=LIMIT)
def limited(seconds=WORK_SECONDS, together=None):
    hold(seconds, together=together)
    note("done")


@task(limits=[Concurrency(LIMIT_FOR_A_KEY, key="{key}"), Rate(RATE, RATE_SECONDS)], fair="{key}")
def keyed(key=0, seconds=WORK_SECONDS, together=None):
    hold(seconds, key, together)
    note("done")


@task(limits=[SHARED])
def scoped(key=0, seconds=WORK_SECONDS):
    hold(seconds, key)
    note("done")


@task(limits=[SHARED], per_process=8)
def scoped_thread(key=0, seconds=WORK_SECONDS):
    hold(seconds, key)
    note("done")


@task(ordered="{key}", attempts=3, backoff=0.1)
def ordered(key=0, seconds=0):
    hold(seconds, key)
    if current_task().id % 4 == 0 and current_task().attempt == 1:
        raise ValueError("Only the first time.")
    note("done")


@task(unique="{key}", debounce=0.05, max_debounce=0.5)
def unique(key=0, version=0, seconds=WORK_SECONDS, together=None):
    hold(seconds, key, together)
    note("done")
    return version


@task(maximum_parallel_instances=LIMIT)
def admitted(seconds=0.3):
    time.sleep(seconds)
    note("done")


@task(atomic=True, attempts=5, backoff=0.1)
def atomic(seconds=0, fail_first=False):
    Group.objects.create(name=f"{current_task().id} {uuid4()}")
    time.sleep(seconds)
    if fail_first and current_task().attempt == 1:
        raise ValueError("After the write.")
    note("done")


@task(on_crash="fail")
def unrepeatable(seconds=WORK_SECONDS, then=None):
    note("unrepeatable")
    if then and current_task().attempt == 1:
        raise ValueError(then)
    time.sleep(seconds)
    note("done")


@task(attempts=3, backoff=0.1)
def retrying():
    if current_task().attempt == 1:
        raise ValueError("Only the first time.")
    note("done")


@task
def doomed():
    note("doomed")
    raise ValueError("Every time.")


@shared_task
def rolled_back():
    journal.note("rolled back")


@task
def by_hand(number=None):
    time.sleep(WORK_SECONDS)


@task
def job_step(alone_for=None):
    note("unrepeatable")
    if alone_for:
        hold(alone_for)
    note("job step", run=current_task().owner_id)


@task(timeout=30)
def roll_call(worker, processes):
    """Return only when each of the worker's pool processes is running one."""
    journal.note("present", worker=worker, clock=time.time())
    while len({entry.pid for entry in journal.entries("present") if entry.worker == worker}) < processes:
        time.sleep(0.1)


def first(flow):
    flow.options["trail"] = ["first"]


def second(flow):
    flow.options["trail"].append("second")


def third(flow):
    journal.note("flow", number=flow.options["number"], trail=flow.options["trail"])


three_steps = Workflow("campaign", steps=[first, second, third])


@shared_task(bind=True)
def count_on(self, number, seconds=0):
    journal.note("celery start", call=self.request.id)
    time.sleep(seconds)
    return number + 1


@shared_task(acks_late=True)
def count_on_acking_late(number, seconds=0):
    time.sleep(seconds)
    return number + 1


@shared_task(bind=True, rate_limit="20/s")
def count_on_after_a_retry(self, number):
    journal.note("celery start", call=f"{self.request.id}, retry {self.request.retries}")
    if not self.request.retries:
        raise self.retry(countdown=0.1)
    return number + 1


@shared_task
def refuse():
    raise ValueError("Every time.")


@shared_task(acks_late=True)
def clean_up(failed_call):
    journal.note("errback", call=failed_call, task=clean_up.request.id)


@shared_task(bind=True)
def sum_up(self, numbers):
    journal.note("celery start", call=self.request.id)
    return sum(numbers)


@shared_task(acks_late=True)
def count_on_once_repaired(number):
    if "retried_at" not in current_task().headers["celery"]:
        raise ValueError("Until it is retried by hand.")
    return number + 1


@shared_task(acks_late=True)
def resume_canvas(failed_call):
    """An errback that does what an operator would, so that repairs happen amid the faults."""
    with suppress(WrongState):  # Another errback of the canvas has just done it.
        outlast_outages(lambda: Canvas.of(failed_call).resume())  # An operator would try again.
