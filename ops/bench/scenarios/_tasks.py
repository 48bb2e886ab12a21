"""Tasks of every kind that the engine treats differently, and the calls that time them."""

import time
from collections import Counter
from datetime import timedelta
from typing import Any

import scheduler_project.setup  # noqa: F401

# isort: split
from tasks_app import Task, current_task, task
from tasks_app.engine import control
from tasks_app.models import FutureTask, TaskRun, WorkerTask

from ..sizes import milliseconds

TOMORROW = timedelta(days=1)


@task
def echo(value: Any = None) -> Any:
    return value


@task
async def coroutine() -> None:
    pass


@task(attempts=2, backoff=0)
def flaky() -> None:
    if current_task().attempt == 1:
        raise ValueError("Not yet.")


@task
def doomed() -> None:
    raise ValueError("Never.")


def time_calls(size: int) -> dict[str, float]:
    """With no worker, beside so many waiting and future tasks."""
    later, limited = echo.using(run_after=TOMORROW), echo.using(maximum_parallel_instances=1)
    calls, names = [{"value": number} for number in range(size)], map(str, range(1000))
    timings = {
        "enqueue_many, all": milliseconds(lambda: echo.enqueue_many(calls)),
        "enqueue_many for later, all": milliseconds(lambda: later.enqueue_many(calls)),
    }
    handles = [echo.enqueue() for _ in range(20)]
    to_cancel, to_retry, large = iter(handles), iter(handles), "0123456789" * 100_000
    timings |= {
        "enqueue": milliseconds(echo.enqueue, 20),
        "enqueue for later": milliseconds(later.enqueue, 20),
        "enqueue under a limit": milliseconds(lambda: limited.using(name=next(names)).enqueue(), 20),
        "enqueue 1 MB": milliseconds(lambda: echo.enqueue(large), 5),
        "status": milliseconds(lambda: handles[0].status, 20),
        "cancel": milliseconds(lambda: next(to_cancel).cancel(), 20),
        "retry": milliseconds(lambda: next(to_retry).retry(), 20),
    }
    for label, model in ("cancel the waiting, all", WorkerTask), ("cancel the future, all", FutureTask):
        ids = list(model.objects.values_list("id", flat=True))
        timings[label] = milliseconds(lambda: control.cancel(ids))  # noqa: B023
    return timings


def time_runs(size: int) -> dict[str, float]:
    """With a worker, from the call that enqueues until the last task is on record."""
    echo.enqueue().wait(60)
    few = max(size // 10, 1)
    kinds: dict[str, tuple[Task[..., Any], int]] = {
        "run all": (echo, size),
        "run all, due in a moment": (echo.using(run_after=timedelta(milliseconds=1)), size),
        "run all, async": (coroutine, size),
        "run all, each failing once": (flaky, size),
        "run all, each failing for good": (doomed, size),
        "run a tenth, atomic": (echo.using(atomic=True), few),
        'run a tenth, on_crash="fail"': (echo.using(on_crash="fail"), few),
        "run a tenth, max_running=1": (echo.using(max_running=1), few),
    }
    timings = {label: _time_run(*kind) for label, kind in kinds.items()}
    return timings | {"enqueue and wait": milliseconds(lambda: echo.enqueue().wait(60), 20)}


def _time_run(kind: Task[..., Any], count: int) -> float:
    began = time.perf_counter()
    handles = kind.enqueue_many([{}] * count)
    runs = TaskRun.objects.filter(task_id__gte=handles[0].id)
    while handles[-1].status.is_live or runs.filter(final=True).count() < count:
        time.sleep(0.005)
    seconds = time.perf_counter() - began
    statuses = {flaky: ["failed", "succeeded"], doomed: ["failed"]}.get(kind, ["succeeded"])
    if (found := Counter(runs.values_list("status", flat=True))) != Counter(statuses * count):
        raise RuntimeError(f"{count:,} tasks of {kind.type} left these runs: {dict(found)}.")
    return seconds * 1000
