"""Running a job for past slots."""

from datetime import datetime
from typing import Any

from django.db.models import Count
from ninja import Query, Router, Status
from pydantic import Field, StrictBool

from tasks_app import jobs, models
from tasks_app.http.api import base
from tasks_app.http.api.base import Id, Input, Label, Number, Output, Page, Paging, Request
from tasks_app.http.api.errors import blaming, or_refusal
from tasks_app.jobs import params
from tasks_app.jobs.running.runs import read_time
from tasks_app.operations.accounts import access
from tasks_app.operations.acting import actions, starts
from tasks_app.operations.reading.paging import Source

router = Router(tags=["backfills"])


class NewBackfill(Input):
    job: Number
    start: Label = Field(description="A date or a time, by default in the job's zone.")
    end: Label = Field(description="A date includes all of that day.")
    rerun: StrictBool = Field(False, description="Also run the slots that have succeeded.")
    dry_run: StrictBool = False
    params: dict[str, Any] = Field({}, description="For each run, in the place of the job's defaults.")


class Plan(Output):
    id: int | None = Field(description="Null for a dry run, or if there is no slot to run.")
    slots: list[datetime]
    succeeded: list[datetime] = Field(description="Left out.")
    unfinished: list[datetime] = Field(description="Left out, since they are due or running already.")


class Backfill(Output):
    id: int
    job_id: int
    triggered_by: str
    triggered_at: datetime
    runs: dict[str, int] = Field(description="How many have each status, with those of jobs that follow.")


class BackfillFilters(Paging):
    job: Number | None = None


@router.post("/backfills", response=or_refusal(Plan, 200, 201))
def start_backfill(request: Request, body: NewBackfill) -> Status[Plan]:
    """Asking again adds no run for a slot that is due, running or, without `rerun`, has succeeded."""
    user = base.operator(request, models.Job)
    job = base.find(user, models.Job.objects.all(), pk=body.job)
    with blaming("start"):
        read_time("start", body.start, job)
    with blaming("params"):
        params.checked(job, body.params)
    with blaming("end"):
        if body.dry_run:
            plan = jobs.backfill(job, body.start, body.end, rerun=body.rerun, dry_run=True)
        else:
            plan = starts.backfill_job(
                user, job, body.start, body.end, body.rerun, via=base.VIA, params=body.params
            )
    return Status(201 if plan.id else 200, Plan.of(plan))


@router.get("/backfills", response=or_refusal(Page[Backfill]))
def list_backfills(request: Request, query: Query[BackfillFilters]) -> Page[Backfill]:
    user = base.viewer(request, models.JobRun)
    firsts = access.visible(user, models.JobRun.objects.backfills().filter(query.equal("job")))
    rows, rest = query.rows(Source(firsts), models.JobRun.objects.all())
    return Page[Backfill](items=_counted(user, rows), next=rest)


@router.get("/backfills/{id}", response=or_refusal(Backfill))
def read_backfill(request: Request, id: Id) -> Backfill:
    user = base.viewer(request, models.JobRun)
    return _counted(user, [base.find(user, models.JobRun.objects.backfills(), "backfill", pk=id)])[0]


@router.post("/backfills/{id}/cancel", response=or_refusal(Backfill))
def cancel_backfill(request: Request, id: Id) -> Backfill:
    user = base.operator(request, models.JobRun)
    base.act(
        user, actions.cancel_backfills, base.find(user, models.JobRun.objects.backfills(), "backfill", pk=id)
    )
    return read_backfill(request, id)


def _counted(user: access.User, firsts: list[models.JobRun]) -> list[Backfill]:
    counts: dict[int, dict[str, int]] = {run.pk: {} for run in firsts}
    runs = access.visible(user, models.JobRun.objects.filter(backfill_id__in=counts))
    for backfill_id, status, number in runs.values_list("backfill_id", "status").annotate(number=Count("*")):
        counts[backfill_id or 0][status] = number
    return [Backfill.of(run, runs=counts[run.pk]) for run in firsts]
