"""Runs as instances, and the live status of every job. Both are ready to be sent as JSON."""

from collections import Counter
from datetime import UTC, datetime
from typing import Any, TypedDict

from tasks_app.jobs.defining import versions
from tasks_app.jobs.records.reading import PAGE_SIZE, sliced
from tasks_app.jobs.records.record import Action, schedule_of
from tasks_app.models import Job, JobRun, JobVersion
from tasks_app.models.jobs import tenants_of

Row = dict[str, str | int | None]
Status = JobRun.Status
_HAS_FIRED = [Status.RUNNING, Status.SUCCEEDED, Status.FAILED, Status.CANCELLED]
_STATUSES: dict[str, str] = {Status.RUNNING: "starting", Status.SUCCEEDED: "succeeded"}


class _Reply(TypedDict):
    success: bool
    message: str


class InstanceList(_Reply):
    instances: list[Row]
    total_available_count: int


class SchedulerStatus(_Reply):
    jobs: list[Row]
    total_running: int
    total_active: int


def instance_list(user: Any = None, *, offset: int = 0, limit: int = PAGE_SIZE) -> InstanceList:
    """The runs that the user may see, or all of them, the newest first. Skipped slots are not runs."""
    runs = JobRun.objects.filter(status__in=_HAS_FIRED)
    if user is not None and (tenants := tenants_of(user)) is not None:
        runs = runs.filter(job__tenant__in=tenants)
    page = list(sliced(runs.prefetch_related("job").order_by("-triggered_at", "-id"), offset, limit))
    own_versions = versions.of_runs(page)
    instances = [_instance(run, own_versions.get(run.pk)) for run in page]
    return {"success": True, "message": "", "instances": instances, "total_available_count": runs.count()}


def scheduler_status(user: Any = None) -> SchedulerStatus:
    """Every job that the user may see, or all of them, inactive ones too."""
    jobs = Job.objects.with_next_run() if user is None else Job.objects.visible_to(user).with_next_run()
    running = list(JobRun.objects.under_way().order_by("id").values_list("job", "triggered_at"))
    counts, newest = Counter(job_id for job_id, _ in running), dict(running)
    listed = [
        _status(job, counts[job.pk], newest.get(job.pk)) for job in jobs.order_by("name", "id").iterator()
    ]
    return {
        "success": True,
        "message": "",
        "jobs": listed,
        "total_running": sum(int(job["running_count"] or 0) for job in listed),
        "total_active": sum(bool(job["is_active"]) for job in listed),
    }


def _instance(run: JobRun, version: JobVersion | None) -> Row:
    job = run.job
    definition = version or job  # The version may have been purged.
    elapsed = run.finished_at - run.triggered_at if run.finished_at else None
    return {
        "id": run.pk,
        "tenant_id": job.tenant_id,
        "party_id": str(definition.party_id) if definition.party_id else None,
        "job_definition_id": str(job.uuid),
        "job_name": str(job.uuid) if job.deleted_at else job.name,
        "action_type": Action.of(definition).action_type,
        "status": _STATUSES.get(run.status, "failed"),
        "triggered_at": _iso(run.triggered_at),
        "started_at": _iso(run.started_at or run.admitted_at or run.triggered_at),
        "completed_at": _iso(run.finished_at) if run.finished_at else None,
        "duration_ms": None if elapsed is None else round(elapsed.total_seconds() * 1000),
        "error_message": run.error or ("Cancelled." if run.status == Status.CANCELLED else ""),
    }


def _status(job: Job, running_count: int, running_since: datetime | None) -> Row:
    status: Row = {
        "job_definition_id": str(job.uuid),
        "job_name": job.name,
        "description": job.description,
        "schedule_expression": schedule_of(job)[0],
        "is_active": job.is_active,
        "running_count": running_count,
    }
    if running_since:
        status |= {"last_run_at": _iso(running_since), "last_run_status": "starting"}
    elif job.last_run_at:
        status |= {
            "last_run_at": _iso(job.last_run_at),
            "last_run_status": _STATUSES.get(job.last_status, "failed"),
        }
    if job.is_active and job.next_run_at:
        status["next_fire_at"] = _iso(job.next_run_at)
    return status


def _iso(moment: datetime) -> str:
    return moment.astimezone(UTC).isoformat().replace("+00:00", "Z")
