"""The check that finds stored work which the code has moved away from."""

import inspect
import json
from datetime import date, timedelta

import pytest
from django.core.checks import run_checks
from django.db import connection
from django_celery_beat.models import IntervalSchedule, PeriodicTask

from tasks_app import Task, checks, jobs
from tasks_app.core import registry
from tasks_app.core.annotated import task_type_for
from tasks_app.models import WorkerTask
from tests.sample.adopted import plus, reprs
from tests.sample.basics import add, echo
from tests.sample.flows import patient

pytestmark = pytest.mark.django_db


def found():
    return [(each.id[-4:], each.msg) for each in run_checks(tags=["database"], databases=["default"])]


def row(name, task, *args, **kwargs):
    hourly, _ = IntervalSchedule.objects.get_or_create(every=1, period="hours")
    return PeriodicTask.objects.create(
        name=name, task=task, args=json.dumps(args), kwargs=json.dumps(kwargs), interval=hourly
    )


@pytest.fixture
def deploy(monkeypatch):
    """Give a task another function, or none."""

    def deploy(task, function):
        if function is None:
            monkeypatch.delitem(registry._types, task.type)
        elif isinstance(task, Task):
            monkeypatch.setitem(registry._types, task.type, task_type_for(task.type, function, task.options))
        else:
            known = registry.require(task.name)
            monkeypatch.setattr(known.task, "__header__", function)
            monkeypatch.setattr(known, "signature", inspect.signature(function))

    return deploy


def test_work_that_fits_is_silent():
    add.enqueue(1)
    plus.delay(1, b=2)
    plus.apply_async((date.today, 2), serializer="pickle")
    reprs.delay(1, 2, c=3)
    Task.named(plus.name).enqueue(1, 2)
    patient.start({})
    jobs.define("fine", steps=[jobs.Call(add, a=1), jobs.Call(plus, a=1, b=2), jobs.Shell("true")])
    row("own", add.type, 1, b=2)
    row("celery's", plus.name, 1, b=2)

    assert found() == []


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (None, "There is no task type 'tests.sample.basics.echo'"),
        (lambda text: None, "has no argument 'value'"),
        (lambda value, more: None, "needs the argument 'more'"),
    ],
)
def test_a_change_of_code_is_found_in_tasks_jobs_and_rows(deploy, function, reason):
    echo.enqueue("now")
    echo.using(run_after=timedelta(days=1)).enqueue("later")
    jobs.define("nightly", steps=[jobs.Call(add, a=1), jobs.Call(echo, value=1)])
    jobs.define("retired", steps=[jobs.Call(echo, value=1)], is_active=False)
    row("hourly", echo.type, value=1)
    deploy(echo, function)

    tasks, job, periodic = found()

    assert (tasks[0], tasks[1].startswith("2 waiting tasks")) == ("W003", True)
    assert (job[0], job[1].startswith("The job 'nightly'")) == ("W004", True)
    assert (periodic[0], periodic[1].startswith("The periodic task 'hourly'")) == ("W005", True)
    assert all(reason in message for _, message in (tasks, job, periodic))


@pytest.mark.quick_on_sqlite
def test_a_value_that_a_new_annotation_cannot_take(deploy):
    def dated(value: date):
        pass

    echo.enqueue("2027-01-31")
    misfit = echo.enqueue("soon")
    deploy(echo, dated)

    [(_, message)] = found()
    assert message.startswith(f"1 waiting task, such as #{misfit.id},")


@pytest.mark.quick_on_sqlite
def test_a_celery_call_keeps_its_positions_but_not_its_names(deploy):
    plus.delay(1, 2)
    by_name = plus.delay(1, b=2)
    row("by position", plus.name, 1, 2)
    row("by name", plus.name, 1, b=2)
    deploy(plus, lambda left, right: None)

    task, periodic = found()

    assert f"#{WorkerTask.objects.get(external_id=by_name.id).id}," in task[1]
    assert "'by name'" in periodic[1]


@pytest.mark.postgres
def test_it_reads_the_tables_of_an_earlier_release_or_none(deploy):
    echo.enqueue(1)
    deploy(echo, lambda text: None)
    with connection.cursor() as cursor:
        cursor.execute("ALTER TABLE tasks_app_workertask DROP COLUMN headers")
        assert len(found()) == 1
        cursor.execute("DROP TABLE tasks_app_workertask CASCADE")
        assert found() == []


@pytest.mark.once
def test_a_long_list_is_cut_and_damaged_rows_are_in_it():
    for number in range(checks.MOST_MISFITS + 2):
        PeriodicTask.objects.filter(pk=row(f"row {number}", add.type).pk).update(args="{")

    assert found()[checks.MOST_MISFITS :] == [("W005", "2 more cannot run on this code.")]
