"""Jobs: their list, each one's page, and what can be done to them."""

from collections import defaultdict
from typing import Any

from django.contrib import admin
from django.db.models import Q, QuerySet
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern, path
from django.utils.html import format_html, format_html_join

from tasks_app import jobs
from tasks_app.admin import action_log, diagnosis, wording
from tasks_app.admin.base import operation
from tasks_app.admin.columns import column, url_of
from tasks_app.admin.job_editing import JobEditing
from tasks_app.admin.job_runs import remark
from tasks_app.admin.lists import Choice, linked
from tasks_app.engine import db
from tasks_app.models import Job, JobRun, Tenant
from tasks_app.templatetags.belfry_admin import NOTHING, badge, when

STRIP_LENGTH = 10
RUNS_SHOWN = 15


class Show(Choice):
    title = parameter_name = "state"
    conditions = {
        "active": ("Active", Q(is_active=True)),
        "inactive": ("Inactive", Q(is_active=False)),
        "running": ("Due or running", Q(id__in=JobRun.objects.unfinished().values("job"))),
        "failing": ("Last run failed", Q(is_active=True, last_status=JobRun.Status.FAILED)),
    }


@admin.register(Job)
class JobAdmin(JobEditing):
    actions = ["run_now", "activate", "deactivate"]
    detail_template = "job.html"
    empty_text = "There are no jobs yet. A job is a list of steps with a schedule."
    list_defer = ("steps", "last_error")
    list_display = [
        *("name", "status"),
        column("schedule", "schedule", wording.schedule),
        "recent_runs",
        column("last_run_at", "last run", when),
        column("next_run_at", "next run", when),
    ]
    list_filter = [Show, linked("tenant", "tenant__name")]
    list_select_related = ["tenant"]
    ordering = ["name", "id"]
    search_fields = ["name"]
    search_help_text = "Part of a job's name."
    tenant_field = "tenant"

    def get_queryset(self, request: HttpRequest) -> QuerySet[Job]:
        visible: Any = super().get_queryset(request)
        return visible.with_next_run()  # type: ignore[no-any-return]

    def get_list_display(self, request: HttpRequest) -> list[Any]:
        return [*self.list_display, *(["tenant"] if Tenant.objects.exists() else [])]

    def get_urls(self) -> list[URLPattern]:
        log = path("actions/", self.admin_site.admin_view(self.log_view), name="tasks_app_action_log")
        return [log, *super().get_urls()]

    def log_view(self, request: HttpRequest) -> HttpResponse:
        return self.page(request, "action_log.html", action_log.context(request) | {"opts": None})

    def prepare(self, request: HttpRequest, rows: list[Any]) -> None:
        statuses, outcomes = jobs.statuses(rows), _recent_outcomes(rows)
        for job in rows:
            job.status, job.outcomes = statuses[job.pk], outcomes[job.pk]

    @admin.display
    def status(self, job: Any) -> str:
        return badge(job.status)

    @admin.display
    def recent_runs(self, job: Any) -> str:
        marks = [(url_of("jobrun", run), status, status, status) for run, status in job.outcomes]
        strip = format_html_join("", '<a href="{}" class="{}" title="{}" aria-label="{}"></a>', marks)
        return format_html('<span class="strip">{}</span>', strip) if marks else NOTHING

    @operation("Run now", done="Started", offered=lambda job: job.is_active)
    def run_now(self, request: HttpRequest, job: Job) -> None:
        jobs.run(job, by=request.user)

    @operation("Activate", done="Activated", offered=lambda job: not job.is_active, together=True)
    def activate(self, request: HttpRequest, rows: list[Job]) -> None:
        jobs.switch_many(rows, is_active=True, by=request.user)

    @operation("Deactivate", done="Deactivated", offered=lambda job: job.is_active, together=True)
    def deactivate(self, request: HttpRequest, rows: list[Job]) -> None:
        jobs.switch_many(rows, is_active=False, by=request.user)

    def details(self, request: HttpRequest, job: Job) -> dict[str, Any]:
        runs = diagnosis.with_shown_status(list(job.runs.order_by("-id")[:RUNS_SHOWN]))
        return {
            "status": jobs.statuses([job])[job.pk],
            "schedule": wording.schedule(job.schedule),
            "next_times": wording.next_times(job.schedule) if job.is_active else [],
            "steps": wording.steps(job.steps),
            "runs": [(run, remark(run)) for run in runs],
            "obstacles": diagnosis.of_job(job),
            "may_change": self.has_change_permission(request, job),
            "may_delete": self.has_delete_permission(request, job),
        }


def _recent_outcomes(listed: list[Job]) -> dict[int, list[tuple[int, str]]]:
    """The ids and statuses of each job's last runs, the oldest first, by one index probe for each job."""
    probes = [
        f"""SELECT * FROM (SELECT job_id, id, status FROM {JobRun._meta.db_table} WHERE job_id = {job.pk:d}
                           ORDER BY id DESC LIMIT {STRIP_LENGTH}) AS latest"""
        for job in listed
    ]
    found = sorted(db.query(" UNION ALL ".join(probes))) if probes else []
    due = diagnosis.not_begun([run_id for _, run_id, status in found if status == JobRun.Status.RUNNING])
    outcomes = defaultdict(list)
    for job_id, run_id, status in found:
        outcomes[job_id].append((run_id, JobRun.Status.DUE if run_id in due else status))
    return outcomes
