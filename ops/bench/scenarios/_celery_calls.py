"""The operations that the scenario `celery_calls` times. "All" means as many as the size."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from celery import chain, chord, group
from django.db import transaction

from scheduler_project import celery_app as app
from tasks_app import TaskHandle
from tasks_app.models import FutureTask, WorkerTask

from ..sizes import milliseconds, on_each
from ._rows import add_history

Timings = Iterator[tuple[str, float]]

REPEATS = 9
PATIENCE = 120
DAY = 86_400


@app.task
def double(number: int) -> int:
    return 2 * number


@app.task
def total(numbers: list[int]) -> int:
    return sum(numbers)


@app.task(bind=True)
def reporting(self: Any, number: int) -> int:
    self.update_state(state="PROGRESS", meta={"done": number})
    return number


@app.task(bind=True)
def flaky(self: Any, number: int) -> int:
    if not self.request.retries:
        raise self.retry(countdown=0)
    return number


def time_calls(size: int) -> Timings:
    """With no worker."""
    add_history(20 * size)
    sent = []
    yield "send a group of all", milliseconds(lambda: sent.append(_group(double, size).delay()))
    later = _group(double, size).set(countdown=DAY)
    yield "send a group of all, for later", milliseconds(lambda: sent.append(later.delay()))
    yield "send a chord of all", milliseconds(chord(_group(double, size), total.s()).delay)
    stamped = _group(double, size)
    stamped.stamp(customer="ada")
    yield "send a group of all, stamped", milliseconds(stamped.delay)
    yield "send a chain of five", milliseconds(lambda: _chain(5).delay(), REPEATS)
    yield "delay", on_each(double.delay, range(REPEATS))
    yield "delay in a transaction", on_each(transaction.atomic(double.delay), range(REPEATS))
    yield "apply_async for later", milliseconds(partial(double.apply_async, (1,), countdown=DAY), REPEATS)
    yield "send_task", milliseconds(partial(app.send_task, double.name, [1]), REPEATS)
    results = [double.delay(number) for number in range(REPEATS)]
    yield "AsyncResult.state", on_each(lambda result: result.state, results)
    yield "TaskHandle.of", on_each(TaskHandle.of, results)
    yield "GroupResult.completed_count", milliseconds(sent[0].completed_count)
    yield "GroupResult.save", milliseconds(sent[0].save)
    yield "GroupResult.restore", milliseconds(partial(app.GroupResult.restore, sent[0].id))
    yield "revoke", on_each(lambda result: result.revoke(), results)
    yield "revoke all", milliseconds(sent[0].revoke)
    by_stamp = app.control.revoke_by_stamped_headers
    yield "revoke by a stamp that none has", milliseconds(partial(by_stamp, {"customer": "bob"}))
    yield "revoke all by their stamp", milliseconds(partial(by_stamp, {"customer": "ada"}))
    yield "purge twice as many", milliseconds(app.control.purge)
    if FutureTask.objects.exists() or WorkerTask.objects.filter(type=double.name).exists():
        raise RuntimeError("The purge has left calls.")


def time_runs(size: int) -> Timings:
    """With a worker, from the call to its result."""
    _expect(double.delay(1).get, 2)
    few, numbers = max(size // 10, 2), range(size)
    doubled = [2 * number for number in numbers]
    in_tens = group(chord(_group(double, 10), total.s()) for _ in range(few // 2))
    canvases = {
        "a group of all": (_group(double, size), doubled),
        "a chord of all": (chord(_group(double, size), total.s()), sum(doubled)),
        "half in chords of ten": (in_tens, [90] * (few // 2)),
        "a starmap of all": (double.starmap(zip(numbers)), doubled),
        "a chain of a hundredth": (_chain(few // 10 + 2), 0),
        "a tenth that retry once": (_group(flaky, few), [*range(few)]),
        "a tenth that update their state": (_group(reporting, few), [*range(few)]),
    }
    for name, (canvas, expected) in canvases.items():
        yield f"run {name}", milliseconds(partial(_expect, lambda **w: canvas.delay().get(**w), expected))  # noqa: B023
    yield "delay and get", on_each(lambda n: _expect(double.delay(n).get, 2 * n), range(REPEATS))
    done = _group(double, few).delay()
    done.get(PATIENCE)
    yield "forget a tenth", milliseconds(done.forget)
    waiting = _group(double, size).set(countdown=DAY).delay()
    inspect = app.control.inspect(limit=1, timeout=PATIENCE)
    for question in inspect.active, inspect.reserved, inspect.scheduled, inspect.stats:
        yield f"inspect {question.__name__}", milliseconds(question, 3)
    yield "inspect query_task", milliseconds(partial(inspect.query_task, waiting[0].id), 3)


def _group(task: Any, count: int) -> Any:
    return group([task.s(number) for number in range(count)])


def _chain(links: int) -> Any:
    return chain(double.s(0), *[double.s() for _ in range(links - 1)])


def _expect(get: Callable[..., object], expected: object) -> None:
    if (found := get(timeout=PATIENCE)) != expected:
        raise RuntimeError(f"Expected {expected!r:.200}, and got {found!r:.200}.")
