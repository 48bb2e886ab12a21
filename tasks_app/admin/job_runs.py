"""The runs of jobs, and the slots that were skipped."""

from typing import Any
from zoneinfo import ZoneInfo

from django.contrib import admin
from django.http import HttpRequest
from django.utils.html import format_html

from tasks_app.admin.base import BelfryAdmin, Buttons, Context, offer
from tasks_app.admin.columns import brief, column, tenant_column
from tasks_app.admin.lists import Choice, as_id, linked
from tasks_app.jobs.running.runs import can_resume
from tasks_app.jobs.timetable import slots
from tasks_app.models import Job, JobRun
from tasks_app.models.jobs import JOB
from tasks_app.operations import states
from tasks_app.operations.accounts import access
from tasks_app.operations.acting import actions
from tasks_app.operations.monitoring import diagnosis
from tasks_app.operations.reading import task_rows
from tasks_app.operations.reading.job_timeline import timeline_of
from tasks_app.templatetags.belfry_admin import badge, duration, exactly, url_of, when

Status = JobRun.Status


class RunState(Choice):
    title = parameter_name = "status"
    conditions = states.JOB_RUNS

    @property
    def is_indexed(self) -> bool:
        return self.value() == "unfinished"


def with_shown_status(runs: list[JobRun]) -> list[JobRun]:
    statuses = states.of_job_runs({run.pk: run.status for run in runs})
    for run in runs:
        took = run.duration if run.started_at else None
        zone = ZoneInfo(run.slot_zone or slots.zone_of(run.job))
        time = run.slot or run.triggered_at
        vars(run).update(shown_status=statuses[run.pk], time=time, zone=zone, took=took)
    return runs


def job_name(request: HttpRequest, job_id: int) -> object:
    return access.visible(request.user, Job.with_deleted.filter(pk=job_id)).first() or "An unknown job"


def remark(run: JobRun) -> str:
    if run.status != Status.SKIPPED:
        return brief(run.error)
    slots = f" ({run.slot_count:,} slots)" if run.slot_count > 1 else ""
    return run.why_skipped + slots


class JobRunAdmin(BelfryAdmin):
    resume = offer(actions.resume_job_runs)
    resume_as_mended = offer(actions.resume_job_runs_as_mended)
    cancel_backfill = offer(
        actions.cancel_backfills,
        confirm=True,
        note="Every run of the backfill that is not over will be cancelled.",
    )
    run_again = offer(actions.repeat_job_runs)
    cancel = offer(actions.cancel_job_runs, confirm=True)
    actions = ["resume", "resume_as_mended", "run_again", "cancel", "cancel_backfill"]
    action_fields = (
        *("status", "finished_at", "cancel_requested", "version", "step", "slot", "backfill_id"),
        *("job__name", "job__is_active", "job__deleted_at", "job__version", "job__tenant__name"),
        *("given_params", "emptied_at"),
    )
    detail_template = "job_run.html"
    empty_text = "No job has run yet."
    list_defer = ("job__steps", "job__description", "job__last_error")
    list_display = [
        column("id", "run", "#{}".format),
        column("shown_status", "status", badge),
        *("job_link", "trigger", "time"),
        column("finished_at", "finished", when),
        column("took", "duration", duration),
        remark,
    ]
    list_filter = [
        RunState,
        linked("job", read=as_id, indexed=True, show=job_name),
        linked("backfill", "backfill_id", read=as_id, indexed=True),
        linked("tenant", "job__tenant__name"),
    ]
    list_select_related = ["job__tenant"]
    ordering = ["-id"]
    scan_by = "id"
    search_fields = ["job__name"]
    search_help_text = "Part of a job's name."

    def get_list_display(self, request: HttpRequest) -> list[Any]:
        return [*self.list_display, *tenant_column("job.tenant")]

    def prepare(self, request: HttpRequest, rows: list[Any]) -> None:
        with_shown_status(rows)

    @admin.display(description="for")
    def time(self, run: Any) -> str:
        return exactly(run.time, run.zone)

    @admin.display(description="job")
    def job_link(self, run: JobRun) -> str:
        if run.job.deleted_at:
            return f"{run.job.name} (deleted)"
        return format_html('<a href="{}">{}</a>', url_of("job", run.job_id), run.job.name)

    def buttons(self, request: HttpRequest, run: JobRun) -> Buttons:
        buttons = super().buttons(request, run)
        for name, current_version in ("resume", False), ("resume_as_mended", True):
            if name in buttons.labels and not can_resume(run, current_version=current_version):
                del buttons.labels[name]
        if not (run.backfill_id and JobRun.objects.unfinished().filter(backfill_id=run.backfill_id).exists()):
            buttons.labels.pop("cancel_backfill", None)
        if "resume" in buttons.labels and run.version != run.job.version:
            buttons.labels["resume"] = f"Resume in version {run.version}"
        return buttons

    def details(self, request: HttpRequest, run: JobRun) -> Context:
        self.prepare(request, [run])
        live = task_rows.live_step(JOB, run.pk)
        obstacles = diagnosis.of_step(live, request.user) if live else []
        if not live and run.status == Status.DUE:
            obstacles = ["It waits for an earlier run of the job to end."]
        timeline = [] if run.status == Status.SKIPPED else timeline_of(run, live)
        return {"job_link": self.job_link(run), "timeline": timeline, "obstacles": obstacles}
