"""The one firing path: from the due bookmarks of jobs to their runs, a set at a time."""

from collections import defaultdict
from datetime import datetime
from functools import cache
from typing import NamedTuple
from zoneinfo import ZoneInfo

from django.conf import settings
from django.db.models import Count, TextField
from django.db.models.functions import Cast

from tasks_app.core import codec
from tasks_app.core.notation import time_with_zone
from tasks_app.engine import recurrence
from tasks_app.engine.database import bulk, db
from tasks_app.engine.recurrence import Bookmark, Move, Tick
from tasks_app.engine.settling import pending_endings
from tasks_app.engine.tasks.new_tasks import NewTask, Owner
from tasks_app.exceptions import InvalidInput
from tasks_app.jobs import params
from tasks_app.jobs.defining import versions
from tasks_app.jobs.monitoring import reporting
from tasks_app.jobs.running import progress
from tasks_app.jobs.steps import launch
from tasks_app.jobs.steps.base import ChosenOptions, StoredStep
from tasks_app.jobs.timetable import skips, slots
from tasks_app.jobs.timetable.skips import Skip
from tasks_app.jobs.timetable.slots import Stretch
from tasks_app.models import Job, JobRun
from tasks_app.models.job_runs import COULD_NOT_RUN
from tasks_app.models.jobs import JOB, Missed, Overlap
from tasks_app.schedules import Schedule
from tasks_app.schedules.errors import MissingExtra
from tasks_app.schedules.wallclock import TICK

Status = JobRun.Status
# Each report takes several statements. When workers stop, thousands fall due, and must not hold up the beat.
OVERRUN_REPORTS_AT_ONCE = 20


class DueJob(NamedTuple):
    id: int
    name: str
    version: int
    schedule_text: str
    steps: list[StoredStep]
    options: ChosenOptions
    missed: str
    overlap: str
    max_parallel_runs: int
    is_active: bool
    is_on_record: bool
    tenant_id: int | None
    spread: float | None
    ping_urls: object
    params: object


def _could_not_fire(bookmark: Bookmark, error: Exception, tick: Tick) -> Move:
    """The fault costs the slots that are due, which go on record, and no later one."""
    job = Job.objects.get(pk=bookmark.owner_id)
    due = time_with_zone(bookmark.next_execution_time, ZoneInfo(slots.zone_of(job)))
    cause = f"The slot at {due} could not fire: {error!r}"
    reporting.fault(_flag(job.pk, job.version, cause, tick.now))
    schedule = slots.schedule_of(job)
    offset = slots.offset(job.pk, job.spread)
    since = max(filter(None, (bookmark.next_execution_time - offset - TICK, skips.last_slot_on_record(job))))
    if lost := slots.stretch(schedule, JobRun.SkipReason.ERROR, since, tick.now - offset):
        skips.record([Skip(job.pk, job.version, lost)], tick.now)
    last_slot = lost.last if lost else bookmark.last_execution_time
    next_slot = schedule.next_after(tick.now - offset)
    return Move(bookmark, last_slot, next_slot and next_slot + offset)


@recurrence.source(JOB, on_fault=_could_not_fire)
def fire(due: list[Bookmark], tick: Tick) -> list[Move]:
    by_job = {bookmark.owner_id: bookmark for bookmark in due}
    jobs = _lock(list(by_job))
    if edited := [job.id for job in jobs if not job.is_on_record]:
        versions.record_external_changes(Job.objects.filter(id__in=db.id_list(edited)))
    firing = _Firing(jobs, tick)
    moves = {job.id: firing.pass_slots(job, by_job.pop(job.id)) for job in jobs if job.is_on_record}
    tasks = firing.write()
    # What is left was edited, is being edited and stays due, or has lost its job.
    gone = by_job.keys() - set(Job.objects.filter(id__in=by_job).values_list("id", flat=True))
    return [
        *(move._replace(tasks=tasks[job_id]) for job_id, move in moves.items()),
        *(Move(by_job[job_id], by_job[job_id].last_execution_time, None) for job_id in gone),
    ]


