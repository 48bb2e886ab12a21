"""Running a job for past slots. A backfill is a set of runs, and has the id of its first."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import islice
from typing import Any

from django.db import transaction
from django.db.models import QuerySet

from tasks_app import conf
from tasks_app.core.keeping import months_before
from tasks_app.engine.database import bulk, db
from tasks_app.exceptions import InvalidInput, NotFound, WrongState
from tasks_app.jobs import params as job_params
from tasks_app.jobs.defining import definitions, fields
from tasks_app.jobs.defining.definitions import JobReference
from tasks_app.jobs.running import progress, runs
from tasks_app.jobs.running.runs import Time
from tasks_app.jobs.timetable import bookmarks, links, slots
from tasks_app.models import Job, JobRun
from tasks_app.models.jobs import Missed
from tasks_app.schedules import Schedule
from tasks_app.schedules.wallclock import TICK

MOST_SLOTS = 10_000

Status = JobRun.Status


@dataclass(frozen=True)
class Backfill:
    """The slots that it runs, in order, and those that it leaves out. It has an id once it has runs."""

    slots: list[datetime]
    succeeded: list[datetime]
    unfinished: list[datetime]
    id: int | None = None

    @property
    def fingerprint(self) -> str:
        """The same for the same slots to run."""
        return str(db.digest(*self.slots))

    @property
    def runs(self) -> QuerySet[JobRun]:
        """Its own runs, and those of the jobs that follow them."""
        return runs_of(self.id or 0)


def runs_of(backfill_id: int) -> QuerySet[JobRun]:
    return JobRun.objects.filter(backfill_id=backfill_id).order_by("id")


def backfill(
    job: JobReference,
    start: Time,
    end: Time,
    *,
    rerun: bool = False,
    dry_run: bool = False,
    params: Mapping[str, Any] | None = None,
    by: Any = None,
) -> Backfill:
    """Run the past slots from start to end, both included. With `rerun`, also those that have succeeded."""
    if dry_run:
        job_params.checked(current := definitions.get(job), params)
        return _plan(current, start, end, rerun)
    request = {"status": Status.DUE, "trigger": JobRun.Trigger.BACKFILL, "triggered_by": fields.username(by)}
    with transaction.atomic():
        current = runs.lock_active(job)
        given = job_params.columns(current, job_params.checked(current, params))
        if not (plan := _plan(current, start, end, rerun)).slots:
            return plan
        shared = {"job_id": current.pk, "version": current.version, **request, **given}
        ids = bulk.insert(JobRun, {"slot": plan.slots}, shared)
        JobRun.objects.filter(id__in=db.id_list(ids)).update(backfill_id=ids[0])
        progress.start_waiting([current])
        return replace(plan, id=ids[0])


def cancel_backfill(backfill: Backfill | int) -> int:
    """Cancel its runs that are not over, and their follow-ups. Return how many those were."""
    pk = (backfill.id or 0) if isinstance(backfill, Backfill) else fields.number("A backfill's id", backfill)
    if not runs_of(pk).exists():
        raise NotFound(f"There is no backfill {pk}.")
    left, count = runs_of(pk).filter(finished_at=None, cancel_requested=False), 0
    while ids := list(left.values_list("id", flat=True)):  # One that ends meanwhile may set off another.
        count += len(runs.cancel_many(ids))
    return count


def _plan(job: Job, start: Time, end: Time, rerun: bool) -> Backfill:
    if followed := links.followed(job.schedule):
        names = f"{' and '.join(map(repr, followed)):.500}"
        raise WrongState(f"The job {job.name!r} has no slots of its own. Backfill {names}, which it follows.")
    first, last = runs.read_time("start", start, job), runs.read_time("end", end, job, day_ends=True)
    if last < first:
        raise InvalidInput("The end of the backfill is before its start.")
    schedule, now = slots.schedule_of(job), db.now()
    last = min(last, now)
    wanted = list(islice(schedule.between(first - TICK, last), MOST_SLOTS + 1)) if first <= last else []
    if not wanted:
        raise InvalidInput(f"The job {job.name!r} has no past slot in that period. Its schedule: {schedule}.")
    if len(wanted) > MOST_SLOTS:
        raise InvalidInput(f"A backfill has at most {MOST_SLOTS:,} slots. Choose a shorter period.")
    earlier = job.runs.filter(slot__range=(first, last)).values_list("slot", flat=True)
    if not rerun:
        _refuse_purged(job, {*wanted}.difference(earlier), now)
    unfinished = {*earlier.filter(finished_at=None), *_about_to_fire(job, schedule, now)}
    succeeded = set() if rerun else {*earlier.filter(status=Status.SUCCEEDED)} - unfinished
    return Backfill(
        [slot for slot in wanted if slot not in unfinished and slot not in succeeded],
        [slot for slot in wanted if slot in succeeded],
        [slot for slot in wanted if slot in unfinished],
    )


def _refuse_purged(job: Job, without_run: set[datetime], now: datetime) -> None:
    """A slot whose run has been purged looks like one that never ran, and a payroll would be paid twice."""
    cutoff = months_before(now, conf.KEEP_LOGS)
    if job.created_at < cutoff and any(slot < cutoff for slot in without_run):
        raise InvalidInput(
            f"The history of {job.name!r} before {cutoff:%Y-%m-%d %H:%M %Z} may have been purged "
            "(CN_KEEPLOGS), so those slots may have succeeded already. Start later, or ask for a rerun."
        )


def _about_to_fire(job: Job, schedule: Schedule, now: datetime) -> list[datetime]:
    """The past slots that the schedule will run itself, once the job's offset is over or a beat is back."""
    if not (due := bookmarks.of(job.pk).values_list("next_execution_time", flat=True).first()):
        return []
    first_unhandled = due - slots.offset(job.pk, job.spread)
    most = {Missed.ALL: slots.MAX_CATCH_UP, Missed.LATEST: 1}.get(Missed(job.missed), due > now - slots.GRACE)
    return [slot for slot in schedule.past(now, most) if slot >= first_unhandled]
