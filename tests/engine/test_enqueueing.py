from datetime import datetime, timedelta
from decimal import Decimal
from functools import reduce

import pytest
from django.db import transaction
from django.db.models.functions import Now

from tasks_app import InvalidInput, Task, TaskHandle, signals, task
from tasks_app.engine.enqueueing.enqueue import enqueue_all
from tasks_app.models import FutureTask, Worker, WorkerTask
from tasks_app.testing import enqueued
from tasks_app.worker.inline import run_due
from tests.sample import basics
from tests.support.statements import round_trips


def nested(depth):
    return reduce(lambda inner, _: [inner], range(depth), 0)


REFUSED = {
    "has no argument 'bb'. Did you mean 'b'": lambda: basics.add.enqueue(1, bb=2),
    "needs the argument 'a'": lambda: basics.add.enqueue(b=2),
    "at most 2 arguments": lambda: basics.add.enqueue(1, 2, 3),
    "the argument 'a' twice": lambda: basics.add.enqueue(1, a=2),
    "'value' is of type tuple": lambda: basics.echo.enqueue((1, 2)),
    "'value' is of type Decimal": lambda: basics.echo.enqueue(Decimal(1)),
    r"'value'\[0\] is nan": lambda: basics.echo.enqueue([float("nan")]),
    "keys must be text": lambda: basics.echo.enqueue({1: 2}),
    "lone surrogate": lambda: basics.echo.enqueue("\ud800"),
    "the limit is 1,048,576": lambda: basics.echo.enqueue("x" * 2**20),
    "more than 100 levels": lambda: basics.echo.enqueue(nested(5000)),
    "has no argument 'c'": lambda: basics.add.enqueue_many([{"a": 1}, {"c": 1}]),
    "has no time zone": lambda: basics.add.using(run_after=datetime(2030, 1, 1)),  # noqa: DTZ001
    "Did you mean 'attempts'": lambda: basics.add.using(atempts=2),
    "attempts cannot be 0": lambda: basics.add.using(attempts=0),
    "a space or a comma": lambda: basics.add.using(queue="a,b"),
    "Did you mean 'tests.sample.basics.add'": lambda: Task.named("tests.sample.basic.add"),
    "a whole number, not 'latest'": lambda: TaskHandle("latest"),
    r"@task\(type=": lambda: task(name="celery.style"),
}


@pytest.mark.once
def test_bad_input_is_named_and_nothing_is_stored(db):
    for message, attempt in REFUSED.items():
        with pytest.raises(InvalidInput, match=message):
            attempt()
    assert not WorkerTask.objects.exists()
    assert not FutureTask.objects.exists()


def test_values_come_back_the_same(transactional_db):
    values = [
        "nul \0",
        "%s %(x)s ' \" \\",
        "日本語 🔔",
        2**80,
        -0.1,
        1e300,
        {"b": 1, "a": [None, True]},
        nested(90),
    ]
    singly = [basics.echo.enqueue(value) for value in values]
    together = basics.echo.enqueue_many({"value": value} for value in values)
    run_due()
    assert [handle.wait(0) for handle in [*singly, *together]] == values * 2


def test_an_id_that_comes_back_as_text_finds_its_task(db):
    handle = TaskHandle(str(basics.echo.enqueue().id))
    assert handle.cancel()
    assert handle.status == "cancelled"


def test_tasks_for_later_share_their_ids_with_due_ones(transactional_db):
    later = basics.echo.using(run_after=timedelta(hours=1))
    handles = [later.enqueue(), basics.echo.enqueue(), *later.enqueue_many([{}] * 3), basics.echo.enqueue()]
    assert [handle.id - handles[0].id for handle in handles] == [0, 1, 2, 3, 4, 5]
    assert FutureTask.objects.filter(execution_time__gt=Now() + timedelta(minutes=59)).count() == 4


def test_unlike_tasks_are_stored_in_a_few_round_trips_whenever_they_are_due(db):
    kinds = [basics.echo, *(basics.echo.using(run_after=hours * 3600) for hours in (1, 2))]
    kinds.append(kinds[1].using(ordered="{value}"))
    with round_trips(at_most=3):
        ids = enqueue_all([kinds[n % 4].call_for({"value": n}) for n in range(40)])

    due, later = WorkerTask.objects.in_bulk(), FutureTask.objects.in_bulk()
    assert [(due | later)[pk].data["value"] for pk in ids] == [*range(40)]
    assert {*due} == {*ids[::4]}
    assert later[ids[2]].execution_time - later[ids[1]].execution_time == timedelta(hours=1)
    assert {pk for pk in later if later[pk].order_key} == {*ids[3::4]}


@pytest.mark.parametrize("run_after", [None, timedelta(hours=1)])
def test_a_task_follows_a_transaction_that_is_managed_by_hand(transactional_db, run_after):
    announced = []

    def note(task_id, **_):
        announced.append(task_id)

    signals.task_enqueued.connect(note)
    transaction.set_autocommit(False)
    try:
        basics.echo.using(run_after=run_after).enqueue("dropped")
        transaction.rollback()
        kept = basics.echo.using(run_after=run_after).enqueue("kept")
        assert not announced
        transaction.commit()
    finally:
        transaction.set_autocommit(True)
        signals.task_enqueued.disconnect(note)
    assert [each.arguments for each in enqueued()] == [{"value": "kept"}]
    assert announced == [kept.id]


@pytest.mark.once
def test_a_script_that_forgets_the_set_up_is_shown_the_line(cluster):
    script = "from tasks_app import task"
    forgotten = cluster.python(script, env={"DJANGO_SETTINGS_MODULE": None}, fresh=True)
    assert forgotten.returncode != 0
    assert "import scheduler_project.setup" in forgotten.stderr.splitlines()[-1]


def test_only_a_jobqueue_s_queue_is_served_together_with_its_priorities():
    assert not Worker(queues=["reports"]).serves("reports.low")
    assert Worker(excluded_queues=["reports"]).serves("reports.low")
    queues = ["workflow", "workflow.high", "workflow.low", "workflow.other"]
    assert list(filter(Worker(queues=["workflow"]).serves, queues)) == queues[:3]
    assert list(filter(Worker(queues=["workflow.high"]).serves, queues)) == ["workflow.high"]
    assert list(filter(Worker(excluded_queues=["workflow"]).serves, queues)) == ["workflow.other"]


@pytest.mark.once
@pytest.mark.parametrize(
    ("name", "complaint"),
    [("apply_async", r"Celery's. Write task.using\("), ("si", "@shared_task"), ("enque", r"no 'enque'\.$")],
)
def test_celerys_methods_say_what_takes_their_place(name, complaint):
    with pytest.raises(AttributeError, match=complaint):
        getattr(basics.add, name)
