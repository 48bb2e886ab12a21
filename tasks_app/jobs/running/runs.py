"""What users can ask of a run, and do to it."""

from collections.abc import Mapping, Sequence
from datetime import UTC, date, datetime, time, timedelta
from typing import Any, NamedTuple

from django.db import transaction
from django.db.models import OuterRef, QuerySet, Subquery

from tasks_app import run_steps
from tasks_app.api.waiting import wait_for
from tasks_app.core.durations import Duration
from tasks_app.core.masking import MASK
from tasks_app.engine import control
from tasks_app.engine.database import bulk, db
from tasks_app.engine.database.dialects import as_json
from tasks_app.engine.database.forking import fork_safe
from tasks_app.engine.tasks import checkpoints
from tasks_app.exceptions import InvalidInput, NotFound, WrongState
from tasks_app.jobs import keeping
from tasks_app.jobs import params as job_params
from tasks_app.jobs.defining import definitions, fields, versions
from tasks_app.jobs.defining.definitions import JobReference
from tasks_app.jobs.running import progress
from tasks_app.jobs.timetable import slots
from tasks_app.models import Job, JobRun, JobVersion
from tasks_app.models.jobs import JOB
from tasks_app.schedules.base import EARLIEST, LATEST
from tasks_app.schedules.parsing import parse_date, parse_time, parse_zone
from tasks_app.schedules.timed import resolve
from tasks_app.schedules.wallclock import TICK
from tasks_app.workflows.messages import CALL_SUFFIX

Status, Trigger = JobRun.Status, JobRun.Trigger
RunReference = JobRun | int
Time = datetime | date | str

_RESUMED = {
    "status": Status.DUE.value,
    "was_resumed": True,
    "cancel_requested": False,
    "finished_at": None,
    "keep_until": None,
    "exit_code": None,
    "error": "",
}


class Request(NamedTuple):
    job: Job
    slot: datetime | None = None
    params: job_params.Values | None = None

    @property
    def key(self) -> tuple[int, datetime | None, str | None]:
        return self.job.pk, self.slot, job_params.stored(self.params)


class Granted(NamedTuple):
    run_id: int
    is_new: bool


@fork_safe
def run(
    job: JobReference,
    *,
    slot: Time | None = None,
    params: Mapping[str, Any] | None = None,
    by: Any = None,
    trigger: str = Trigger.MANUAL,
) -> JobRun:
    """Run an active job as soon as it has room. Asking for the same while it is held back adds no other.

    The steps get the `slot` as their logical time. Without one, they get the time of the request.
    `params` take the place of the job's defaults.
    """
    origin = {"trigger": fields.choice("The trigger", Trigger, trigger), "triggered_by": fields.username(by)}
    with transaction.atomic():
        current = lock_active(job)
        moment = None if slot is None else read_time("slot", slot, current)
        if moment and trigger != Trigger.MANUAL:
            raise InvalidInput("Only a run by hand has a slot of your choice.")
        [granted] = _grant([Request(current, moment, job_params.checked(current, params))], origin)
        return get_run(granted.run_id)


@transaction.atomic
def run_many(wanted: Sequence[Request], *, by: Any = None) -> list[Granted | str]:
    """Like `run`. Return for each request its run, or why it has none."""
    active = {job.pk: job for job in _lock_on_record([each.job.pk for each in wanted]) if job.is_active}

    def checked(request: Request) -> Request | str:
        if (job := active.get(request.job.pk)) is None:
            return "the job is inactive"
        if MASK in as_json(request.params):
            return "its secret parameters are no longer stored, so run the job with parameters"
        try:
            return Request(job, request.slot, request.params and job_params.checked(job, request.params))
        except InvalidInput as refusal:
            return str(refusal)

    answers = [*map(checked, wanted)]
    origin = {"trigger": Trigger.MANUAL.value, "triggered_by": fields.username(by)}
    granted = iter(_grant([each for each in answers if isinstance(each, Request)], origin))
    return [each if isinstance(each, str) else next(granted) for each in answers]


def _grant(wanted: list[Request], origin: dict[str, str]) -> list[Granted]:
    locked = {each.job.pk: each.job for each in wanted}
    waiting = JobRun.objects.requested({each.slot for each in wanted}).filter(job__in=db.id_list([*locked]))
    # In order of id, the database would be invited to walk through a job's whole history.
    newest_first = sorted(waiting.values_list("id", "job", "slot", "given_params"), reverse=True)
    ids = {Request(locked[job], slot, given).key: pk for pk, job, slot, given in newest_first}
    new = {each.key: each for each in wanted if each.key not in ids}
    rows = [
        {"job_id": job.pk, "version": job.version, "status": Status.DUE.value, "slot": slot, **origin}
        | job_params.columns(job, given)
        for job, slot, given in new.values()
    ]
    unclaimed = dict(zip(new, bulk.insert_rows(JobRun, rows), strict=True))
    ids |= unclaimed
    progress.start_waiting(locked.values())
    return [Granted(ids[each.key], unclaimed.pop(each.key, None) is not None) for each in wanted]


