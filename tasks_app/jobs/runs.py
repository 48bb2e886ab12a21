"""What users can ask of a run, and do to it."""

from collections.abc import Iterable, Sequence
from datetime import UTC, date, datetime, time, timedelta
from typing import Any

from django.db import transaction
from django.db.models import Exists, OuterRef, Q

from tasks_app.api.handles import wait_for
from tasks_app.batches import waiting
from tasks_app.core.durations import Duration
from tasks_app.engine import bulk, control, db
from tasks_app.engine.enqueue import Owner
from tasks_app.exceptions import InvalidInput, NotFound, WrongState
from tasks_app.jobs import bookmarks, definitions, fields, progress, versions
from tasks_app.jobs.definitions import JobReference
from tasks_app.models import Job, JobRun, JobVersion
from tasks_app.models.jobs import JOB
from tasks_app.schedules.base import EARLIEST, LATEST
from tasks_app.schedules.parsing import parse_date, parse_time, parse_zone
from tasks_app.schedules.timed import resolve
from tasks_app.schedules.wallclock import TICK

Status, Trigger = JobRun.Status, JobRun.Trigger
RunReference = JobRun | int
Time = datetime | date | str


def run(
    job: JobReference, *, slot: Time | None = None, by: Any = None, trigger: str = Trigger.MANUAL
) -> JobRun:
    """Run an active job as soon as it has room. Asking again while that run is held back adds no other.

    The steps get the `slot` as their logical time. Without one, they get the time of the request.
    """
    request = {"trigger": fields.choice("The trigger", Trigger, trigger), "triggered_by": fields.username(by)}
    with transaction.atomic():
        current = lock_active(job)
        moment = None if slot is None else read_time("slot", slot, current)
        if moment and trigger != Trigger.MANUAL:
            raise InvalidInput("Only a run by hand has a slot of your choice.")
        [(run_id, _)] = _request([(current, moment)], request)
        return get_run(run_id)


@transaction.atomic
def run_many(
    wanted: Sequence[tuple[Job, datetime | None]], *, by: Any = None
) -> list[tuple[int, bool] | None]:
    """Like `run`. Return each run's id and whether it is new, or None if its job is inactive."""
    active = {job.pk: job for job in _lock_on_record(job for job, _ in wanted) if job.is_active}
    possible = [(active[job.pk], slot) for job, slot in wanted if job.pk in active]
    made = iter(_request(possible, {"trigger": Trigger.MANUAL.value, "triggered_by": fields.username(by)}))
    return [next(made) if job.pk in active else None for job, _ in wanted]


def _request(wanted: list[tuple[Job, datetime | None]], request: dict[str, str]) -> list[tuple[int, bool]]:
    locked, keys = {job.pk: job for job, _ in wanted}, [(job.pk, slot) for job, slot in wanted]
    requested = JobRun.objects.requested({slot for _, slot in keys}).filter(job__in=db.listed([*locked]))
    # In order of id, the database would be invited to walk through a job's whole history.
    ids = {
        (job, slot): pk for pk, job, slot in sorted(requested.values_list("id", "job", "slot"), reverse=True)
    }
    new = [key for key in dict.fromkeys(keys) if key not in ids]
    rows = [
        {"job_id": job, "version": locked[job].version, "status": Status.DUE.value, "slot": slot, **request}
        for job, slot in new
    ]
    unclaimed = dict(zip(new, bulk.insert_rows(JobRun, rows), strict=True))
    ids |= unclaimed
    progress.start_waiting(locked.values())
    return [(ids[key], unclaimed.pop(key, None) is not None) for key in keys]


def _lock_on_record(jobs: Iterable[Job]) -> list[Job]:
    return [*map(_on_record, definitions.lock_many(jobs))]


def lock_active(job: JobReference) -> Job:
    current = _on_record(definitions.lock(job))
    if not current.is_active:
        raise WrongState(f"The job {current.name!r} is inactive. Activate it first.")
    return current


def _on_record(locked: Job) -> Job:
    if locked.on_record:
        return locked
    versions.record_external_changes(Job.objects.filter(pk=locked.pk))
    return definitions.lock(locked)


def read_time(what: str, given: Time, job: Job, *, day_ends: bool = False) -> datetime:
    """A time with no zone is in that of the job's schedule. A date is its first instant, or its last."""
    zone, now = parse_zone(bookmarks.zone_of(job)), db.now()
    if isinstance(given, str):
        given = parse_date(given, now.astimezone(zone).date()) or parse_time(given, now=now, tz=zone)
    if not isinstance(given, date):
        raise InvalidInput(
            f"The {what} is a datetime, a date or text such as '2027-03-01 09:00', not {given!r:.80}."
        )
    if not EARLIEST.year < given.year < LATEST.year - 1:
        raise InvalidInput(f"The year {given.year} is out of range.")
    if isinstance(given, datetime):
        return resolve(given, zone).astimezone(UTC)
    midnight = datetime.combine(given, time())
    return resolve(midnight + timedelta(days=1), zone) - TICK if day_ends else resolve(midnight, zone)


