"""Tasks of Django's Tasks API."""

import asyncio
from datetime import timedelta

import django

from tasks_app import Retry
from tests.support import journal

if django.VERSION < (6, 0):
    import django_tasks as api
    from django_tasks import exceptions, signals
else:
    from django import tasks as api
    from django.tasks import exceptions, signals

__all__ = ["api", "exceptions", "signals"]


class OutOfStock(Exception):
    pass


@api.task
def total(a, b=0):
    journal.note("total", a=a)
    return {"total": (a + b, "units")}


@api.task
async def total_later(a, b):
    return a + b


_arrived = []


@api.task(takes_context=True)
async def meet(context, others):
    """It ends only once that many others have started in its process."""
    _arrived.append(context.task_result.id)
    while len(_arrived) <= others:
        await asyncio.sleep(0.01)
    return len(_arrived) / others


@api.task(takes_context=True)
def own_state(context, label):
    return [label, context.attempt, context.task_result.id, context.task_result.status]


@api.task(takes_context=True)
def linger(context):
    if context.attempt == 1:
        raise Retry(timedelta(0))


@api.task(backend="patient")
def sell(builtin=False):
    raise ValueError("bad order") if builtin else OutOfStock("none left")


@api.task(backend="idle")
def visitor():
    return "from another backend"


@api.task
def invert(mapping):
    return {value: key for key, value in mapping.items()}
