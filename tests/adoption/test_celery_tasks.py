"""A project's `@shared_task` functions, run by Belfry without an edit."""

from datetime import UTC, datetime, timedelta
from decimal import Decimal
from io import StringIO
from uuid import UUID

import pytest
from celery import current_app
from celery.app.routes import MapRoute
from django.contrib.auth.models import Group
from django.core.management import call_command
from django.utils import timezone
from django_celery_beat.models import PeriodicTask

from tasks_app import (
    InvalidInput,
    LimitReached,
    Task,
    TaskFailed,
    TaskHandle,
    WrongState,
    jobs,
    scheduler_db,
    testing,
)
from tasks_app.celery.routes import route
from tasks_app.celery.tasks import CeleryTaskType
from tasks_app.core import registry
from tasks_app.models import FutureTask, TaskRun, Worker, WorkerTask
from tests.sample import adopted
from tests.sample.basics import add
from tests.support import journal
from tests.support.waiting import wait_until

RICH = {"at": datetime(2027, 3, 1, 9, tzinfo=UTC), "sum": Decimal("1.10"), "ids": [UUID(int=7)]}


def durable(celery_task):
    return Task.named(celery_task.name)


def statuses(handle):
    return list(TaskRun.objects.filter(task_id=handle.id).order_by("id").values_list("status", flat=True))


def test_datetimes_decimals_and_uuids_arrive_as_they_were(run_due):
    handle = durable(adopted.reprs).enqueue(1, RICH["sum"], **RICH)
    jobs.define("rich", steps=[jobs.Call(adopted.reprs, **RICH)])
    jobs.run("rich")
    run_due()

    assert handle.wait(0) == [repr((1, RICH["sum"])), repr(RICH)]
    assert TaskRun.objects.get(owner_kind="job").result == ["()", repr(RICH)]


def test_a_handle_gives_the_same_result_as_celery(run_due):
    result = adopted.give_back.delay(RICH)
    run_due()

    assert TaskHandle.of(result).wait(0) == result.get(timeout=0) == RICH


@pytest.mark.once
def test_schedule_task_takes_a_celery_task(run_due):
    call_command("schedule_task", adopted.double.name, "--data", '{"amount": 21}')
    run_due()

    assert TaskRun.objects.values_list("type", "result").get() == (adopted.double.name, 42)


@pytest.mark.once
def test_calls_are_checked_and_limited(db):
    with pytest.raises(InvalidInput, match="has no argument 'amonut'"):
        durable(adopted.double).enqueue(amonut=1)
    with pytest.raises(InvalidInput, match="cannot serialize the argument 'amount'"):
        durable(adopted.double).enqueue(object())
    alone = durable(adopted.double).using(maximum_parallel_instances=1)
    alone.enqueue(1)
    with pytest.raises(LimitReached):
        alone.enqueue(2)
    assert not [name for name in registry.names() if name.startswith("celery.")]


@pytest.mark.once
def test_a_result_that_is_not_json_is_no_failure(run_due):
    handle = durable(adopted.give_a_model).using(atomic=True).enqueue("staff")
    run_due()

    assert (handle.status, handle.run.result) == ("succeeded", {"__repr__": "<Group: staff>"})
    with pytest.raises(WrongState, match=r"its result was not stored\. It is not JSON"):
        handle.wait(0)
    assert Group.objects.count() == 1


@pytest.mark.once
def test_a_bound_task_has_its_request(run_due):
    first, second = durable(adopted.describe_request).enqueue_many([{}, {}])
    run_due()

    seen = first.wait(0)
    assert (seen["directly"], seen["current"]) == (False, adopted.describe_request.name)
    assert UUID(seen["id"]) != UUID(second.wait(0)["id"])


@pytest.mark.once
@pytest.mark.parametrize("quietly", [False, True])
@pytest.mark.needs("celery>=5.7")  # Before, `retry(args=...)` clashes with arguments that came by name.
def test_retry_keeps_the_task_and_takes_new_arguments(run_due, quietly):
    handle = durable(adopted.count_down).enqueue(2, quietly=quietly)
    run_due()

    assert handle.wait(0) == "lift-off"
    assert statuses(handle) == ["postponed" if quietly else "failed"] * 2 + ["succeeded"]
    assert [(each.left, each.retries) for each in journal.entries("count")] == [(2, 0), (1, 1), (0, 2)]
    assert len({each.id for each in journal.entries("count")}) == 1


