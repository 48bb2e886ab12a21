"""Jobs and their runs."""

from datetime import datetime
from functools import partial
from typing import Any, Literal
from uuid import UUID

from django.db.models import Q, QuerySet
from ninja import Query, Router, Status
from pydantic import Field

from tasks_app import jobs, models
from tasks_app.core import masking
from tasks_app.http.api import base
from tasks_app.http.api.base import Id, IdempotencyKey, Input, Label, Number, Output, Page, Paging, Request
from tasks_app.http.api.errors import blaming, or_refusal
from tasks_app.http.api.tasks import ATTEMPTS_SHOWN, Attempt
from tasks_app.jobs import params
from tasks_app.jobs.following import open_slots
from tasks_app.jobs.running.runs import read_time
from tasks_app.models.jobs import JOB
from tasks_app.operations import states, wording
from tasks_app.operations.accounts import access
from tasks_app.operations.acting import actions, starts
from tasks_app.operations.acting.bulk_action import Action
from tasks_app.operations.monitoring import diagnosis
from tasks_app.operations.reading import task_rows
from tasks_app.operations.reading.paging import Source

RunStatus = Literal["due", "running", "succeeded", "failed", "cancelled", "skipped"]

router = Router(tags=["jobs"])


class JobSummary(Output):
    id: int
    uuid: UUID
    name: str
    tenant: str | None
    version: int
    is_active: bool
    status: jobs.JobStatus
    schedule: Any
    next_run_at: datetime | None
    last_run_at: datetime | None
    last_success_at: datetime | None
    last_status: str
    run_count: int
    average_duration: float | None


class OpenSlot(Output):
    slot: datetime
    waits_for: dict[str, str] = Field(description="By a job's name, where it stands.")


class Job(JobSummary):
    description: str
    schedule_in_words: str
    steps: Any
    options: Any
    params: dict[str, Any] = Field(description="The defaults of its parameters, masked.")
    missed: str
    overlap: str
    max_parallel_runs: int
    spread: float | None
    expect_success_every: float | None
    last_error: str
    obstacles: list[str] = Field(description="Why it does not run.")
    open_slots: list[OpenSlot] = Field(
        description=f"The newest {open_slots.SLOTS_SHOWN} for which it waits until all its jobs have ended."
    )


class JobRunSummary(Output):
    id: int
    job_id: int
    version: int
    status: RunStatus
    trigger: str
    backfill_id: int | None
    triggered_by: str
    triggered_at: datetime
    slot: datetime | None
    last_slot: datetime | None = Field(description="Of a stretch of skipped slots.")
    slot_count: int
    skip_reason: str
    skip_detail: str = Field(description="What became of a job that it follows.")
    params: dict[str, Any] | None = Field(description="Masked. Null if its job has none.")
    step: int
    started_at: datetime | None
    finished_at: datetime | None
    duration: float | None
    exit_code: int | None
    error: str


class JobRun(JobRunSummary):
    obstacles: list[str]
    attempts: list[Attempt] = Field(description=f"The last {ATTEMPTS_SHOWN} at its steps, oldest first.")


class NewRun(Input):
    slot: Label | None = Field(None, description="The time that it stands for, by default in the job's zone.")
    params: dict[str, Any] = Field({}, description="In the place of the job's defaults.")


AS_USUAL = NewRun(slot=None, params={})  # For a request with no body.


class JobFilters(Paging):
    name: Label | None = None
    tenant: Label | None = None
    status: Literal["active", "inactive", "running", "failing"] | None = None


class JobRunFilters(Paging):
    job: Number | None = None
    backfill: Number | None = None
    status: Literal["unfinished", "succeeded", "failed", "cancelled", "skipped"] | None = None


@router.get("/jobs", response=or_refusal(Page[JobSummary]))
def list_jobs(request: Request, query: Query[JobFilters]) -> Page[JobSummary]:
    found = access.visible(base.viewer(request, models.Job), models.Job.objects.filter(query.equal("name")))
    found = found.filter(tenant__name=query.tenant) if query.tenant else found
    wanted = states.JOBS[query.status].rows if query.status else Q()
    rows, rest = query.rows(Source(found, wanted), _jobs().defer("steps", "description", "last_error"))
    statuses = jobs.statuses(rows)
    items = [
        JobSummary.of(job, status=statuses[job.pk], tenant=job.tenant and job.tenant.name) for job in rows
    ]
    return Page[JobSummary](items=items, next=rest)


