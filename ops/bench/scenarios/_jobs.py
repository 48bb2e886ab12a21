"""The operations that the scenario `jobs` times. "All" means as many as the size."""

import json
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

from django_celery_beat.models import CrontabSchedule, IntervalSchedule, PeriodicTask

from tasks_app import jobs, task_groups
from tasks_app.celery.periodic import bookmarks
from tasks_app.engine import recurrence
from tasks_app.engine.database import bulk, db
from tasks_app.jobs import records
from tasks_app.models import Job, JobRun, RecurrentTask, WorkerTask
from tasks_app.schedules import Calendar, Cron, Schedule
from tasks_app.worker.inline import InlineWorker

from ..sizes import milliseconds, on_each
from ..systems.belfry_app import tasks

Timings = Iterator[tuple[str, float]]

REPEATS = 9
ZONES = ("UTC", "Europe/Berlin", "America/New_York", "Asia/Kolkata", "Australia/Lord_Howe")
DAY = timedelta(days=1)


def operations(size: int) -> Timings:
    for timings in _all_jobs, _one_job, _records, _task_groups, _periodic_rows:
        yield from timings(size)


def awkward_schedules() -> Timings:
    start = datetime(2028, 3, 1, tzinfo=UTC)
    schedules = {
        "every minute": Cron("* * * * *", "Europe/Berlin"),
        "the last weekday": Cron("0 18 LW * *", "Europe/Berlin"),
        "each minute of 29 February": Cron("* * 29 2 *", "Europe/Berlin"),
        "February's fifth Monday": Cron("*/5 9 * 2 mon#5", "America/New_York"),
        "the 31st, since 1900": Calendar(datetime(1900, 1, 31, tzinfo=UTC), "monthly", tz="Europe/Berlin"),
    }
    for name, schedule in schedules.items():
        yield name, milliseconds(partial(schedule.next_after, start), REPEATS)


def _all_jobs(size: int) -> Timings:
    def define_all(description: str) -> None:
        jobs.define_many(
            {"name": f"job-{n}", "description": description, **_daily_job(n)} for n in range(size)
        )

    yield "define all", milliseconds(partial(define_all, "First."))
    yield "define all, unchanged", milliseconds(partial(define_all, "First."))
    yield "define all, changed", milliseconds(partial(define_all, "Second."))
    yield "fire all", _fire_slots(1)
    runner = InlineWorker()
    yield "carry out a run", milliseconds(partial(runner.run_claim, "default"), min(size, 3 * REPEATS))
    JobRun.objects.update(slot=None)  # So that the same slots can fire again.
    yield "fire all, late and overlapping", _fire_slots(3)
    yield "statuses of all", milliseconds(lambda: jobs.statuses(Job.objects.with_next_run()))


def _one_job(size: int) -> Timings:
    yield "define", _each(lambda n: jobs.define(f"one-{n}", **_daily_job(n)))
    yield "define, unchanged", _each(lambda n: jobs.define(f"one-{n}", **_daily_job(n)))
    yield "get", _each(lambda n: jobs.get(f"one-{n}"))
    yield "update", _each(lambda n: jobs.update(f"one-{n}", schedule="@monthly"))
    yield "deactivate", _each(lambda n: jobs.deactivate(f"one-{n}"))
    yield "activate", _each(lambda n: jobs.activate(f"one-{n}"))
    yield "restore", _each(lambda n: jobs.restore(f"one-{n}", 1))
    yield "run", _each(lambda n: jobs.run(f"one-{n}"))
    runs = list(JobRun.objects.filter(job__name__startswith="one-"))
    veteran, now = jobs.define("veteran", overlap="allow", **_daily_job(0)), db.now()
    past = {"job_id": veteran.pk, "version": 1, "status": "succeeded", "finished_at": now}
    bulk.insert(JobRun, {"slot": [now - timedelta(minutes=n) for n in range(10 * size)]}, past)
    yield "run, after ten times as many runs", _each(lambda _: jobs.run(veteran))
    yield "history of that job", _each(lambda _: list(veteran.runs.order_by("-id")[:20]))
    yield "cancel", _each(lambda n: jobs.cancel(runs[n]))
    yield "delete", _each(lambda n: jobs.delete(f"one-{n}"))


