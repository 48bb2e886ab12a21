"""The operations that the scenario `features` times. "All" means as many as the size."""

import logging
import random
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial
from typing import Any

from django.utils import timezone

from tasks_app import Batch, Concurrency, Fail, Rate, current_task, jobs, task
from tasks_app.engine import control
from tasks_app.engine.gate import overrides, waking
from tasks_app.models import FutureTask, Job, JobRun, RunStatus, TaskBatch, TaskRun, WorkerTask
from tasks_app.observability.rollup import roll_up
from tasks_app.operations.monitoring import statistics
from tasks_app.operations.reading import limits
from tasks_app.schedules import After, Cron
from tasks_app.worker.inline import InlineWorker
from tasks_app.workflows import Flow, Step, Workflow

from ..sizes import milliseconds, on_each
from ._rows import add_history

Timings = Iterator[tuple[str, float]]

REPEATS = 9
PATIENCE = 120
CALENDARS = ("US", "DE-BY", "JP", "NYSE")

logger = logging.getLogger(__name__)


@task
def work(customer: int = 0, fails: bool = False) -> int:
    if fails:
        raise Fail("Refused.")
    return customer


@task(limits=[Concurrency(2, scope="partner")])
def call_partner(customer: int = 0) -> None:
    pass


@task
def add_member(customer: int) -> None:
    work.using(batch=current_task().batch).enqueue(customer)


@task
def close(batch_id: int) -> None:
    pass


@task
def report(count: int) -> None:
    for done in range(count):
        current_task().progress(done, count)


@task
def log(count: int) -> None:
    for number in range(count):
        logger.info("Sent invoice %s to c%s@example.org", number, number)


def fan_out(flow: Flow) -> None:
    flow.map(work, calls(flow.options["count"]))


def nap(flow: Flow) -> None:
    flow.sleep(flow.options.get("seconds", 0.001))


def go_on(flow: Flow) -> None:
    pass


def give_up(flow: Flow) -> None:
    raise Fail("Out of stock.")


mapping = Workflow("mapping", [fan_out, go_on])
sleeping = Workflow("sleeping", [nap, go_on])
undoing = Workflow("undoing", [*(Step(go_on, name=name, undo=go_on) for name in "abc"), give_up])

CONTROLLED = {
    "limits by key": work.using(
        limits=[Concurrency(2, key="{customer}"), Rate(10**5, "1m", key="{customer}")]
    ),
    "a shared limit": call_partner,
    "ordered": work.using(ordered="{customer}"),
    "fair": work.using(fair="{customer}"),
    "unique": work.using(unique="{customer}"),
    "debounced": work.using(unique="{customer}", debounce=0.05),
}


