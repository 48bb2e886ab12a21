"""Tasks that meet a full server, slow receivers and other versions of themselves, or go on by `Retry`."""

import os
from functools import wraps

from celery import shared_task
from django.contrib.auth.models import Group
from django.db import connection

from tasks_app import Retry, current_task, signals, task
from tests.sample.django_api import api
from tests.support import journal


@shared_task(atomic=True)
def write_once(label):
    Group.objects.create(name=label)


@task(on_crash="fail", per_process=5)
def once_on_a_thread(fails=False):
    if fails:
        raise ValueError("On purpose.")


@task(per_process=200)
def one_of_a_crowd():
    pass


def dawdle(sender, task_id, **_):
    journal.note("receiving", id=task_id)
    journal.wait_at("receiver")
    journal.note("received", id=task_id)


if os.environ.get("BELFRY_TEST_SLOW_RECEIVER"):
    signals.task_failed.connect(dawdle)


def start_slowly():
    journal.note("forked")
    journal.wait_at(os.getpid())


if os.environ.get("BELFRY_TEST_SLOW_FORKS"):
    os.register_at_fork(after_in_child=start_slowly)


def write_a_page(after, **how):
    Group.objects.create(name=f"page {after}")
    if after < 2:
        raise Retry(0, data={"after": after + 1}, **how)


@task(atomic=True, attempts=3)
def paged(after=0, counts=False, cancels_itself=False):
    if cancels_itself:
        connection.cursor().execute("UPDATE tasks_app_workertask SET cancelled = true")
    write_a_page(after, counts=counts and not after)


@task(atomic=True)
async def paged_later(after=0):
    await Group.objects.acreate(name=f"page {after}")
    if after < 2:
        raise Retry(0, data={"after": after + 1})


@task(atomic=True)
def put_off():
    Group.objects.create(name=f"attempt {current_task().attempt}")
    if current_task().attempt == 1:
        raise Retry(0)


@shared_task(atomic=True, autoretry_for=(Exception,))
def celery_paged(after=0):
    write_a_page(after)


@shared_task(atomic=True, bind=True)
def celery_retried(self, after=0):
    Group.objects.create(name=f"page {after}")
    if not after:
        raise self.retry(kwargs={"after": 1}, countdown=0)


def with_a_customer(function):
    @wraps(function)
    def inject(*args, **kwargs):
        return function("Ada", *args, **kwargs)

    return inject


@shared_task
@with_a_customer
def celery_greet(customer, greeting):
    return f"{greeting}, {customer}"


@api.task
@with_a_customer
def django_greet(customer, greeting):
    return f"{greeting}, {customer}"


@task
def type_error(inside=True):
    return len(inside)


@task
def set_path(form):
    from django.db.backends.postgresql.psycopg_any import sql

    statement = sql.SQL("SET search_path TO {}").format(sql.Identifier("customer_a"))
    with connection.cursor() as cursor:
        cursor.execute(statement if form == "composed" else b"SET search_path TO customer_a")