def _records(size: int) -> Timings:
    def record(number: int) -> dict[str, Any]:
        return {"job_name": f"record-{number}", "schedule_expression": _daily(number), "command": "SELECT 1"}

    tenth = [record(number) for number in range(size // 10)]
    yield "records: write a tenth", milliseconds(partial(records.write_many, tenth))
    replace = partial(records.import_shipped, tenth, mode="replace_all")
    yield "records: replace a tenth", milliseconds(replace)
    yield "records: write", _each(lambda n: records.write(record(n)))
    yield "records: get", _each(lambda n: records.get(f"record-{n}"))
    yield "records: versions", _each(lambda n: records.versions(f"record-{n}"))
    yield "records: a page", milliseconds(records.list_jobs, 3)
    yield "records: a page of instances", milliseconds(records.instance_list, 3)
    yield "records: all active", milliseconds(records.read_all_active)
    yield "records: status of all", milliseconds(records.scheduler_status)


def _task_groups(size: int) -> Timings:
    def commit(number: int) -> None:
        group = task_groups.new_task_group()
        group.name, group.start_date, group.repeat_type = f"group-{number}", 10**12, group.DAILY
        task = group.new_task(group.SCALL)
        task.command = "true"
        group.set_tasks([task])
        group.commit()

    queue = task_groups.get_task_queue()
    yield "task groups: commit", _each(commit)
    yield "task groups: list", milliseconds(queue.get_task_groups, 3)
    groups = queue.get_task_groups()
    yield "task groups: execute", _each(lambda n: groups[n].execute_if_appropriate())


def _periodic_rows(size: int) -> Timings:
    schedules: list[dict[str, Any]] = [{"interval": IntervalSchedule.objects.create(every=1, period="days")}]
    for number in range(size // 10):
        minute, hour, *_ = _daily(number).split()
        schedules.append({"crontab": CrontabSchedule.objects.create(minute=minute, hour=hour)})
    PeriodicTask.objects.bulk_create(
        PeriodicTask(
            name=f"row-{number}",
            task=tasks[0].type,
            kwargs=json.dumps({"number": number}),
            last_run_at=datetime.now(UTC) - 2 * DAY,
            **schedules[number % len(schedules)],
        )
        for number in range(size)
    )
    yield "periodic tasks: find all", milliseconds(bookmarks.review_all)
    yield "periodic tasks: fire all", milliseconds(recurrence.fire_all_due)
    if (queued := WorkerTask.objects.filter(name__startswith="row-").count()) != size:
        raise RuntimeError(f"{queued:,} tasks were queued for {size:,} rows.")
    yield "periodic tasks: review all", milliseconds(bookmarks.review_all)


def _daily(number: int) -> str:
    return f"{number % 60} {number // 60 % 24} * * *"


def _daily_job(number: int) -> dict[str, Any]:
    """Hardly any two have the same schedule."""
    schedule = Cron(_daily(number), ZONES[number // 1440 % len(ZONES)])
    return {"schedule": schedule, "steps": [jobs.Call(tasks[0], number=number)]}


def _each(operation: Callable[[int], object]) -> float:
    return on_each(operation, range(REPEATS))


def _fire_slots(count: int) -> float:
    """Make every job due with its last few slots, and time the firing."""
    now, schedules = db.now(), dict(Job.objects.values_list("id", "schedule"))
    rows = [
        {"id": pk, "next_execution_time": Schedule.from_json(schedules[job_id]).past(now, count)[-1]}
        for pk, job_id in RecurrentTask.objects.values_list("id", "owner_id")
    ]
    bulk.update_rows(RecurrentTask, rows)
    duration = milliseconds(recurrence.fire_all_due)
    if (fired := JobRun.objects.exclude(slot=None).values("job").distinct().count()) != len(schedules):
        raise RuntimeError(f"Of {len(schedules):,} jobs, {fired:,} have fired.")
    return duration
