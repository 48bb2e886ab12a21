"""The pages that run a job for slots, or with parameters, of one's choice."""

from typing import Any

from django import forms
from django.contrib import messages
from django.core.exceptions import ValidationError
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect

from tasks_app import jobs
from tasks_app.admin.base import BelfryAdmin, Context
from tasks_app.admin.forms.params import ParamsForm
from tasks_app.admin.guard import require
from tasks_app.engine.database import db
from tasks_app.exceptions import BelfryError, WrongState
from tasks_app.jobs.timetable import slots
from tasks_app.models import Job
from tasks_app.operations import wording
from tasks_app.operations.acting import starts
from tasks_app.templatetags.belfry_admin import list_url, url_of

SLOTS_SHOWN = 50


class RequestForm(forms.Form):
    """Its cleaned data have `params`, from a form of their own."""

    def __init__(self, request: HttpRequest, job: Job) -> None:
        super().__init__(request.POST or None)
        self.params = ParamsForm(request.POST or None, job)

    def clean(self) -> None:
        if not self.params.is_valid():
            raise ValidationError("Please correct the parameters below.")
        self.cleaned_data["params"] = self.params.cleaned_data


class SlotForm(RequestForm):
    slot = forms.CharField(
        help_text="The time that the run stands for, such as 2027-03-01 09:00. 09:00 is the last such time."
    )

    def __init__(self, request: HttpRequest, job: Job) -> None:
        super().__init__(request, job)
        if job.params:
            self.fields["slot"].required = False
            self.fields["slot"].help_text += " Empty: the time of the request."


class BackfillForm(RequestForm):
    start = forms.CharField(label="From", help_text="Such as 2027-03-01, or 2027-03-01 09:00.")
    end = forms.CharField(label="Until", initial="now", help_text="A date includes all of that day.")
    rerun = forms.BooleanField(label="Repeat what has succeeded", required=False)

    @property
    def fingerprint(self) -> str:
        """The same for the same answers."""
        return str(db.digest(*(field.data for form in (self, self.params) for field in form)))


class JobSlots(BelfryAdmin):
    def run_for_slot_view(self, request: HttpRequest, job_id: int) -> HttpResponse:
        job = self._operable(request, job_id)
        form = SlotForm(request, job)
        if form.is_valid():
            try:
                slot, params = form.cleaned_data["slot"] or None, form.cleaned_data["params"]
                run = starts.run_job(request.user, job, slot=slot, params=params)
                return HttpResponseRedirect(url_of("jobrun", run.pk))
            except BelfryError as refusal:
                form.add_error(None, str(refusal))
        title = f"Run {job} {'with parameters' if job.params else 'for a slot'}"
        return self._form_page(request, job, {"title": title, "form": form, "verb": "Run"})

    def backfill_view(self, request: HttpRequest, job_id: int) -> HttpResponse:
        job = self._operable(request, job_id)
        form = BackfillForm(request, job)
        context: Context = {"title": f"Backfill {job}", "form": form, "verb": "Preview"}
        if form.is_valid():
            try:
                if "previewed" in request.POST:
                    try:
                        return _start(request, job, form)
                    except WrongState as outdated:
                        form.add_error(None, str(outdated))
                context |= _preview(job, jobs.backfill(job, **form.cleaned_data, dry_run=True))
            except BelfryError as refusal:
                form.add_error(None, str(refusal))
        return self._form_page(request, job, context)

    def _operable(self, request: HttpRequest, job_id: int) -> Job:
        job: Job = self.find(request, str(job_id))
        require(self.has_operate_permission(request))
        return job

    def _form_page(self, request: HttpRequest, job: Job, context: Context) -> HttpResponse:
        about = {"row": job, "schedule": wording.schedule(job.schedule), "zone": slots.zone_of(job)}
        return self.page(request, "job_slots.html", context | about)


def _start(request: HttpRequest, job: Job, form: BackfillForm) -> HttpResponse:
    """Run the slots that were shown. An end such as "now" may take in more by the time of the click."""
    if request.POST.get("previewed_answers") != form.fingerprint:
        raise WrongState("Nothing was started, since the form was changed after its preview.")
    shown: dict[str, Any] = {
        "start": request.POST.get("first_slot", ""),
        "end": request.POST.get("last_slot", ""),
    }
    backfill = starts.backfill_job(
        request.user, job, **form.cleaned_data | shown, previewed=request.POST["previewed"]
    )
    messages.success(request, " ".join(wording.backfill(job, backfill)))
    return HttpResponseRedirect(list_url("jobrun", backfill=backfill.id))


def _preview(job: Job, plan: jobs.Backfill) -> Context:
    return {
        "plan": plan,
        "summary": wording.backfill(job, plan),
        "times": [(wording.slot(job, slot), slot) for slot in plan.slots[:SLOTS_SHOWN]],
        "others": max(len(plan.slots) - SLOTS_SHOWN, 0),
    }
