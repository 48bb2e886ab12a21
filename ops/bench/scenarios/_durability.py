"""The operations that the scenario `durability` times from Python. "All" means as many as the size."""

import asyncio
from collections.abc import Iterator
from datetime import timedelta
from functools import partial
from typing import Any

from celery import chord
from django.contrib.auth.models import Group
from django.utils import timezone

from scheduler_project import celery_app as app
from tasks_app import Canvas, current_task, erase, jobs, task
from tasks_app.models import JobRun, WorkerTask
from tasks_app.schedules import After
from tasks_app.workflows import FunctionFlow, Step, workflow

from ..sizes import milliseconds, on_each
from ._features import PATIENCE, REPEATS, calls, time_until_drained, work
from ._rows import add_history

Timings = Iterator[tuple[str, float]]

BROKEN = "The disk is full"


def nothing(number: int = 0) -> int:
    return number


@workflow
def stepping(flow: FunctionFlow, count: int, atomic: bool = False) -> None:
    for number in range(count):
        flow.run(Step(nothing, atomic=atomic), number)


@workflow
def calling(flow: FunctionFlow, count: int) -> None:
    """Each call ends the function's task, so that the next one begins with a replay."""
    for number in range(count):
        flow.call(work, number)


@workflow
def mapping_function(flow: FunctionFlow, count: int) -> None:
    flow.map(work, calls(count))


@workflow
def paying(flow: FunctionFlow, count: int = 1) -> None:
    for number in range(count):
        flow.run(nothing, number)
    flow.wait_for("paid")


@task
def save_place(count: int) -> None:
    for done in range(count):
        current_task().checkpoint(done)


@task
def go_through_groups() -> None:
    for _ in current_task().iterate(Group.objects.all()):
        pass


@task
def write_to(address: str, password: str, text: str = "") -> str:
    return f"Sent to {address}"


@app.task
def resize(number: int) -> int:
    if not number and Group.objects.filter(name=BROKEN).exists():
        raise OSError(BROKEN)
    return number


@app.task
def publish(numbers: list[int]) -> int:
    return len(numbers)


def letters(count: int) -> list[dict[str, str]]:
    text = "Dear customer, your order is on its way and should be with you by Friday. " * 14
    return [{"address": address(n), "password": f"hunter-{n}", "text": text} for n in range(count)]


def address(number: int) -> str:
    return f"customer{number}@example.org"


def failed_chord(size: int) -> str:
    """Return the id of a canvas in which one of so many members has failed, and would now succeed."""
    broken = Group.objects.create(name=BROKEN)
    canvas = Canvas.of(chord([resize.s(number) for number in range(size)])(publish.s()))
    _expect(canvas.wait(PATIENCE), "failed")
    broken.delete()
    return str(canvas.id)


def waiting_run(steps: int) -> dict[str, object]:
    run = paying.start({"count": steps})
    time_until_drained(nothing)
    return {"run": run.id, "row": run.run.pk}


def job_with_parameters() -> int:
    return jobs.define("export", params={"region": "us", "token": "none"}, steps=[jobs.Call(work)]).pk


def time_all(size: int) -> dict[str, float]:
    """With a worker."""
    add_history(20 * size)
    time_until_drained(work.enqueue)
    parts = _functions, _checkpoints, _coroutines, _canvases, _jobs, _stored_data, _remote_control
    return {name: duration for part in parts for name, duration in part(size)}


