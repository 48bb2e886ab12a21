"""Jobs: their list, each one's page, and what can be done to them."""

from datetime import timedelta
from typing import Any
from zoneinfo import ZoneInfo

from django import forms
from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.utils.html import format_html, format_html_join

from tasks_app.admin.base import Buttons, Context, offer
from tasks_app.admin.columns import column, tenant_column
from tasks_app.admin.guard import require
from tasks_app.admin.job_editing import JobEditing
from tasks_app.admin.job_runs import remark, with_shown_status
from tasks_app.admin.job_slots import JobSlots
from tasks_app.admin.lists import Choice, linked
from tasks_app.core.durations import format_duration
from tasks_app.core.notation import parse_id, time_with_zone
from tasks_app.jobs import params
from tasks_app.jobs.following import open_slots
from tasks_app.jobs.timetable import links, slots
from tasks_app.jobs.timetable.slots import has_slots
from tasks_app.models import Job, Tenant
from tasks_app.operations import states, wording
from tasks_app.operations.accounts import access
from tasks_app.operations.acting import action_log, actions
from tasks_app.operations.monitoring import diagnosis
from tasks_app.operations.reading import job_rows
from tasks_app.schedules.after import ENDINGS
from tasks_app.templatetags.belfry_admin import NOTHING, badge, list_url, when

STRIP_LENGTH = 10
RUNS_SHOWN = 15
FOLLOWERS_SHOWN = 50
LOG_ROWS = 100
DELETING = (
    "A deleted job fires no more, and its name is free. A run that has begun goes on. Runs that still wait "
    "for their turn are dropped, a backfill's too. Its history stays until it is purged."
)
MOVING = "The tenant's members will see a job's earlier runs and versions too."


class MoveForm(forms.Form):
    tenant = forms.ModelChoiceField(
        Tenant.objects.order_by("name"), required=False, empty_label="None: a system job"
    )


class Show(Choice):
    title = parameter_name = "state"
    conditions = states.JOBS


class JobAdmin(JobEditing, JobSlots):
    run_now = offer(actions.run_jobs)
    activate = offer(actions.activate_jobs)
    deactivate = offer(actions.deactivate_jobs)
    move = offer(actions.move_jobs, permission="move", form=MoveForm, note=MOVING)
    delete = offer(actions.delete_jobs, permission="delete", confirm=True, note=DELETING)
    actions = ["run_now", "activate", "deactivate", "move", "delete"]
    action_fields = ("name", "is_active", "deleted_at", "origin", "steps", "tenant__name")
    detail_template = "job.html"
    empty_text = "There are no jobs yet. A job is a list of steps with a schedule."
    list_defer = ("description", "last_error")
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

    def get_queryset(self, request: HttpRequest) -> QuerySet[Job]:
        visible: Any = super().get_queryset(request)
        return visible.with_next_run()  # type: ignore[no-any-return]

    def get_list_display(self, request: HttpRequest) -> list[Any]:
        return [*self.list_display, *tenant_column("tenant")]

    def has_move_permission(self, request: HttpRequest) -> bool:
        return (
            access.is_operator(request.user)
            and self.has_change_permission(request)
            and Tenant.objects.exists()
        )

    def buttons(self, request: HttpRequest, row: Job) -> Buttons:
        buttons = super().buttons(request, row)
        buttons.labels.pop("delete", None)  # Its page has a link, which leads back to the list afterwards.
        if row.runs.requested().filter(given_params=None).exists():
            buttons.labels.pop("run_now", None)
        return buttons

    def delete_view(self, request: HttpRequest, object_id: str, extra_context: Any = None) -> HttpResponse:
        job = self.find(request, object_id)
        require(self.has_delete_permission(request, job))
        context: Context = {"action": "delete", "note": DELETING, "next": list_url("job")}
        return self.ask(request, actions.delete_jobs, [job.pk], context)

    def log_view(self, request: HttpRequest) -> HttpResponse:
        require(access.may_read_log(request.user))
        entries = action_log.newest(LOG_ROWS, parse_id(request.GET.get("before", "")))
        older = len(entries) == LOG_ROWS and entries[-1].pk
        context: Context = {"title": "Action log", "entries": entries, "older": older, "opts": None}
        return self.page(request, "action_log.html", context)

    def prepare(self, request: HttpRequest, rows: list[Any]) -> None:
        statuses, outcomes = states.of_jobs(rows), job_rows.last_runs(rows, STRIP_LENGTH)
        for job in rows:
            job.status, job.outcomes = statuses[job.pk], outcomes[job.pk]

    @admin.display
    def status(self, job: Any) -> str:
        return badge(job.status)

    @admin.display
    def recent_runs(self, job: Any) -> str:
        runs = list_url("jobrun")  # Reversing each run's URL would take a quarter of the page's time.
        marks = [(f"{runs}{run}/change/", status, status, status) for run, status in job.outcomes]
        strip = format_html_join("", '<a href="{}" class="{}" title="{}" aria-label="{}"></a>', marks)
        return format_html('<span class="strip">{}</span>', strip) if marks else NOTHING

    def details(self, request: HttpRequest, job: Job) -> Context:
        runs = with_shown_status(list(job.runs.order_by("-id")[:RUNS_SHOWN]))
        offset = slots.offset(job.pk, job.spread)
        after, awaited = links.after_of(job.schedule), open_slots.awaited(job)
        followers = list(links.followers(job).only("name", "schedule", "is_active")[: FOLLOWERS_SHOWN + 1])
        return {
            "status": states.of_jobs([job])[job.pk],
            "schedule": wording.schedule(job.schedule),
            "next_times": wording.next_times(job.schedule, offset) if job.is_active else [],
            "offset": format_duration(offset),
            "spread": format_duration(timedelta(seconds=job.spread or 0)),
            "leaders": links.leaders(job).only("name") if after else [],
            "waits_for_all": after and after.waits_for_all,
            "followers": [(each, _condition(each)) for each in followers[:FOLLOWERS_SHOWN]],
            "has_more_followers": len(followers) > FOLLOWERS_SHOWN,
            "awaited": [(time_with_zone(each.slot, ZoneInfo(each.zone)), each.missing) for each in awaited],
            "has_older_slots": len(awaited) == open_slots.SLOTS_SHOWN,
            "may_run": job.is_active and self.has_operate_permission(request),
            "has_slots": has_slots(job),
            "steps": wording.steps(job.steps),
            "options": wording.job_options(job),
            "params": params.shown(job.params),
            "runs": [(run, remark(run)) for run in runs],
            "obstacles": list(diagnosis.of_job(job, request.user)),
            "may_change": self.has_change_permission(request, job),
            "may_delete": self.has_delete_permission(request, job) and not followers,
        }


def _condition(follower: Job) -> str:
    """When a follower runs, as the page of one of its jobs says it."""
    if (after := links.after_of(follower.schedule)) is None:
        return "whose schedule is not valid"
    others = len(after.jobs) - 1 if after.waits_for_all else 0
    too = "so does the other job" if others == 1 else f"so do the {others} other jobs"
    return f"when this job {ENDINGS[after.on]}" + (f", and {too} that it waits for" if others else "")
