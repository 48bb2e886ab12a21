"""Belfry as the backend of Django's Tasks API."""

import gc
import sys
from datetime import timedelta
from types import ModuleType

import pytest
from asgiref.sync import async_to_sync
from django.db import transaction
from django.utils import timezone

from tasks_app import Task, TaskFailed, TaskHandle, testing
from tasks_app.core import registry
from tasks_app.models import FutureTask, WorkerTask
from tests.sample.basics import add
from tests.sample.django_api import (
    OutOfStock,
    api,
    exceptions,
    invert,
    linger,
    meet,
    own_state,
    sell,
    signals,
    total,
    total_later,
    visitor,
)
from tests.support import journal

Status = api.TaskResultStatus


def test_a_result_follows_its_task(run_due):
    result = total.using(queue_name="sums", priority=7).enqueue(1, b=2)
    result.refresh()
    assert (result.status, result.attempts, result.started_at) == (Status.READY, 0, None)

    run_due()
    found = total.get_result(result.id)
    assert (found.status, found.return_value) == (Status.SUCCESSFUL, {"total": [3, "units"]})
    assert (found.args, found.kwargs, found.attempts, found.errors) == ([1], {"b": 2}, 1, [])
    assert (found.task.queue_name, found.task.priority) == ("sums", 7)
    assert found.enqueued_at <= found.finished_at
    assert found.started_at == found.last_attempted_at is not None


@pytest.mark.once
def test_priority_and_deferral(run_due):
    tomorrow = timezone.now() + timedelta(days=1)
    deferred = total.using(run_after=tomorrow, priority=100).enqueue(100)
    for priority in (0, -5, 5):
        total.using(priority=priority).enqueue(priority)
    run_due()

    assert [entry.a for entry in journal.entries("total")] == [5, 0, -5]
    assert FutureTask.objects.get().execution_time == tomorrow
    found = total.get_result(deferred.id)
    assert (found.status, found.task.run_after) == (Status.READY, tomorrow)


@pytest.mark.once
@pytest.mark.parametrize("error", [OutOfStock, ValueError])
def test_each_failed_attempt_is_an_error(run_due, error):
    result = sell.enqueue(builtin=error is ValueError)
    run_due()
    result.refresh()

    assert (result.status, result.attempts, result.backend) == (Status.FAILED, 2, "patient")
    assert [each.exception_class for each in result.errors] == [error, error]
    assert "in sell" in result.errors[0].traceback


@pytest.mark.once
def test_using_another_backend_takes_its_options(run_due):
    hasty, kept_out = sell.using(backend="default").enqueue(), sell.using(backend="idle").enqueue()
    patient = total.using(backend="patient").enqueue(1, None)
    assert WorkerTask.objects.count() == 2
    run_due()

    for result in (hasty, patient):
        result.refresh()
    assert [(each.backend, each.attempts) for each in (hasty, patient)] == [("default", 1), ("patient", 2)]
    assert kept_out.status == Status.READY


@pytest.mark.once
def test_a_cancelled_task_has_failed(db):
    result = total.enqueue(1)
    TaskHandle(int(result.id)).cancel()
    result.refresh()

    assert (result.status, result.errors[0].exception_class) == (Status.FAILED, TaskFailed)


@pytest.mark.once
def test_context_coroutines_and_belfry_s_own_faces(run_due):
    stateful = own_state.enqueue("a")
    awaited = async_to_sync(total_later.aenqueue)(1, 2)
    by_name = Task.named(own_state.module_path).enqueue(label="b")
    run_due()

    assert own_state.get_result(stateful.id).return_value == ["a", 1, stateful.id, "RUNNING"]
    assert async_to_sync(total_later.aget_result)(awaited.id).return_value == 3
    assert by_name.wait(0)[0] == "b"


@pytest.mark.once
def test_signals_and_a_rollback(run_due):
    heard = []

    def hear(signal, task_result, **_):
        heard.append((signal, task_result.task.name, task_result.status))

    every = (signals.task_enqueued, signals.task_started, signals.task_finished)
    for signal in every:
        signal.connect(hear)
    with transaction.atomic():
        total.enqueue(0)
        transaction.set_rollback(True)
    assert not WorkerTask.objects.exists()
    total.enqueue(1)
    run_due()
    assert heard == [
        (signal, "total", s) for signal, s in zip(every, ("READY", "RUNNING", "SUCCESSFUL"), strict=True)
    ]

    sell.enqueue()
    run_due()
    assert [status for signal, _, status in heard[3:] if signal is signals.task_finished] == ["FAILED"]

    meet.enqueue(0)
    run_due()
    assert heard[-1] == (signals.task_finished, "meet", "FAILED")

    heard.clear()
    linger.enqueue()
    run_due()
    assert [status for _, _, status in heard] == ["READY", "RUNNING", "RUNNING", "SUCCESSFUL"]


@pytest.mark.once
def test_the_assertions_see_arguments_however_they_were_given(db):
    total.enqueue(1, b=2)

    assert testing.assert_enqueued(total.module_path, 1, 2).arguments == {"a": 1, "b": 2}
    testing.assert_not_enqueued(total.module_path, 1)


@pytest.mark.once
def test_what_is_not_a_result(db):
    for result_id in ("12345678", "abc", "9" * 30, "", str(add.enqueue(1).id)):
        with pytest.raises(exceptions.TaskResultDoesNotExist):
            api.default_task_backend.get_result(result_id)
    with pytest.raises(TypeError):
        total.enqueue(timezone.now())


@pytest.mark.postgres
def test_on_a_real_worker(cluster):
    cluster.worker(concurrency=1)
    result = own_state.enqueue("far")
    TaskHandle(int(result.id)).wait(60)
    result.refresh()

    assert result.return_value == ["far", 1, result.id, "RUNNING"]
    assert result.worker_ids[0].startswith("worker0@test")
    assert TaskHandle(int(visitor.using(backend="default").enqueue().id)).wait(60) == "from another backend"

    together = [meet.enqueue(2) for _ in range(3)]
    assert [TaskHandle(int(each.id)).wait(60) for each in together] == [1.5] * 3


@pytest.mark.once
def test_keys_that_are_not_text_become_text(run_due):
    result = invert.enqueue({1: 2})
    run_due()

    assert invert.get_result(result.id).return_value == {"2": "1"}


def test_tasks_are_looked_for_while_modules_are_being_imported(monkeypatch):
    """On Python 3.11 any allocation may collect garbage, and a finalizer lets an importing thread run."""

    def import_another(phase, info):
        name = f"late_{len(sys.modules)}"
        monkeypatch.setitem(sys.modules, name, ModuleType(name))

    for _ in range(5000):  # Python has 2,000 spare pairs, and takes those without collecting.
        import_another(None, None)
    usual = gc.get_threshold()
    gc.callbacks.append(import_another)
    gc.set_threshold(500)
    try:
        assert registry.lookup("shop.no_such_task") is None
    finally:
        gc.set_threshold(*usual)
        gc.callbacks.remove(import_another)