@pytest.mark.once
@pytest.mark.needs("celery>=5.7")  # Before, `retry(args=...)` clashes with arguments that came by name.
def test_max_retries_ends_with_the_given_error(run_due):
    handle = durable(adopted.count_down).enqueue(9)
    run_due()

    assert statuses(handle) == ["failed", "failed", "failed"]
    assert handle.run.error == "KeyError: 'not yet'"


@pytest.mark.once
@pytest.mark.parametrize("by_eta", [False, True])
def test_a_retry_waits_in_the_database(run_due, by_eta):
    handle = durable(adopted.come_back_in_an_hour).enqueue(by_eta)
    run_due()

    wait = FutureTask.objects.get(id=handle.id).execution_time - timezone.now()
    assert timedelta(minutes=57) < wait <= timedelta(hours=1)


@pytest.mark.once
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ((2,), ["failed", "failed", "succeeded"]),
        ((3,), ["failed", "failed", "failed"]),
        ((1, "ValueError"), ["failed"]),
    ],
)
def test_autoretry_for(run_due, arguments, expected):
    handle = durable(adopted.flaky).enqueue(*arguments)
    run_due()

    assert statuses(handle) == expected


@pytest.mark.once
@pytest.mark.parametrize(
    ("how", "expected"), [("ignore", "succeeded"), ("requeue", "postponed"), ("reject", "failed")]
)
def test_ignore_and_reject(run_due, how, expected):
    handle = durable(adopted.steer).enqueue(how)
    run_due()

    assert statuses(handle)[0] == expected


@pytest.mark.once
@pytest.mark.parametrize("ending", ["success", "failure"])
def test_hooks_and_signals_fire_as_under_celery(run_due, ending):
    durable(adopted.hooked).enqueue(succeed=ending == "success")
    run_due()

    assert [entry.name for entry in journal.entries("hook")] == [
        *("task_prerun", "before_start", "on_retry", "task_retry", "task_postrun"),
        *("task_prerun", "before_start", f"on_{ending}", f"task_{ending}", "task_postrun"),
    ]


def test_routes_choose_the_queue_and_the_priority(db, backend, monkeypatch):
    def by_first_argument(name, args, *_, **__):
        if name != adopted.reprs.name:
            return None
        [region] = args
        return {"queue": region}

    by_pattern = MapRoute({"*.double": {"queue": "sums", "priority": 3}})
    monkeypatch.setattr(current_app.amqp.router, "routes", [by_first_argument, by_pattern])
    monkeypatch.setattr(adopted.flaky, "queue", "reports", raising=False)

    routed = CeleryTaskType(adopted.double).options
    assert (routed.queue, routed.priority) == ("sums", -3 if backend.redis else 3)
    assert CeleryTaskType(adopted.flaky).options.queue == "reports"
    assert CeleryTaskType(adopted.note).options.queue == "default"
    assert route(adopted.reprs, ["north"], {})["queue"] == "north"
    assert route(adopted.reprs, ["north"], {}, exchange="elsewhere") is None


@pytest.mark.once
@pytest.mark.parametrize("pick", [lambda args, kwargs: args[0], lambda args, kwargs: kwargs["event"]])
def test_a_router_sees_the_arguments_of_every_call(db, monkeypatch, pick):
    def router(name, args, kwargs, *_, **__):
        return {"queue": pick(args, kwargs).lower()}

    monkeypatch.setattr(current_app.amqp.router, "routes", [router])
    note = durable(adopted.note)

    note.enqueue("A")
    note.enqueue_many({"event": event} for event in "BBC")
    note.using(queue="default").using(priority=1).enqueue("D")
    scheduler_db.task_add(note.type, {"event": "E"})
    call_command("schedule_task", note.type, "--data", '{"event": "F"}', stdout=(said := StringIO()))
    jobs.run(jobs.define("routed", steps=[jobs.Call(adopted.note, event="J")]))
    with pytest.raises(InvalidInput, match=r"router cannot place this call.*AttributeError"):
        note.enqueue_many([{"event": "G"}, {"event": 7}])

    queues = WorkerTask.objects.order_by("id").values_list("queue", flat=True)
    assert list(queues) == ["a", "b", "b", "c", "default", "e", "f", "j"]
    assert "on the queue 'f'" in said.getvalue()


