"""Tasks for testing limits, order, fairness and uniqueness."""

import time

from celery import shared_task

from tasks_app import Concurrency, Rate, current_task, task
from tasks_app.workflows import Step, Workflow
from tests.support import journal


@task
def work(customer=0, value=None, fail_until=0, seconds=0):
    me = current_task()
    journal.note("start", id=me.id, customer=customer, value=value)
    if me.attempt <= fail_until:
        raise ValueError("Not yet.")
    time.sleep(seconds)
    journal.note("end", id=me.id, customer=customer)
    return value


@task
def timed(customer=0):
    """`work` under a rate or a pace. Its body may begin late, but its permit says when it was let in."""
    permit = current_task().permit
    journal.note("timed", earliest=permit.earliest, let_in=permit.started, began=time.time())
    work(customer, seconds=0.002)


@task(limits=[Concurrency(1, key=lambda account: account.lower())])
def sync(account, value=None):
    raise ValueError(value)


@shared_task(limits=[Rate(2, "1h", key="{customer}")], unique="{document}", fair="{customer}")
def index(customer, document, edit):
    journal.note("index", edit=edit)


def rebuild(flow):
    journal.note("rebuild", edit=flow.options["edit"])
    return flow.options["edit"]


def report(flow):
    journal.note("report", edit=flow.options["edit"], result=flow.result)


reindex = Workflow("reindex", [Step(rebuild, unique="{document}"), report])
