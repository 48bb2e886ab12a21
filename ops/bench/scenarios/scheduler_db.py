"""Every function of scheduler_db, among waiting tasks, future tasks, bookmarks and cron entries."""

from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta
from itertools import count
from typing import Any

from ..figures import Figure
from ..lab import Lab
from ..sizes import at_each_size, milliseconds

TASKS = 5000
TASKS_PER_BOOKMARK = 10
TASKS_PER_JOB = 250
REPEATS = 15
TYPE = "bench.work0"
DATA = {"number": 1, "padding": "x" * 200}
LATER = datetime(2100, 1, 1, tzinfo=UTC)


def run(lab: Lab) -> Iterator[Figure]:
    yield from at_each_size(lab, "tasks and as many future tasks", TASKS, lambda s, n: s.call(timings, n))


def timings(size: int) -> dict[str, float]:
    from django.db import connection

    fill(size)
    connection.cursor().execute("ANALYZE")
    calls = {**single_calls(), **whole_table_calls(size)}
    return {name: milliseconds(*call) for name, call in calls.items()}


def fill(size: int) -> None:
    from django.test import override_settings

    from tasks_app import Task, jobs, scheduler_db
    from tasks_app.models import RecurrentTask

    Task.named(TYPE).enqueue_many([DATA] * size)
    Task.named(TYPE).using(run_after=LATER).enqueue_many([DATA] * size)
    names = [f"report {number}" for number in range(size // TASKS_PER_BOOKMARK + REPEATS)]
    RecurrentTask.objects.bulk_create(RecurrentTask(type=TYPE, name=name) for name in names)
    numbers = range(size // TASKS_PER_JOB)
    entry = {"schedule": "0 3 * * *", "module": "ops.bench.ledger", "function": "work", "params": [1]}
    override_settings(
        SCHEDULER_CRON_TASKS={n: {"task_name": f"entry {n}", **entry} for n in numbers}
    ).enable()
    scheduler_db.cron_task_to_execute(1, 1)
    agent = {"schedule": "0 3 * * *", "steps": [jobs.GenericAgent("auth.Group", {"name": "old"}, "delete")]}
    jobs.define_many([{"name": f"agent {number}", **agent} for number in numbers])


def single_calls() -> dict[str, tuple[Callable[[], object], int]]:
    """In an order in which each finds the rows that it needs."""
    from tasks_app import scheduler_db as db

    tasks: list[int] = []
    futures: list[int] = []
    marks = [each["task_id"] for each in db.recurrent_task_list(TYPE)]
    numbers, minutes = count(), count(1_800_000_000, 60)
    calls: dict[str, Callable[[], Any]] = {
        "task_add": lambda: tasks.append(db.task_add(TYPE, DATA)),
        "task_add, with a limit": lambda: db.task_add(TYPE, DATA, f"order {next(numbers)}", 1, 1),
        "task_add, of an unknown type": lambda: db.task_add("Elsewhere", DATA),
        "schedule_task": lambda: db.schedule_task(TYPE, DATA),
        "task_get": lambda: db.task_get(tasks[0]),
        "task_lock": lambda: db.task_lock(tasks[next(numbers) % REPEATS], 1, 1),
        "task_lock_update": lambda: db.task_lock_update(tasks),
        "task_unlock_expired": db.task_unlock_expired,
        "task_cleanup": db.task_cleanup,
        "task_delete": lambda: db.task_delete(tasks.pop()),
        "future_task_add": lambda: futures.append(db.future_task_add("2099-01-01 09:00:00", TYPE, DATA)),
        "future_task_get": lambda: db.future_task_get(futures[0]),
        "future_task_delete": lambda: db.future_task_delete(futures.pop()),
        "future_task_to_execute": lambda: db.future_task_to_execute(1, 1),
        "recurrent_task_execute": lambda: db.recurrent_task_execute(1, 1, "a", TYPE, next(minutes), DATA),
        "recurrent_task_execute, no new event": lambda: db.recurrent_task_execute(1, 1, "a", TYPE, 1, DATA),
        "recurrent_task_get": lambda: db.recurrent_task_get(marks[0]),
        "recurrent_task_worker_info_set": lambda: db.recurrent_task_worker_info_set(1, 1, 2.5),
        "recurrent_task_unlock_expired": lambda: db.recurrent_task_unlock_expired(TYPE),
        "recurrent_task_delete": lambda: db.recurrent_task_delete(marks.pop()),
        "next_event_get": lambda: db.next_event_get("5,40 8 * * 4,7"),
        "previous_event_get": lambda: db.previous_event_get("5,40 8 * * 4,7", "2027-03-01 09:00:00"),
        "seconds_to_string": lambda: db.seconds_to_string(90),
    }
    return {name: (call, REPEATS) for name, call in calls.items()}


def whole_table_calls(size: int) -> dict[str, tuple[Callable[[], object], int]]:
    from tasks_app import scheduler_db as db

    lookup = {each["name"]: "*/5 * * * *" for each in db.recurrent_task_list(TYPE)}
    calls: dict[str, Callable[[], Any]] = {
        "task_list": db.task_list,
        "task_list_unlocked": db.task_list_unlocked,
        "task_summary": db.task_summary,
        "future_task_list": db.future_task_list,
        "future_task_summary": db.future_task_summary,
        "recurrent_task_list": db.recurrent_task_list,
        "recurrent_task_summary": lambda: db.recurrent_task_summary(TYPE, "report", lookup),
        "cron_task_to_execute": lambda: db.cron_task_to_execute(1, 1),
        "cron_task_cleanup": db.cron_task_cleanup,
        "cron_task_summary": db.cron_task_summary,
        "generic_agent_task_to_execute": lambda: db.generic_agent_task_to_execute(1, 1),
        "generic_agent_task_cleanup": db.generic_agent_task_cleanup,
        "generic_agent_task_summary": db.generic_agent_task_summary,
        "next_event_list, an event for ten tasks": lambda: db.next_event_list(
            "* * * * *", LATER, LATER + timedelta(minutes=size // 10)
        ),
    }
    return {name: (call, 3) for name, call in calls.items()}