def _lock(ids: list[int]) -> list[DueJob]:
    jobs = Job.objects.filter(id__in=db.id_list(ids)).select_for_update(skip_locked=True, no_key=True)
    rows = jobs.annotate(schedule_text=Cast("schedule", TextField()), is_on_record=versions.ON_RECORD)
    return [DueJob(*row) for row in rows.values_list(*DueJob._fields)]


class _Firing:
    """Decides job by job, and then writes for all of them at once."""

    def __init__(self, jobs: list[DueJob], tick: Tick) -> None:
        self._now, self._tick = tick.now, tick
        self._plan = cache(slots.plan)
        self._read_unfinished([job for job in jobs if job.overlap != Overlap.ALLOW])
        self._first_tasks: dict[int, NewTask] = {}
        self._zones: dict[int, str] = {}
        self._params: dict[int, params.Values] = {}
        self._new: list[tuple[DueJob, datetime, str]] = []
        self._skipped: list[Skip] = []
        self._superseded: list[int] = []
        self._reports_left = OVERRUN_REPORTS_AT_ONCE

    def _read_unfinished(self, jobs: list[DueJob]) -> None:
        """Runs that wait may be a hundred for each job, so they are only counted."""
        runs = JobRun.objects.filter(job__in=db.id_list([job.id for job in jobs]))
        under_way = list(runs.under_way())
        if under_way and pending_endings.redeliver(JOB, [run.pk for run in under_way]):
            under_way = list(runs.under_way())
        self._under_way: dict[int, list[JobRun]] = defaultdict(list)
        for run in under_way:
            self._under_way[run.job_id].append(run)
        counts = runs.waiting().values_list("job").annotate(Count("id"), backfilled=Count("backfill_id"))
        self._waiting = {job_id: (count, backfilled) for job_id, count, backfilled in counts}
        self._replaceable: dict[int, list[JobRun]] = defaultdict(list)
        if ids := [job.id for job in jobs if job.missed != Missed.ALL and job.id in self._waiting]:
            for run in (
                JobRun.objects.waiting().scheduled().filter(job__in=db.id_list(ids), was_resumed=False)
            ):
                self._replaceable[run.job_id].append(run)

    def pass_slots(self, job: DueJob, bookmark: Bookmark) -> Move:
        if not job.is_active:
            return Move(bookmark, bookmark.last_execution_time, None)
        try:
            schedule = slots.schedule_from(job.schedule_text)
            self._first_tasks[job.id] = launch.task_for(job.name, job.steps, job.options, 0, job.tenant_id)
            self._params[job.id] = params.complete(job.params, None)
        except MissingExtra as error:
            return self._put_off(job, bookmark, str(error))
        except InvalidInput as error:
            # A job that was damaged in the database stops, on record, until it is written again.
            reporting.damaged(_flag(job.id, job.version, str(error), self._now))
            return Move(bookmark, bookmark.last_execution_time, None)
        self._zones[job.id], offset = schedule.zone or settings.TIME_ZONE, slots.offset(job.id, job.spread)
        tick = slots.as_seen_by(job.id, offset, self._tick)
        plan = self._plan(schedule, job.missed, _due_since(job, bookmark) - offset, tick)
        self._skipped += [Skip(job.id, job.version, stretch) for stretch in plan.skipped]
        if plan.to_run:
            self._admit(job, plan.to_run)
            self._report_overruns(job, schedule)
        due = plan.next_slot and plan.next_slot + offset
        return Move(bookmark, plan.last_slot or bookmark.last_execution_time, due)

    def _put_off(self, job: DueJob, bookmark: Bookmark, cause: str) -> Move:
        """Leave the slot to a beat that can read the schedule. The note says since when it has been due."""
        note = f"{job.version} {_due_since(job, bookmark).isoformat()}"
        if note != bookmark.note:
            reporting.damaged(_flag(job.id, job.version, cause, self._now))
        return Move(
            bookmark, bookmark.last_execution_time, self._now + recurrence.PAUSE_AFTER_ERROR, note=note
        )

    def _admit(self, job: DueJob, to_run: tuple[datetime, ...]) -> None:
        waiting, backfilled = self._waiting.get(job.id, (0, 0))
        free = progress.room(job.overlap, job.max_parallel_runs, waiting + len(self._under_way[job.id]))
        for run in self._replaceable[job.id]:
            if run.slot and free <= 0:
                self._superseded.append(run.pk)
                self._skip_overlapping(job, (run.slot,))
        # Slots that catch up together run one after another, whatever the overlap policy.
        may_wait = job.overlap == Overlap.WAIT or free > 0
        for index, slot in enumerate(to_run):
            if index < free:
                self._new.append((job, slot, Status.RUNNING))
            elif may_wait and waiting - backfilled + index < slots.MAX_CATCH_UP:
                self._new.append((job, slot, Status.DUE))
            else:
                self._skip_overlapping(job, to_run[index:])
                break

    def _skip_overlapping(self, job: DueJob, blocked: tuple[datetime, ...]) -> None:
        stretch = Stretch(JobRun.SkipReason.OVERLAP, blocked[0], blocked[-1], len(blocked))
        self._skipped.append(Skip(job.id, job.version, stretch))

    def _report_overruns(self, job: DueJob, schedule: Schedule) -> None:
        for run in self._under_way[job.id]:
            if run.overrun_reported or not self._reports_left:
                continue
            later = schedule.upcoming(run.admitted_at or run.triggered_at, 2)
            if len(later) == 2 and later[1] <= self._now:
                JobRun.objects.filter(pk=run.pk).update(overrun_reported=True)
                self._reports_left -= 1
                reporting.overrun(run)

    def write(self) -> dict[int, list[NewTask]]:
        """Store the runs and the skipped slots, and return the first tasks of the runs that start, by job."""
        if self._superseded:
            JobRun.objects.filter(pk__in=db.id_list(self._superseded)).delete()
        skips.record(self._skipped, self._now)
        shown = {job_id: params.stored(params.shown(values)) for job_id, values in self._params.items()}
        rows = [
            {
                "job_id": job.id,
                "version": job.version,
                "slot": slot,
                "status": str(status),
                "params": shown[job.id],
            }
            for job, slot, status in self._new
        ]
        tasks = defaultdict(list)
        for (job, slot, status), run_id in zip(self._new, bulk.insert_rows(JobRun, rows), strict=True):
            if status == Status.RUNNING:
                first, zone = self._first_tasks[job.id], self._zones[job.id]
                tasks[job.id].append(
                    launch.for_run(first, Owner(JOB, run_id), slot, zone, self._params[job.id])
                )
                reporting.changed(job, run_id, status)
        return tasks


def _due_since(job: DueJob, bookmark: Bookmark) -> datetime:
    """Before the bookmark's time, if this version of the job was put off and has not fired since."""
    if bookmark.note and (noted := bookmark.note.split())[0] == str(job.version):
        since, last = datetime.fromisoformat(noted[1]), bookmark.last_execution_time
        if last is None or last + slots.offset(job.id, job.spread) < since:
            return since
    return bookmark.next_execution_time


def _flag(job_id: int, version: int, cause: str, now: datetime) -> JobRun:
    error = codec.storable(cause, edge=1000)
    Job.objects.filter(pk=job_id).update(last_status=Status.FAILED, last_error=error)
    return JobRun.objects.create(
        job_id=job_id,
        version=version,
        status=Status.FAILED,
        error=error,
        exit_code=COULD_NOT_RUN,
        finished_at=now,
    )
