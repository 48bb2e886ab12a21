"""What users can ask of a run, and do to it."""

from typing import Any

from django.db import transaction

from tasks_app.api.handles import wait_for
from tasks_app.core.durations import Duration
from tasks_app.engine import bulk, control, db
from tasks_app.exceptions import NotFound, WrongState
from tasks_app.jobs import definitions, fields, progress, versions
from tasks_app.jobs.definitions import JobReference
from tasks_app.models import Job, JobRun
from tasks_app.models.jobs import JOB

Status, Trigger = JobRun.Status, JobRun.Trigger
RunReference = JobRun | int


def run(job: JobReference, *, by: Any = None, trigger: str = Trigger.MANUAL) -> JobRun:
    """Run an active job as soon as it has room. Asking again while that run is held back adds no other."""
    request = {"trigger": fields.choice("The trigger", Trigger, trigger), "triggered_by": fields.username(by)}
    with transaction.atomic():
        current = definitions.lock(job)
        if not current.on_record:
            versions.record_external_changes(Job.objects.filter(pk=current.pk))
            current = definitions.lock(current)
        if not current.is_active:
            raise WrongState(f"The job {current.name!r} is inactive. Activate it first.")
        # `first()` would order by id, which invites a walk through the job's whole history.
        run_id = min(current.runs.requested().values_list("id", flat=True), default=None)
        if run_id is None:
            row = {"job_id": current.pk, "version": current.version, "status": Status.DUE, **request}
            [run_id] = bulk.insert_rows(JobRun, [row])
        progress.start_waiting([current])
        return get_run(run_id)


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


def resume(run: RunReference) -> JobRun:
    """Take up a failed or cancelled run again at the step where it ended, in the version that it ran."""
    with transaction.atomic():
        job = definitions.lock(get_run(run).job)
        current = get_run(run)
        if current.status not in (Status.FAILED, Status.CANCELLED):
            raise WrongState(f"Run {current.pk} is {current.status}; only a failed or cancelled one resumes.")
        if not job.versions.filter(version=current.version).exists():
            raise WrongState(f"Version {current.version} of the job has been purged. Run the job anew.")
        unended = {"finished_at": None, "error": "", "exit_code": None, "cancel_requested": False}
        JobRun.objects.filter(pk=current.pk).update(status=Status.DUE, was_resumed=True, **unended)
        progress.start_waiting([job])
        return get_run(current)


def cancel(run: RunReference) -> bool:
    """End a run, interrupting its step. No later step starts. Return False if it was over already."""
    found = get_run(run)
    unfinished = JobRun.objects.unfinished().filter(pk=found.pk)
    with db.transaction():
        list(Job.with_deleted.select_for_update(no_key=True).filter(pk=found.job_id).values("id"))
        if unfinished.waiting().update(status=Status.CANCELLED, finished_at=db.now()):
            return True
        if not unfinished.update(cancel_requested=True):
            return False
        if not control.cancel_owned(JOB, found.pk):
            progress.end_abandoned(unfinished)
    return True