@router.get("/jobs/{id}", response=or_refusal(Job))
def read_job(request: Request, id: Id) -> Job:
    job = base.find(base.viewer(request, models.Job), _jobs(), pk=id)
    return Job.of(
        job,
        status=jobs.statuses([job])[job.pk],
        tenant=job.tenant and job.tenant.name,
        schedule_in_words=wording.schedule(job.schedule),
        params=params.shown(job.params) if isinstance(job.params, dict) else {},
        steps=masking.masked_value(job.steps),
        obstacles=list(diagnosis.of_job(job, request.auth)),
        open_slots=[
            OpenSlot(slot=slot, waits_for={each.job.name: each.words for each in missing})
            for slot, _, missing in open_slots.awaited(job)
        ],
    )


@router.post("/jobs/{id}/run", response=or_refusal(JobRun, 200, 201))
def run_job(request: Request, id: Id, body: NewRun = AS_USUAL, key: IdempotencyKey = None) -> Status[JobRun]:
    """Run it as soon as it has room. While such a run is held back, asking again gives the same run."""
    user = base.operator(request, models.Job)
    base.viewer(request, models.JobRun)  # The answer is the run.
    job = base.find(user, _jobs(), pk=id)

    def start() -> int:
        with blaming("slot"):
            slot = read_time("slot", body.slot, job) if body.slot else None
        with blaming("params"):
            return starts.run_job(user, job, base.VIA, slot, body.params).pk

    what = ["run", id] if body == AS_USUAL else ["run", id, body.slot, body.params]
    return base.once(request, key, what, start, partial(_run_details, user))


@router.post("/jobs/{id}/activate", response=or_refusal(Job))
def activate_job(request: Request, id: Id) -> Job:
    return _switch(request, id, is_active=True)


@router.post("/jobs/{id}/deactivate", response=or_refusal(Job))
def deactivate_job(request: Request, id: Id) -> Job:
    return _switch(request, id, is_active=False)


@router.get("/job-runs", response=or_refusal(Page[JobRunSummary]))
def list_job_runs(request: Request, query: Query[JobRunFilters]) -> Page[JobRunSummary]:
    user = base.viewer(request, models.JobRun)
    found = access.visible(user, models.JobRun.objects.filter(query.equal("job")))
    found = found if query.backfill is None else found.filter(backfill_id=query.backfill)
    wanted = states.JOB_RUNS[query.status].rows if query.status else Q()
    source = Source(found.filter(wanted)) if query.status == "unfinished" else Source(found, wanted)
    rows, rest = query.rows(source, models.JobRun.objects.all())
    statuses = states.of_job_runs({run.pk: run.status for run in rows})
    items = [
        JobRunSummary.of(
            run, status=str(statuses[run.pk]), error=masking.masked_text(run.error, "", base.ERROR_EDGE)
        )
        for run in rows
    ]
    return Page[JobRunSummary](items=items, next=rest)


@router.get("/job-runs/{id}", response=or_refusal(JobRun))
def read_job_run(request: Request, id: Id) -> JobRun:
    user = base.viewer(request, models.JobRun)
    return _run_details(user, base.find(user, models.JobRun.objects.all(), pk=id).pk)


@router.post("/job-runs/{id}/cancel", response=or_refusal(JobRun))
def cancel_job_run(request: Request, id: Id) -> JobRun:
    return _act_on_run(request, id, actions.cancel_job_runs)


@router.post("/job-runs/{id}/resume", response=or_refusal(JobRun))
def resume_job_run(request: Request, id: Id) -> JobRun:
    """Take up a failed or cancelled run at the step where it ended."""
    return _act_on_run(request, id, actions.resume_job_runs)


def _jobs() -> QuerySet[models.Job]:
    return models.Job.objects.with_next_run().select_related("tenant")


def _switch(request: Request, job_id: int, *, is_active: bool) -> Job:
    user = base.operator(request, models.Job)
    job = base.find(user, _jobs(), pk=job_id)
    if job.is_active != is_active:
        base.act(user, actions.activate_jobs if is_active else actions.deactivate_jobs, job)
    return read_job(request, job_id)


def _act_on_run(request: Request, run_id: int, action: Action[models.JobRun]) -> JobRun:
    base.act_on(request, models.JobRun, run_id, action)
    return _run_details(request.auth, run_id)


def _run_details(user: access.User, run_id: int) -> JobRun:
    run, live = jobs.get_run(run_id), task_rows.live_step(JOB, run_id)
    return JobRun.of(
        run,
        status=str(states.of_job_runs({run.pk: run.status})[run.pk]),
        error=masking.masked_text(run.error),
        obstacles=diagnosis.of_step(live, user),
        attempts=[*map(Attempt.masked, task_rows.attempts_of_run(run, ATTEMPTS_SHOWN))],
    )
