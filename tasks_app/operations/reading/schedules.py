"""Every schedule, whether a job, a periodic task or the beat schedule has it, as its bookmark leads to it."""

from calendar import day_name
from collections.abc import Sequence
from datetime import datetime, timedelta, tzinfo
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

from celery import schedules as celery_schedules
from django.db.models import Model, Q, QuerySet

from tasks_app.celery.periodic import entries as beat_entries
from tasks_app.celery.periodic import rows, schedulers
from tasks_app.jobs.timetable import slots
from tasks_app.models import Job, RecurrentTask, TaskRun
from tasks_app.models.jobs import JOB
from tasks_app.models.periodic import ENTRY, PERIODIC
from tasks_app.operations import clock, states, wording
from tasks_app.operations.accounts import access
from tasks_app.operations.reading import search


class Entry(NamedTuple):
    owner: Model | None  # An entry of the beat schedule has none, nor has a bookmark that was made by hand.
    name: str
    schedule: str
    status: str
    last_status: str
    next_at: datetime | None
    zone: tzinfo | None = None  # In which its slots are read, if it has its own.


def entries(bookmarks: Sequence[RecurrentTask]) -> list[Entry]:
    def owner_ids(kind: str) -> list[int | None]:
        return [each.owner_id for each in bookmarks if each.owner_kind == kind]

    jobs = Job.objects.with_next_run().select_related("tenant").in_bulk(owner_ids(JOB))
    statuses = states.of_jobs([*jobs.values()])
    periodic = {}
    if rows.are_installed():
        with_schedules = rows.model().objects.select_related("interval", "crontab", "solar", "clocked")
        periodic = with_schedules.in_bulk(owner_ids(PERIODIC))
    declared = beat_entries.by_id() if owner_ids(ENTRY) else {}
    last_tasks = [each.last_worker_task_id or 0 for each in bookmarks if each.owner_kind in (PERIODIC, ENTRY)]
    ended = dict(TaskRun.objects.filter(task_id__in=last_tasks, final=True).values_list("task_id", "status"))
    live = states.of_tasks([pk for pk in last_tasks if pk not in ended])

    def entry(bookmark: RecurrentTask) -> Entry:
        next_at, task_id = bookmark.next_execution_time, bookmark.last_worker_task_id or 0
        if (
            task_id not in live and bookmark.last_worker_status is not None
        ):  # Its record may be past its keep.
            ended.setdefault(task_id, "succeeded" if bookmark.last_worker_status else "failed")
        if bookmark.owner_kind == JOB and (job := jobs.get(bookmark.owner_id)):
            words, zone = wording.schedule(job.schedule), ZoneInfo(slots.zone_of(job))
            return Entry(job, str(job), words, statuses[job.pk], job.last_status, next_at, zone)
        if bookmark.owner_kind == PERIODIC and (row := periodic.get(bookmark.owner_id)):
            status = _status(row.enabled, live.get(task_id), next_at)
            words = (
                row.crontab.human_readable if row.crontab else str(row.interval or row.solar or row.clocked)
            )
            own_zone = row.crontab.timezone if row.crontab else None
            return Entry(row, row.name, words, status, ended.get(task_id, ""), next_at, own_zone)
        if bookmark.owner_kind == ENTRY:
            _, known = declared.get(bookmark.owner_id or 0, ("", {}))
            status = _status(next_at is not None, live.get(task_id), next_at)
            return Entry(
                None, bookmark.name, _words(known.get("schedule")), status, ended.get(task_id, ""), next_at
            )
        return Entry(None, bookmark.name, bookmark.type, "", "", next_at)

    return [entry(bookmark) for bookmark in bookmarks]


def _words(schedule: Any) -> str:
    """This process may not know the entry, since only a beat is sure to have run `add_periodic_task`."""
    kind = type(schedule)  # A subclass may have other times than its fields say.
    if kind is celery_schedules.crontab:
        return _crontab_words(schedule)
    if kind is celery_schedules.solar:
        return f"At {schedule.event.replace('_', ' ')} ({schedule.lat}, {schedule.lon})"
    if kind is celery_schedules.schedule:
        schedule = schedule.run_every
    if isinstance(schedule, int | float):
        schedule = timedelta(seconds=schedule)
    if isinstance(schedule, timedelta):
        return f"every {schedule.total_seconds():g} seconds"
    return beat_entries.TYPE if schedule is None else str(schedule)


