"""How an attempt ends when its body cannot begin, and when an atomic task goes on by `Retry`."""

from contextlib import ExitStack, suppress

import pytest
from django.contrib.auth.models import Group
from django.db import connection

from tasks_app import current_task, signals
from tasks_app.models import TaskRun
from tasks_app.testing import run_due
from tasks_app.workflows import Step, Workflow
from tests.sample import attempts
from tests.sample.basics import add, create_group
from tests.sample.django_api import total
from tests.support import journal
from tests.support.waiting import wait_until

pytestmark = pytest.mark.django_db(transaction=True)


def groups():
    return sorted(Group.objects.values_list("name", flat=True))


def statuses():
    return list(TaskRun.objects.order_by("id").values_list("status", flat=True))


@pytest.mark.postgres
def test_tasks_that_get_no_connection_wait_for_one_and_leave_no_record_of_that(cluster):
    worker = cluster.worker(concurrency=1)
    add.enqueue(1).wait(60)

    with ExitStack() as other_clients:
        with suppress(connection.Database.OperationalError):
            while True:
                other_clients.enter_context(cluster.postgres.session())
        attempts.write_once.delay("once")
        create_group.enqueue("rerun")
        total.enqueue(1)
        for task_type in attempts.write_once.name, create_group.type, total.module_path:
            worker.wait_for_log(f"Task {task_type} #")

    wait_until(lambda: TaskRun.objects.filter(final=True).count() >= 4)
    assert worker.log.count("has to wait for the database") >= 3
    assert list(TaskRun.objects.values_list("status", "attempt")) == [("succeeded", 1)] * 4
    assert (Group.objects.count(), len(journal.entries("total"))) == (2, 1)


def page_of_a_flow(flow):
    attempts.write_a_page(flow.options.get("after", 0))


paged_flow = Workflow("paged", [Step(page_of_a_flow, atomic=True)])


@pytest.mark.parametrize(
    "start",
    [attempts.paged.enqueue, attempts.paged_later.enqueue, attempts.celery_paged.delay, paged_flow.start],
    ids=["task", "coroutine", "Celery", "step"],
)
def test_an_atomic_task_commits_its_writes_with_the_new_arguments_of_its_retry(start):
    start()

    run_due()

    assert groups() == ["page 0", "page 1", "page 2"]
    assert statuses()[:3] == ["postponed", "postponed", "succeeded"]


@pytest.mark.parametrize(
    ("start", "kept"),
    [
        (lambda: attempts.paged.enqueue(counts=True), ["page 1", "page 2"]),
        (attempts.put_off.enqueue, ["attempt 2"]),
        (attempts.celery_retried.delay, ["page 1"]),
    ],
    ids=["it counts", "it has no data", "it is Celery's"],
)
def test_any_other_retry_rolls_back(start, kept):
    start()

    run_due()

    assert groups() == kept


def test_a_cancel_that_drops_the_new_arguments_drops_the_writes_too():
    handle = attempts.paged.enqueue(cancels_itself=True)

    run_due()

    assert (handle.status, groups()) == ("cancelled", [])


def test_a_receiver_of_the_start_knows_its_task_and_cannot_break_its_transaction():
    def receive(**_):
        journal.note("started", id=current_task().id)
        Group.objects.bulk_create([Group(name="twin"), Group(name="twin")])

    signals.task_started.connect(receive)
    handle = create_group.enqueue("kept")
    try:
        run_due()
    finally:
        signals.task_started.disconnect(receive)

    assert (handle.status, Group.objects.count()) == ("succeeded", 1)
    assert [entry.id for entry in journal.entries("started")] == [handle.id]
