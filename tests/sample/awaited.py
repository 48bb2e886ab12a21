"""Celery tasks that are coroutines, and tasks for coroutines to follow."""

import asyncio
import threading
from contextvars import ContextVar
from functools import wraps

import celery
from asgiref.sync import async_to_sync, sync_to_async
from celery import shared_task, signals
from celery.exceptions import SoftTimeLimitExceeded
from django.contrib.auth.models import Group
from django.utils import translation

from tasks_app import Fail, current_task, task
from tasks_app.workflows import workflow
from tests.support import journal

tenant = ContextVar("tenant", default=None)


async def wait_at(gate):
    while not journal.is_open(gate):
        await asyncio.sleep(0.02)


@shared_task(acks_late=True)
async def add(a, b):
    await asyncio.sleep(0)
    return a + b


@shared_task
async def total(numbers):
    return sum(numbers)


@shared_task(bind=True, acks_late=True)
async def meet(self, label):
    """Each retries once, and then says who it is from every place that its code may run in."""

    def who():
        return [self.request.id, self.request.args[0], celery.current_task.request.id]

    async def who_later():
        return who()

    journal.note("met", label=label, retries=self.request.retries, thread=threading.current_thread().name)
    await wait_at("all")
    if not self.request.retries:
        raise self.retry(countdown=0)
    return [who(), await asyncio.create_task(who_later()), await sync_to_async(who)()]


@shared_task(acks_late=True, per_process=60)
async def crowd():
    journal.note("crowd", threads=threading.active_count())
    await wait_at("all")


@shared_task(bind=True, autoretry_for=(Exception,), max_retries=2, default_retry_delay=0)
async def flaky(self, failures, gives_up=False):
    await asyncio.sleep(0)
    if gives_up:
        raise Fail("No use.")
    if self.request.retries < failures:
        raise KeyError("not yet")
    return self.request.retries


class Hooked(celery.Task):
    def before_start(self, task_id, args, kwargs):
        Group.objects.create(name=f"before {args[0]}")

    def on_success(self, result, task_id, args, kwargs):
        Group.objects.create(name=f"success {args[0]} {self.request.id == task_id}")

    async def on_failure(self, error, task_id, args, kwargs, info):
        await Group.objects.acreate(name=f"failure {args[0]} {self.request.id == task_id}")


@shared_task(base=Hooked, acks_late=True)
async def hooked(name, fails=False):
    await Group.objects.acreate(name=f"body {name} {tenant.get()} {translation.get_language()}")
    if fails:
        raise ValueError(name)


@signals.task_prerun.connect
def enter_tenant(task, args, **_):
    if task.name == hooked.name:
        task.request.token = tenant.set(args[0].upper())
        translation.activate("fr")


@signals.task_postrun.connect
def leave_tenant(task, state, **_):
    if task.name == hooked.name:
        tenant.reset(task.request.token)
        translation.deactivate()
        journal.note("postrun", state=state)


@shared_task(acks_late=True, soft_time_limit=0.3)
async def dawdle(cleans_up):
    async def child():
        try:
            await asyncio.sleep(150)
        finally:
            journal.note("child ended")

    try:
        async with asyncio.TaskGroup() as children:
            children.create_task(child())
    except SoftTimeLimitExceeded:
        if not cleans_up:
            raise
        await asyncio.sleep(0.01)
    return "cleaned up"


@shared_task(acks_late=True)
async def hang():
    journal.note("hanging")
    try:
        await asyncio.sleep(150)
    finally:
        journal.note("stopped")


@shared_task(bind=True)
async def countdown(self, left):
    return [left, *await self(left - 1)] if left else []


@shared_task(bind=True)
async def hand_over(self, a, b):
    return await self.areplace(add.s(a, b))


@shared_task(atomic=True)
async def write_then_fail(name):
    await Group.objects.acreate(name=name)
    raise ValueError(name)


@shared_task(atomic=True)
async def call_then_fail(is_awaited):
    if is_awaited:
        await add.adelay(1, 2)
    else:
        add.delay(1, 2)
    raise ValueError


class RunsItsOwnLoop(celery.Task):
    def __call__(self, *args, **kwargs):
        return asyncio.run(self.run(*args, **kwargs))


class PassesItOn(celery.Task):
    def __call__(self, *args, **kwargs):
        return super().__call__(*args, **kwargs)


class Awaits(celery.Task):
    async def __call__(self, *args, **kwargs):
        return await self.run(*args, **kwargs)


def passing_on(function):
    return wraps(function)(lambda *args: function(*args))


def made_synchronous(function):
    return wraps(function)(lambda *args: async_to_sync(function)(*args))


async def second_time_lucky(self):
    await asyncio.sleep(0)
    journal.note("try")
    if len(journal.entries("try")) == 1:
        raise KeyError("not yet")
    return "lucky"


RETRYING = {"bind": True, "autoretry_for": (KeyError,), "default_retry_delay": 0}
WRAPPED = {
    name: shared_task(name=f"awaited.{name}", base=base, **RETRYING)(decorate(second_time_lucky))
    for name, base, decorate in [
        ("own_loop", RunsItsOwnLoop, lambda function: function),
        ("synchronous_call", PassesItOn, lambda function: function),
        ("async_call", Awaits, lambda function: function),
        ("decorated", celery.Task, passing_on),
        ("made_synchronous", celery.Task, made_synchronous),
    ]
}


@shared_task
async def generator():
    yield


@shared_task(bind=True)
def report(self, state, meta):
    self.update_state(state=state, meta=meta)


@shared_task(bind=True, acks_late=True)
async def export(self):
    self.update_state(state="PROGRESS", meta={"current": 1, "total": 4})
    await wait_at("half")
    await self.aupdate_state(state="PROGRESS", meta={"current": 2, "total": 4, "description": "Half"})
    await wait_at("all")
    return "done"


@task
def in_stages():
    current_task().progress(1, 2)
    current_task().publish_output("One")
    journal.wait_at("all")
    current_task().progress(2, 2)
    return "done"


@workflow
def approval(flow):
    current_task().progress(1, 2)
    return flow.wait_for("answer")


left_behind = []


@shared_task(bind=True)
async def leave_behind(self):
    """Return the request that the asyncio task of the call before this one sees now."""

    async def who_later(is_asked):
        await is_asked.wait()
        return self.request.id

    if not left_behind:
        left_behind.extend([is_asked := asyncio.Event(), asyncio.create_task(who_later(is_asked))])
        return None
    left_behind[0].set()
    return [await left_behind[1]]