def _functions(size: int) -> Timings:
    few, drained = max(size // 10, 2), time_until_drained
    yield "function: start", on_each(lambda key: stepping.start({"count": 0}, key=key), range(REPEATS))
    yield "function: run all steps", drained(partial(stepping.start, {"count": size}))
    yield "function: run all steps, atomic", drained(partial(stepping.start, {"count": size, "atomic": True}))
    yield (
        "function: a tenth as many runs of ten",
        drained(partial(stepping.start_many, [{"count": 10}] * few)),
    )
    yield "function: flow.call a twentieth, in turn", drained(partial(calling.start, {"count": few // 2}))
    yield "function: flow.map over all", drained(partial(mapping_function.start, {"count": size}))
    runs: list[Any] = []
    drained(lambda: runs.extend(paying.start({"count": size // 3}) for _ in range(3)))

    def pay(run: Any) -> None:
        run.send_event("paid")
        run.wait(PATIENCE)

    yield "function: from an event to the end, replaying a third", on_each(pay, runs)


def _checkpoints(size: int) -> Timings:
    yield "make all checkpoints", time_until_drained(partial(save_place.enqueue, size))
    Group.objects.bulk_create(Group(name=f"Team {number}") for number in range(10 * size))
    yield "iterate over ten times as many rows", time_until_drained(go_through_groups.enqueue)


def _coroutines(size: int) -> Timings:
    async def one() -> None:
        await (await work.aenqueue()).aresult(PATIENCE)

    async def one_call() -> None:
        await (await resize.adelay(1)).aget(PATIENCE)

    async def many() -> None:
        handles = await work.aenqueue_many(calls(size))
        await asyncio.gather(*(handle.aresult(PATIENCE) for handle in handles))

    with asyncio.Runner() as runner:
        yield "aenqueue and aresult", milliseconds(lambda: runner.run(one()), REPEATS)
        yield "adelay and aget", milliseconds(lambda: runner.run(one_call()), REPEATS)
        yield "enqueue all, and await each", milliseconds(lambda: runner.run(many()))


def _canvases(size: int) -> Timings:
    canvas = Canvas(failed_chord(size))
    for name in "status", "counts", "failures":
        yield f"canvas of all: {name}", milliseconds(partial(getattr, canvas, name), 3)

    def repair() -> None:
        canvas.resume()
        _expect(canvas.wait(PATIENCE), "succeeded")

    yield "canvas of all: resume, until it ends", milliseconds(repair)


def _jobs(size: int) -> Timings:
    steps, few = [jobs.Call(work)], max(size // 20, 2)
    job_with_parameters()
    regions = [{"region": f"region {number}"} for number in range(REPEATS)]
    yield "run a job with parameters", on_each(lambda params: jobs.run("export", params=params), regions)
    for name in "orders", "customers":
        jobs.define(name, schedule="@yearly", steps=steps)
    awaiting = After("orders", "customers", wait_for="all")
    jobs.define_many({"name": f"report {n}", "schedule": awaiting, "steps": steps} for n in range(few))
    start, end = timezone.now() - timedelta(days=365), timezone.now()
    time_until_drained(partial(jobs.backfill, "orders", start, end))

    def complete_the_slot() -> None:
        jobs.backfill("customers", start, end)
        reports = JobRun.objects.filter(job__name__startswith="report", status="succeeded")
        while reports.count() < few:
            time_until_drained(nothing)

    yield "run the last job that a twentieth as many wait for", milliseconds(complete_the_slot)


def _stored_data(size: int) -> Timings:
    for name, options in (
        ("masked", {}),
        ("kept for an hour", {"keep": "1h"}),
        ("encrypted", {"encrypt": True}),
    ):
        start = partial(write_to.using(**options).enqueue_many, letters(size))
        yield f"run all with a secret and 1 kB of text, {name}", time_until_drained(start)
    yield "erase: a dry run", milliseconds(partial(erase, address(0), dry_run=True))
    yield "erase an address", milliseconds(partial(erase, address(0)))


def _remote_control(size: int) -> Timings:
    work.using(queue="unserved").enqueue_many(calls(size))
    yield "ping, with no broker", milliseconds(partial(app.control.ping, limit=1, timeout=PATIENCE), 3)
    yield (
        "inspect active, with no broker",
        milliseconds(app.control.inspect(limit=1, timeout=PATIENCE).active, 3),
    )
    WorkerTask.objects.filter(queue="unserved").delete()

    def call_as_a_message(number: int) -> None:
        _expect(resize.apply_async([number], durable=False).get(PATIENCE), number)

    yield "a call that is not stored, and get", on_each(call_as_a_message, [1, 2, 3])


def _expect(found: object, expected: object) -> None:
    if found != expected:
        raise RuntimeError(f"Expected {expected!r}, and got {found!r}.")
