"""The pages that write a job: its form and its versions."""

from datetime import timedelta
from typing import Any

from django.contrib import admin, messages
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect
from django.shortcuts import render
from django.utils.decorators import method_decorator
from django.views.decorators.http import require_POST

from tasks_app import jobs
from tasks_app.admin import versions
from tasks_app.admin.base import BelfryAdmin, Context
from tasks_app.admin.forms.jobs import JobForm, SpreadForm
from tasks_app.admin.forms.schedules import ScheduleForm
from tasks_app.admin.forms.steps import AgentForm
from tasks_app.admin.guard import require
from tasks_app.core.durations import format_duration
from tasks_app.core.notation import parse_id
from tasks_app.exceptions import AlreadyExists, BelfryError, VersionConflict
from tasks_app.jobs.timetable import slots
from tasks_app.models import Job
from tasks_app.operations import wording
from tasks_app.operations.accounts import access
from tasks_app.operations.acting import action_log
from tasks_app.templatetags.belfry_admin import url_of


class JobEditing(BelfryAdmin):
    def has_add_permission(self, request: HttpRequest) -> bool:
        has_a_place = self.has_view_permission(request) and access.tenants(request.user) != []
        return has_a_place and admin.ModelAdmin.has_add_permission(self, request)

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return admin.ModelAdmin.has_change_permission(self, request) and _may_rewrite(request, obj)

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return admin.ModelAdmin.has_delete_permission(self, request) and _may_rewrite(request, obj)

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        return super().changelist_view(request, {"may_add_agent": self._may_add_agent(request)})

    def _may_add_agent(self, request: HttpRequest) -> bool:
        return self.has_add_permission(request) and access.may(request.user, access.WRITE_PRIVILEGED)

    def add_view(self, request: HttpRequest, form_url: str = "", extra_context: Any = None) -> HttpResponse:
        require(self.has_add_permission(request))
        return self._write(request, "Add a job", JobForm(request, None))

    def add_agent_view(self, request: HttpRequest) -> HttpResponse:
        require(self._may_add_agent(request))
        return self._write(request, "Add a generic agent", JobForm(request, None, as_agent=True))

    def edit_view(self, request: HttpRequest, job_id: int) -> HttpResponse:
        deleted = access.visible(request.user, Job.with_deleted.filter(pk=job_id, deleted_at__isnull=False))
        if request.method == "POST" and (job := deleted.first()):
            require(self.has_view_permission(request) and self.has_change_permission(request, job))
        else:
            job = self._changeable(request, job_id)
        return self._write(request, f"Edit {job}", JobForm(request, job))

    def _changeable(self, request: HttpRequest, job_id: int) -> Job:
        job: Job = self.find(request, str(job_id))
        require(self.has_change_permission(request, job))
        return job

    def _write(self, request: HttpRequest, title: str, form: JobForm) -> HttpResponse:
        is_stale, is_deleted = False, bool(form.job and form.job.deleted_at)
        may_add = self.has_add_permission(request)
        anew = is_deleted and may_add and "anew" in request.POST
        if form.is_valid() and (anew or not is_deleted):
            try:
                return self._saved(request, None if anew else form.job, form.save(anew=anew))
            except BelfryError as refusal:
                is_stale = isinstance(refusal, VersionConflict) and not isinstance(refusal, AlreadyExists)
                form.refuse(refusal)
        context: Context = {
            "title": title,
            "form": form,
            "row": form.job,
            "is_stale": is_stale,
            "may_add": may_add,
            "task_types": access.suggested_types(request.user),
        }
        return self.page(request, "job_form.html", context)

    def _saved(self, request: HttpRequest, before: Job | None, job: Job) -> HttpResponse:
        if before and before.version == job.version:
            messages.info(request, "Nothing was changed.")
        else:
            flag = action_log.CHANGE if before else action_log.ADDITION
            action_log.record(request.user, [job], f"Saved version {job.version}.", flag)
            messages.success(request, f"Saved “{job}” as version {job.version}.")
        return HttpResponseRedirect(url_of("job", job.pk))

    @method_decorator(require_POST)
    def preview_schedule_view(self, request: HttpRequest) -> HttpResponse:
        require(self.has_view_permission(request))
        form, timing = ScheduleForm(request.POST, {}), SpreadForm(request.POST)
        context: Context = {"form": form, "timing": timing}
        if form.is_valid() and timing.is_valid():
            # The delay follows from the job's id, so that of a new job is not known yet.
            job_id, spread = parse_id(request.GET.get("job", "")), timing.cleaned_data["spread"]
            offset = slots.offset(job_id, spread) if job_id else slots.NO_OFFSET
            context |= {
                "words": wording.schedule(form.cleaned_data),
                "times": wording.next_times(form.cleaned_data, offset),
                "spread": spread and format_duration(timedelta(seconds=spread)),
                "offset": job_id and format_duration(offset),
            }
        return render(request, "admin/tasks_app/parts/schedule_preview.html", context)

    @method_decorator(require_POST)
    def preview_matches_view(self, request: HttpRequest) -> HttpResponse:
        require(self.has_view_permission(request) and access.may(request.user, access.WRITE_PRIVILEGED))
        job = self.find(request, request.GET["job"]) if request.GET.get("job") else None
        forms = {step.key: step.form for step in JobForm(request, job).steps}
        if not isinstance(form := forms.get(request.POST.get("key", "")), AgentForm):
            raise Http404
        try:
            context = {"preview": form.preview(), "limit": form.cleaned_data["limit"]}
        except BelfryError as refusal:
            context = {"refusal": refusal}
        return render(request, "admin/tasks_app/parts/matches.html", context)

    def history_view(self, request: HttpRequest, object_id: str, extra_context: Any = None) -> HttpResponse:
        job = self.find(request, object_id)
        history = versions.history(job, parse_id(request.GET.get("before", "")))
        context: Context = {
            "title": f"Versions of {job}",
            "row": job,
            "history": history,
            "older": len(history) == versions.PAGE_ROWS and history[-1][0].version,
            "may_change": self.has_change_permission(request, job),
        }
        return self.page(request, "job_versions.html", context)

    @method_decorator(require_POST)
    def restore_view(self, request: HttpRequest, job_id: int, version: int, current: int) -> HttpResponse:
        job = self._changeable(request, job_id)
        if (earlier := job.versions.filter(version=version).first()) is None:
            raise Http404(f"The job has no version {version}. It may have been purged.")
        try:
            access.check_definition(request.user, earlier.steps, earlier.options, job)
            return self._saved(
                request, job, jobs.restore(job, version, by=request.user, expected_version=current)
            )
        except BelfryError as refusal:
            messages.error(request, str(refusal))
            return HttpResponseRedirect(url_of("job", job.pk))

    def get_actions(self, request: HttpRequest, action_location: Any = None) -> Any:
        actions = super().get_actions(request, action_location)
        actions.pop("delete_selected", None)  # Django's own would erase the history too.
        return actions


def _may_rewrite(request: HttpRequest, job: Job | None) -> bool:
    return job is None or access.may_write(request.user, wording.step_types(job.steps))
