"""Each task notes in the journal that it ran, and on which version."""

from datetime import timedelta
from pathlib import Path

import django
from celery import shared_task

import tasks_app
from tasks_app import task
from tasks_app.workflows import Workflow
from tests.support import journal

if django.VERSION < (6, 0):
    import django_tasks
else:
    from django import tasks as django_tasks

VERSION = "new" if Path(tasks_app.__file__).parents[1] == Path(__file__).parents[3] else "old"
SALES = "sales"


def ran(label, **facts):
    journal.note("ran", label=label, version=VERSION, **facts)
    return label


@task(type="shop.note")
def note(label, value=None):
    ran(label)
    return value


@task(type="shop.hold")
def hold(label, gate):
    ran(label)
    journal.wait_at(gate)
    journal.note("ended", label=label)


@task(type="shop.mended")
def mended(label):
    """It fails until the upgrade."""
    ran(label)
    if VERSION == "old":
        raise ValueError(f"{label} is out of order")


@task(type="shop.fail")
def fail(label):
    raise ValueError(ran(label))


@shared_task(name="shop.invoice", bind=True)
def invoice(self, label, *args, **kwargs):
    ran(label, args=repr(args), kwargs=repr(kwargs), region=(self.request.headers or {}).get("region"))


@shared_task(name="shop.charge")
def charge(label, amount):
    ran(label, amount=repr(amount))


@shared_task(name="shop.poll", bind=True, max_retries=None)
def poll(self, label, polled=False):
    """It retries until the upgrade."""
    if VERSION == "old":
        journal.note("polled")
        raise self.retry(args=[label], kwargs={"polled": True}, countdown=1)
    ran(label, polled=polled)


@shared_task(name="shop.paced", rate_limit="1/s")
def paced(label):
    ran(label)


@django_tasks.task
def total(label, *amounts, tax=0):
    ran(label)
    return sum(amounts) + tax


def ask(flow):
    flow.options["asked"] = ran(f"{flow.options['order']}: ask")
    flow.wait_for("payment", deadline=timedelta(days=14))


def ship(flow):
    ran(f"{flow.options['order']}: ship")
    return [flow.options["asked"], flow.event]


checkout = Workflow("checkout", steps=[ask, ship])


@task(type="shop.sell", queue=SALES)
def sell(label):
    journal.note("sold", label=label, version=VERSION)


@shared_task(name="shop.sell_with_celery")
def sell_with_celery(label):
    sell(label)


@shared_task(name="shop.count_on")
def count_on(number, label):
    sell(label)
    return number + 1


def pack(flow):
    sell(f"{flow.options['label']}: pack")


def post(flow):
    sell(f"{flow.options['label']}: post")


sale = Workflow("sale", steps=[pack, post], queue=SALES)