def calls(count: int) -> list[dict[str, Any]]:
    """A tenth as many customers. As in life, a few of them make many of the calls."""
    customers = range(1, count // 10 + 2)
    chosen = random.Random(0).choices(customers, [1 / rank for rank in customers], k=count)
    return [{"customer": customer} for customer in chosen]


def batch_of(members: list[dict[str, Any]], kind: Any = work) -> Batch:
    with Batch("billing", on_finish=close) as batch:
        kind.using(batch=batch).enqueue_many(members)
    return batch


def definitions(count: int, description: str = "") -> list[dict[str, Any]]:
    """Jobs as in a file. Every other one keeps clear of holidays, and the rest follow those."""
    return [
        {
            "name": f"filed-{n}",
            "description": description,
            "schedule": (After(f"filed-{n - 1}") if n % 2 else _working_days(n)).to_json(),
            "steps": [jobs.Call(work, customer=n).to_json()],
        }
        for n in range(count)
    ]


def hourly_job(name: str, slots: int) -> tuple[Job, Any, Any]:
    """A job, and the start and end of a period in which it has so many slots."""
    end = timezone.now().replace(minute=30) - timedelta(days=1)
    return jobs.define(name, schedule="@hourly", steps=[jobs.Call(work)]), end - timedelta(hours=slots), end


def time_calls(size: int) -> Timings:
    """With no worker."""
    add_history(20 * size)
    for timings in _flow_control, _batches, _calendar, _statistics:
        yield from timings(size)
        control.cancel(WorkerTask.objects.values_list("id", flat=True))


def _flow_control(size: int) -> Timings:
    for name, kind in CONTROLLED.items():
        yield f"{name}: enqueue all", milliseconds(partial(kind.enqueue_many, calls(size)))
        yield f"{name}: enqueue", on_each(kind.enqueue, range(REPEATS))


def _batches(size: int) -> Timings:
    def one_by_one() -> None:
        with Batch() as batch:
            for call in calls(size // 10):
                work.using(batch=batch).enqueue(**call)

    made = []
    yield "batch: start with all", milliseconds(lambda: made.append(batch_of(calls(size))))
    yield "batch: start with a tenth, one by one", milliseconds(one_by_one)
    yield "batch: start with ten", milliseconds(partial(batch_of, calls(10)), REPEATS)
    yield "batch: counts", milliseconds(lambda: made[0].counts, REPEATS)
    yield "batch: cancel all", milliseconds(made[0].cancel)
    yield "batch: retry all", milliseconds(partial(made[0].retry_failed, cancelled=True))
    made[0].cancel()


def _calendar(size: int) -> Timings:
    few, steps = max(size // 10, 2), [jobs.Call(work)]
    yield "load a tenth as many jobs", milliseconds(partial(jobs.load, definitions(few)))
    yield "load them unchanged", milliseconds(partial(jobs.load, definitions(few)))
    yield (
        "load them changed, as a dry run",
        milliseconds(partial(jobs.load, definitions(few, "New."), dry_run=True)),
    )
    yield "export them", milliseconds(lambda: jobs.export(Job.objects.select_related("tenant")))
    for name, schedule in ("with holidays", _working_days(1)), ("that follows another", After("filed-0")):
        names = [f"{name} {n}" for n in range(REPEATS)]
        yield f"define a job {name}", on_each(partial(jobs.define, schedule=schedule, steps=steps), names)
    yield (
        "a year's slots with holidays",
        milliseconds(partial(_working_days(2).upcoming, timezone.now(), 250)),
    )
    period, made = hourly_job("cancelled", size), []
    yield "backfill: preview all", milliseconds(partial(jobs.backfill, *period, dry_run=True))
    jobs.define("slow", schedule=After("cancelled"), steps=steps, options={"queue": "unserved"})
    yield "backfill: start all", milliseconds(lambda: made.append(jobs.backfill(*period)))
    yield (
        "backfill: carry out its next run",
        milliseconds(partial(InlineWorker().run_claim, "default"), REPEATS),
    )
    yield "backfill: cancel all", milliseconds(partial(jobs.cancel_backfill, made[0]))


def _statistics(size: int) -> Timings:
    yield "statistics: add up about 30 times as many runs", milliseconds(roll_up)
    for reader in statistics.by_type, statistics.over_time:
        yield f"statistics: {reader.__name__}", on_each(reader, [*statistics.Period])


def time_runs(size: int) -> Timings:
    """With a worker, from the call that enqueues until no task is left."""
    time_until_drained(work.enqueue)
    few = max(size // 10, 2)
    for name, kind in {"no limit": work, **CONTROLLED}.items():
        yield f"{name}: run all", time_until_drained(partial(kind.enqueue_many, calls(size)))
    yield from _overrides(size)
    yield "batch: run all", time_until_drained(partial(batch_of, calls(size)))
    yield (
        "batch: run a tenth, each adding a member",
        time_until_drained(partial(batch_of, calls(few), add_member)),
    )
    yield (
        "batch: run a tenth in batches of ten",
        time_until_drained(lambda: [batch_of(calls(10)) for _ in range(few // 10)]),
    )
    yield "flow.map over all", time_until_drained(partial(mapping.start, {"count": size}))
    yield (
        "flow.map over ten, a tenth in all",
        time_until_drained(partial(mapping.start_many, [{"count": 10}] * (few // 10))),
    )
    yield "flow.sleep in a tenth as many runs", time_until_drained(partial(sleeping.start_many, [{}] * few))
    yield (
        "undo three steps in a tenth as many runs",
        time_until_drained(partial(undoing.start_many, [{}] * few), failures=few),
    )
    period = hourly_job("backfilled", few // 5 + 1)
    yield "backfill: run a fiftieth", time_until_drained(partial(jobs.backfill, *period))
    following = {"schedule": After("backfilled"), "steps": [jobs.Call(work)]}
    jobs.define_many({"name": f"follower-{n}", **following} for n in range(few))
    yield "run a job that a tenth as many follow", time_until_drained(partial(jobs.run, "backfilled"))
    yield "report progress a hundred times as often", time_until_drained(partial(report.enqueue, 100 * size))
    yield "log ten times as many lines", time_until_drained(partial(log.enqueue, 10 * size))
    yield "log a line in each of all", time_until_drained(partial(log.enqueue_many, [{"count": 1}] * size))
    handle = log.enqueue(size)
    handle.wait(PATIENCE)
    yield "handle.run.log", milliseconds(lambda: handle.run and handle.run.log, REPEATS)
    yield "handle.progress", milliseconds(lambda: handle.progress, REPEATS)
    if (
        TaskBatch.objects.filter(finished_at=None).exists()
        or JobRun.objects.filter(finished_at=None).exists()
    ):
        raise RuntimeError("A batch or a job's run has not ended.")


def _overrides(size: int) -> Timings:
    [name] = [limit.name(call_partner.type) for limit in call_partner.options.limits]
    yield "override a limit", milliseconds(partial(overrides.set_size, name, 0))
    time.sleep(overrides.FRESH_SECONDS)
    held = call_partner.enqueue_many(calls(size))[-1]
    yield "park all", milliseconds(partial(_until_none, WorkerTask.objects.filter(parked=False)))
    yield "list the limits", milliseconds(limits.states, 3)
    yield (
        "say why a task is held",
        milliseconds(partial(limits.why_held, WorkerTask.objects.get(id=held.id)), 3),
    )
    overrides.set_size(name, None)
    time.sleep(overrides.FRESH_SECONDS)
    yield "run all that an override has held", time_until_drained(waking.wake_all)


def _working_days(number: int) -> Cron:
    expression, calendar = f"{number % 60} {number // 60 % 24} * * *", CALENDARS[number // 2 % len(CALENDARS)]
    return Cron(expression, "Europe/Berlin", holidays=[calendar, "weekends"], on_holiday="next")


def time_until_drained(start: Callable[[], object], failures: int = 0) -> float:
    def run() -> None:
        start()
        _until_none(WorkerTask.objects.values("id").union(FutureTask.objects.values("id"), all=True))

    unsuccessful = TaskRun.objects.filter(id__gt=TaskRun.objects.latest("id").pk).exclude(
        status=RunStatus.SUCCEEDED
    )
    duration = milliseconds(run)
    if (count := unsuccessful.count()) != failures:
        raise RuntimeError(f"{count:,} runs did not succeed: {unsuccessful.values('type', 'error').first()}.")
    return duration


def _until_none(rows: Any) -> None:
    began = time.monotonic()
    while rows.exists():
        if time.monotonic() > began + PATIENCE:
            raise TimeoutError(f"{rows.count():,} tasks are left.")
        time.sleep(0.005 + (time.monotonic() - began) / 50)