def get_run(run: RunReference) -> JobRun:
    pk = run.pk if isinstance(run, JobRun) else fields.number("A run's id", run)
    if found := JobRun.objects.filter(pk=pk).first():
        return found
    raise NotFound(f"There is no run {pk}.")


def wait(run: RunReference, timeout: Duration | None = None) -> JobRun:
    """Return the run when it is over, however it ended. Raise WaitTimeout after `timeout` seconds."""
    pk = get_run(run).pk
    wait_for(lambda: not JobRun.objects.unfinished().filter(pk=pk).exists(), timeout, f"Run {pk}")
    return get_run(pk)


def resume(run: RunReference, *, current_version: bool = False) -> JobRun:
    """Take up a failed or cancelled run at the step where it ended, in its own version or the current one."""
    with transaction.atomic():
        job = definitions.lock(get_run(run).job)
        current = get_run(run)
        if current.status not in (Status.FAILED, Status.CANCELLED):
            raise WrongState(f"Run {current.pk} is {current.status}; only a failed or cancelled one resumes.")
        if not job.versions.filter(version=current.version).exists():
            raise WrongState(f"Version {current.version} of the job has been purged. Run the job anew.")
        if current_version:
            job = _on_record(job)
            if obstacle := why_not_in_current_version(current):
                raise WrongState(obstacle)
            JobRun.objects.filter(pk=current.pk).update(version=job.version)
        _take_up([current.pk], [job])
        return get_run(current)


@transaction.atomic
def resume_many(runs: Sequence[JobRun]) -> set[int]:
    """Resume runs of active jobs, each in its own version. Return those that could be."""
    jobs = [job for job in _lock_on_record(run.job for run in runs) if job.is_active]
    is_kept = Exists(JobVersion.objects.filter(job=OuterRef("job"), version=OuterRef("version")))
    ended = JobRun.objects.filter(
        is_kept, pk__in=db.listed([run.pk for run in runs]), status__in=[Status.FAILED, Status.CANCELLED]
    )
    active = {job.pk for job in jobs}
    ids = [pk for pk, job_id in ended.values_list("id", "job") if job_id in active]
    _take_up(ids, jobs)
    return {*ids}


def _take_up(run_ids: list[int], locked: list[Job]) -> None:
    unended = {"finished_at": None, "error": "", "exit_code": None, "cancel_requested": False}
    JobRun.objects.filter(pk__in=db.listed(run_ids)).update(status=Status.DUE, was_resumed=True, **unended)
    progress.start_waiting(locked)


def why_not_in_current_version(run: JobRun) -> str | None:
    """The steps that a run has behind it must still be the first, or it would skip one or repeat one."""
    versions_now = JobVersion.objects.filter(Q(version=run.version) | Q(valid_to=None), job=run.job_id)
    steps = dict(versions_now.order_by("version").values_list("version", "steps"))
    if run.version not in steps:
        return f"Version {run.version} of the job has been purged. Run the job anew."
    own, newest = steps[run.version], steps[max(steps)]
    advice = f"Resume it in version {run.version}, or run the job anew."
    if len(newest) <= run.step:
        return f"The current version has no step {run.step + 1}. {advice}"
    # A step that waits for its batch has run, and is not run again.
    passed = run.step + bool(waiting.resumed(Owner(JOB, run.pk, run.step)))
    for number, (done, now) in enumerate(zip(own[:passed], newest, strict=False), start=1):
        if (done["type"], done["data"]) != (now["type"], now["data"]):
            return f"Step {number} has changed since run {run.pk} passed it. {advice}"
    return None


def hold_jobs(runs: Iterable[JobRun]) -> None:
    """Lock the jobs of runs until the commit, even those that have been deleted."""
    jobs = Job.with_deleted.filter(pk__in=db.listed([run.job_id for run in runs])).order_by("id")
    list(jobs.select_for_update(no_key=True).values_list("id"))


def cancel(run: RunReference) -> bool:
    """End a run, interrupting its step. No later step starts. Return False if it was over already."""
    return bool(cancel_many([get_run(run)]))


def cancel_many(runs: Sequence[JobRun]) -> set[int]:
    """Like `cancel`. Return those that were not over."""
    unfinished = JobRun.objects.unfinished().filter(pk__in=db.listed([run.pk for run in runs]))
    with db.transaction():
        hold_jobs(runs)
        ids = set(unfinished.values_list("id", flat=True))
        unfinished.waiting().update(status=Status.CANCELLED, finished_at=db.now())
        if unfinished.update(cancel_requested=True):
            control.cancel(control.owned_ids(JOB, *ids))
            progress.end_abandoned(unfinished)
    return ids
