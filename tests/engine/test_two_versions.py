"""A worker leaves a call to the others if its own version of the function cannot take the arguments."""

from datetime import timedelta

import pytest
from django.db.models import F

from tasks_app import TaskFailed, TaskHandle, testing
from tasks_app.core.celery_internals import project_app
from tasks_app.models import FutureTask, TaskRun, WorkerTask
from tasks_app.worker import inline
from tests.sample import attempts
from tests.sample.basics import add
from tests.support import journal
from tests.support.cluster import ROOT
from tests.support.waiting import wait_until

pytestmark = pytest.mark.django_db(transaction=True)

SHOP = """
import functools
from celery import shared_task
from tasks_app import task
from tests.sample.django_api import api
from tests.support import journal

def logged(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))

@task
def own({0}): journal.note("ran")
@task
async def awaited({0}): journal.note("ran")
@shared_task(autoretry_for=(Exception,))
def celerys({0}): journal.note("ran")
@shared_task
@logged
def decorated({0}): journal.note("ran")
@api.task
def djangos({0}): journal.note("ran")
"""
CALLS = """
import scheduler_project.setup
from shop import *
for call in own.enqueue, awaited.enqueue, celerys.delay, decorated.delay, djangos.enqueue:
    call(1, "EUR")
    call(1, currency="EUR")
"""


def release(cluster, name, parameters):
    (folder := cluster.folder / name).mkdir()
    (folder / "shop.py").write_text(SHOP.format(parameters))
    return {"PYTHONPATH": f"{ROOT}:{folder}", "SCHEDULER_IMPORTS": "shop"}


@pytest.mark.once
def test_calls_with_a_new_argument_wait_for_a_worker_with_the_new_code(cluster):
    old, new = release(cluster, "old", "order"), release(cluster, "new", "order, currency='USD'")
    old_worker = cluster.worker(concurrency=1, env=old)

    assert not cluster.python(CALLS, env=new).stderr
    wait_until(lambda: old_worker.log.count("is left to workers with other code") == 10)
    old_worker.stop()
    assert not journal.entries("ran")

    cluster.worker(concurrency=1, env=new)
    wait_until(lambda: TaskRun.objects.count() == 10)
    assert set(TaskRun.objects.values_list("status", "attempt")) == {("succeeded", 1)}
    assert len(journal.entries("ran")) == 10


@pytest.mark.parametrize(
    ("data", "why"), [({"a": 1, "c": 2}, "has no argument 'c'"), ({"b": 1}, "needs the argument 'a'")]
)
def test_a_call_that_no_worker_can_take_fails_on_record_after_the_grace(data, why):
    handle = TaskHandle(WorkerTask.objects.create(type=add.type, data=data).id)
    with pytest.raises(TaskFailed, match=why):
        testing.run_due()
    assert (handle.status, handle.run) == ("scheduled", None)

    passed = timedelta(minutes=10)
    FutureTask.objects.update(
        execution_time=F("execution_time") - passed, unknown_since=F("unknown_since") - passed
    )
    inline.run_due()

    with pytest.raises(TaskFailed, match=f"within 600 seconds: .*{why}"):
        handle.wait(0)


def test_a_decorator_may_take_what_the_signature_does_not_show():
    attempts.celery_greet.delay("Hello")
    attempts.django_greet.enqueue("Hello")

    assert [run.result for run in testing.run_due()] == ["Hello, Ada"] * 2


def test_a_type_error_that_no_other_version_explains_is_a_failure_at_once():
    attempts.type_error.enqueue()
    project_app().send_task(attempts.write_once.name, kwargs={"lable": "x"})

    runs = testing.run_due(allow_failures=True)

    assert [(run.final, run.error.partition(":")[0]) for run in runs] == [(True, "TypeError")] * 2