def _lock_on_record(job_ids: Sequence[int]) -> list[Job]:
    locked: QuerySet[Any] = definitions.lock_many(job_ids).only(*progress.JOB_FIELDS)
    return [*map(_on_record, locked.annotate(on_record=versions.ON_RECORD))]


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
    """A time with no zone is in that of the job's schedule. A date is its first instant, or its last.

    A time of day alone is the last such time, since a run by hand makes up for a slot that has passed.
    """
    zone, now = parse_zone(slots.zone_of(job)), db.now()
    if isinstance(given, str):
        today = now.astimezone(zone).date()
        given = parse_date(given, today) or parse_time(given, now=now, tz=zone, past=True)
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
    found = get_run(run)
    definitions.get(found.job)  # A deleted job is NotFound.
    run_steps.require_resumed(found, resume_many([found], current_version=current_version))
    return get_run(found)


@transaction.atomic
def resume_many(runs: Sequence[JobRun], *, current_version: bool = False) -> run_steps.Refusals:
    jobs = {job.pk: job for job in _lock_on_record([run.job_id for run in runs])}
    ids, rows, changed = [run.pk for run in runs], [], []

    def take_up(run: JobRun) -> str | None:
        if not (job := jobs.get(run.job_id)):
            return "the job has been deleted"
        if obstacle := _obstacle(run, job if current_version else None):
            return obstacle
        rows.append({"id": run.pk, "version": job.version if current_version else run.version, **_RESUMED})
        if current_version and _has_other_data(run, job):
            changed.append(run.pk)
        return None

    refusals = run_steps.resume(ids, _with_own_steps(ids), take_up)
    bulk.update_rows(JobRun, rows)
    checkpoints.forget_owned(JOB, changed)
    progress.start_waiting(jobs.values())
    return refusals


def can_resume(run: JobRun, *, current_version: bool) -> bool:
    """Whether the versions of its job let a run be resumed."""
    return not any(_obstacle(own, run.job if current_version else None) for own in _with_own_steps([run.pk]))


def _with_own_steps(run_ids: list[int]) -> QuerySet[JobRun]:
    own_version = JobVersion.objects.filter(job=OuterRef("job"), version=OuterRef("version"))
    runs = JobRun.objects.filter(pk__in=db.id_list(run_ids))
    runs = runs.only("job", "status", "version", "step", "awaited_batch", "emptied_at", "given_params")
    return runs.annotate(
        own_steps=Subquery(own_version.values("steps")), own_defaults=Subquery(own_version.values("params"))
    )


def _obstacle(run: JobRun, current: Job | None) -> str | None:
    """To go on in the `current` version, that must begin with the steps that the run has passed."""
    if (own := vars(run)["own_steps"]) is None:
        return "the version of the job has been purged"
    if current is None:
        return None
    advice = "resume in the earlier version, or run the job anew"
    if len(current.steps) <= run.step:
        return f"the current version has no step {run.step + 1}; {advice}"
    passed = own[: run.step + bool(run.awaited_batch)]
    for number, (done, now) in enumerate(zip(passed, current.steps, strict=False), start=1):
        if (done["type"], done["data"]) != (now["type"], now["data"]):
            return f"step {number} has changed since it ran; {advice}"
    if _has_other_data(run, current) and own[run.step]["type"].endswith(CALL_SUFFIX):
        return f"step {run.step + 1} would go on with a workflow run that has the earlier arguments; {advice}"
    return None


def _has_other_data(run: JobRun, current: Job) -> bool:
    """Whether the step at which the run stopped is now the same task with other arguments or parameters."""
    given = run.given_params or {}
    has_other_params = (vars(run)["own_defaults"] or {}) | given != (current.params or {}) | given
    new, own = current.steps[run.step], vars(run)["own_steps"][run.step : run.step + 1]
    return any(old["type"] == new["type"] and (has_other_params or old["data"] != new["data"]) for old in own)


def cancel(run: RunReference) -> bool:
    """End a run, interrupting its step. No later step starts. Return False if it was over already."""
    return bool(cancel_many([get_run(run).pk]))


def cancel_many(run_ids: Sequence[int]) -> set[int]:
    """Like `cancel`. Return those that were not over."""
    runs = JobRun.objects.filter(pk__in=db.id_list(run_ids))
    with db.transaction():
        jobs = Job.with_deleted.filter(pk__in=db.id_list([*runs.values_list("job", flat=True)]))
        list(jobs.order_by("id").select_for_update(no_key=True).values_list("id"))
        ids = set(runs.unfinished().values_list("id", flat=True))
        unstarted = JobRun.objects.filter(id__in=db.id_list([*runs.waiting().values_list("id", flat=True)]))
        if unstarted.update(status=Status.CANCELLED, finished_at=db.now()):
            keeping.note_ends([*unstarted.values_list("id", flat=True)])
            progress.tell_followers(unstarted.followed())
        control.cancel(control.owned_ids(JOB, *ids))
        if runs.unfinished().update(cancel_requested=True):  # Their steps are running, or gone.
            progress.end_abandoned(runs)
    return ids