@pytest.mark.once
def test_a_route_to_an_exchange_needs_a_queue(db, monkeypatch):
    monkeypatch.setattr(current_app.amqp.router, "routes", [MapRoute({"*": {"exchange": "elsewhere"}})])
    with pytest.raises(InvalidInput, match="to an exchange"):
        durable(adopted.note).enqueue("a")
    assert durable(adopted.note).using(queue="here").enqueue("a").status == "waiting"


@pytest.mark.once
def test_a_route_that_names_no_destination_keeps_the_default_queue(db, monkeypatch):
    monkeypatch.setattr(current_app.amqp.router, "routes", [MapRoute({"*": {"priority": 3}})])
    durable(adopted.note).enqueue("a")
    task = WorkerTask.objects.get()
    assert (task.queue, abs(task.priority)) == ("default", 3)


def test_a_rate_limit_spaces_the_starts_at_no_cost_in_attempts(db):
    durable(adopted.call_the_bank).enqueue_many([{}] * 4)

    results = [testing.run_due(after=timedelta(hours=hours)) for hours in (0, 0.9, 0.2, 10, 1.1, 1.1)]

    assert [[run.result for run in runs] for runs in results] == [[0], [], [0], [0], [0], []]
    assert TaskRun.objects.count() == 4


@pytest.mark.once
def test_a_job_s_step_repeats_after_a_crash_only_with_acks_late(db):
    for task in (adopted.die_once, adopted.die_once_acking_late):
        jobs.define(task.__name__, steps=[jobs.Call(task)])
        jobs.run(task.__name__)

    on_crash = {task.name: task.options.get("on_crash", "rerun") for task in WorkerTask.objects.all()}
    assert on_crash == {"die_once": "fail", "die_once_acking_late": "rerun"}


@pytest.mark.once
def test_time_limits_crashes_and_routes_on_a_real_worker(cluster):
    PeriodicTask.objects.bulk_create(
        PeriodicTask(name=queue, task=task, queue=queue, enabled=False)
        for queue, task in {"scans": adopted.note.name, "sums": add.type}.items()
    )
    # A soft limit is long, because a task that has not begun by then cannot catch it.
    cluster.worker(concurrency=3, args=["--time-limit=7", "--soft-time-limit=4"])
    past_the_soft_limit = durable(adopted.linger).enqueue(stubborn=False)
    past_the_hard_limit = durable(adopted.linger).enqueue(stubborn=True)
    replaced = durable(adopted.delegate).enqueue("stand-in")
    routed_away = durable(adopted.render).enqueue()
    soft, hard, early, late = (
        durable(task).enqueue()
        for task in (
            adopted.tidy_up_in_time,
            adopted.overstay,
            adopted.die_once,
            adopted.die_once_acking_late,
        )
    )
    atomic = durable(adopted.give_a_model).using(atomic=True).enqueue("staff")

    assert soft.wait(60) == "tidied up"
    with pytest.raises(TaskFailed, match=r"Timed out after 0\.2 s"):
        hard.wait(60)
    with pytest.raises(TaskFailed, match="Worker lost"):
        early.wait(60)
    assert late.wait(60) == "survived"
    assert (len(journal.entries("die")), len(journal.entries("die late"))) == (1, 2)
    with pytest.raises(WrongState, match="has succeeded"):
        atomic.wait(60)
    assert atomic.run.result == {"__repr__": "<Group: staff>"}
    assert past_the_soft_limit.wait(60) == "tidied up"
    with pytest.raises(TaskFailed, match="Timed out after 7 s"):
        past_the_hard_limit.wait(60)
    with pytest.raises(WrongState, match="replaced itself"):
        replaced.wait(60)
    journal.wait_for("stand-in")
    assert routed_away.status == "waiting"
    assert wait_until(Worker.objects.first).excluded_queues == ["gpu", "scans"]