def _crontab_words(schedule: Any) -> str:
    """Celery keeps each field as a set of numbers."""

    def field(numbers: set[int], lowest: int, highest: int) -> str:
        for step in range(1, (highest - lowest + 1) // 2):
            if numbers == set(range(lowest, highest + 1, step)):
                return "*" if step == 1 else f"*/{step}"
        is_range = len(numbers) > 2 and max(numbers) - min(numbers) + 1 == len(numbers)
        return f"{min(numbers)}-{max(numbers)}" if is_range else ",".join(map(str, sorted(numbers)))

    minute, hour = field(schedule.minute, 0, 59), field(schedule.hour, 0, 23)
    day, month = field(schedule.day_of_month, 1, 31), field(schedule.month_of_year, 1, 12)
    weekday = field(schedule.day_of_week, 0, 6)

    def words(expression: str) -> str:
        return wording.schedule({"kind": "cron", "expression": expression, "tz": None})

    if "*" in (day, weekday):
        return words(f"{minute} {hour} {day} {month} {weekday}")
    # In cron, either the day of the month or that of the week has to match. In Celery both have to.
    days = " or ".join(day_name[number - 1] for number in sorted(schedule.day_of_week))
    return f"{words(f'{minute} {hour} {day} {month} *')}, if that is a {days}"


def _status(is_enabled: bool, task: states.TaskState | None, next_at: datetime | None) -> str:
    if not is_enabled:
        return "inactive"
    if task:
        return "running" if task is states.TaskState.RUNNING else "due"
    if next_at is None:
        return "expired"
    return "due" if next_at <= clock.now() else "waiting"


def coming(user: access.User, count: int) -> list[Entry]:
    """What runs next, of all that the user may see."""
    visible = Q(pk__in=[])
    if access.may(user, "tasks_app.view_job"):
        own = access.visible(user, Job.objects.values("id"))
        visible |= Q(owner_kind=JOB) & (Q() if access.is_operator(user) else Q(owner_id__in=own))
    if access.is_operator(user) and access.may(user, "django_celery_beat.view_periodictask"):
        visible |= Q(owner_kind=PERIODIC)
    if access.is_operator(user) and access.may(user, "tasks_app.view_recurrenttask"):
        visible |= Q(owner_kind=ENTRY)
    bookmarks = RecurrentTask.objects.filter(visible, next_execution_time__isnull=False)
    return entries(list(bookmarks.order_by("next_execution_time")[:count]))


def named(bookmarks: QuerySet[RecurrentTask], text: str) -> QuerySet[RecurrentTask]:
    """The bookmark of a tenant's job goes by the job's UUID."""
    has_name = search.having_words(["name"], text)
    of_tenants = Job.objects.filter(has_name, tenant__isnull=False).values("id")
    return bookmarks.filter(has_name | Q(owner_kind=JOB, owner_id__in=of_tenants))


def any_is_set() -> bool:
    """Whether a slot is to come that only a beat or a tick would fire."""
    return RecurrentTask.objects.filter(owner_kind__isnull=False, next_execution_time__isnull=False).exists()


def unseen_periodic_tasks() -> QuerySet[Any]:
    """A beat gives each its bookmark within moments, so these tell that none has run since they were made."""
    if not (rows.are_installed() and schedulers.project_has_ours()):  # Another beat needs no bookmarks.
        return RecurrentTask.objects.none()
    marked = RecurrentTask.objects.filter(owner_kind=PERIODIC).values("owner_id")
    unmarked: QuerySet[Any] = QuerySet(rows.model()).filter(enabled=True).exclude(id__in=marked)
    return unmarked.exclude(name__in=beat_entries.bookmarks().values("name"))
