"""Long tasks that save their place."""

import asyncio
import os
import signal
from contextlib import nullcontext

from celery import shared_task
from django.contrib.auth.models import Group
from django.db import transaction

from tasks_app import Retry, current_task, task
from tests.sample.django_api import api
from tests.support import journal


def count(then=None):
    """Count to 3 with a checkpoint after each number. The first time, something happens after 1."""
    me = current_task()
    for number in range((me.last_checkpoint or 0) + 1, 4):
        journal.note("counted", number=number, id=me.id)
        is_trouble = number == 2 and len(journal.entries("counted")) == 2
        if is_trouble and then == "wait":
            journal.wait_at("go")
        if is_trouble and then == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        if is_trouble and then in ("fail", "retry"):
            raise ValueError("On purpose.") if then == "fail" else Retry(0)
        me.progress(number, 3)
        me.checkpoint(number)
    return me.last_checkpoint


@task(backoff=0)
def counting(then=None):
    return count(then)


@shared_task(autoretry_for=(ValueError,), default_retry_delay=0)
def celery_counting(then=None):
    try:
        return count(then)
    except Exception:
        journal.note("caught")
        raise


@api.task
def django_counting(then=None):
    return count(then)


@task
async def counting_later():
    me = current_task()
    for number in range((await me.alast_checkpoint() or 0) + 1, 4):
        journal.note("counted", number=number, id=me.id)
        while number == 2 and not journal.is_open("go"):
            await asyncio.sleep(0.01)
        async with asyncio.TaskGroup() as group:
            group.create_task(me.acheckpoint(number))
    return await me.alast_checkpoint()


@task
async def forgetting_to_await():
    current_task().checkpoint(1)


@task
def in_a_transaction():
    with transaction.atomic():
        Group.objects.create(name=f"after {current_task().last_checkpoint}")
        current_task().checkpoint("written")
        journal.note("uncommitted")
        journal.wait_at("go")
        current_task().checkpoint("written twice")
    journal.note("committed")


@task(attempts=2, backoff=0)
def visit(fails_at=None, in_one_transaction=False, most=None):
    with transaction.atomic() if in_one_transaction else nullcontext():
        for done, group in enumerate(current_task().iterate(Group.objects.all(), size=2)):
            if done == most:
                raise Retry(0)
            if group.name == fails_at and current_task().attempt == 1:
                raise ValueError("On purpose.")
            journal.note("visited", name=group.name)


@task
async def visit_later(most=None):
    done = 0
    async for group in current_task().aiterate(Group.objects.all(), size=2):
        if done == most:
            raise Retry(0)
        done += 1
        journal.note("visited", name=group.name)
