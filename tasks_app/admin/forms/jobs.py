"""A whole job: its own fields, its schedule, its steps and their options."""

import json
from typing import Any
from urllib.parse import parse_qsl

from django import forms
from django.core.exceptions import BadRequest, ValidationError
from django.core.management import get_commands
from django.http import HttpRequest, QueryDict

from tasks_app import jobs
from tasks_app.admin.forms.fields import (
    Seconds,
    Structured,
    Text,
    as_labelled,
    in_plain_words,
    refusals_as_errors,
    restored,
    text_area,
)
from tasks_app.admin.forms.schedules import LISTS, ScheduleForm
from tasks_app.admin.forms.steps import CALL, KindForm, StepForm, kind_of
from tasks_app.admin.forms.tasks import OptionsForm
from tasks_app.core import codec, registry
from tasks_app.exceptions import BelfryError, InvalidInput, did_you_mean
from tasks_app.jobs import params
from tasks_app.jobs.defining import fields
from tasks_app.jobs.defining.switches import Pause, Resume
from tasks_app.jobs.monitoring import pings
from tasks_app.jobs.steps import SQL, Command, Shell
from tasks_app.jobs.steps.base import kinds
from tasks_app.jobs.timetable.bookmarks import GENERIC_AGENT_STEP
from tasks_app.models import Job, Tenant
from tasks_app.models.jobs import ChangeReason, Missed, Overlap
from tasks_app.operations import wording
from tasks_app.operations.accounts import access

TICKED = "schedule_made_with_ticks"  # In a job's metadata. The schedule itself is a cron expression.
NEW_KEY = "__key__"
MOST_STEP_FIELDS = 50_000
COLUMNS = (
    "name",
    "description",
    "params",
    "is_active",
    "missed",
    "overlap",
    "max_parallel_runs",
    "spread",
    "notify",
    "expect_success_every",
    "ping_urls",
)
REASONS = [(each.value, each.label) for each in ChangeReason if each.startswith("common.")]


class PingUrls(Structured):
    hint = 'It gets /start and /fail too. Or as JSON: {"start": …, "success": …, "failure": …}'
    widget: Any = forms.TextInput

    def write(self, value: dict[str, str]) -> str:
        url = value.get("success", "")
        return url if pings.checked_urls(url) == value else json.dumps(value)

    def read(self, text: str) -> dict[str, str] | None:
        with refusals_as_errors(as_labelled({"ping_urls": self.label})):
            return pings.checked_urls(super().read(text) if text.lstrip().startswith("{") else text)


class JobForm(forms.Form):
    name = forms.CharField()
    description = Text(required=False, widget=forms.Textarea({"rows": 2}))
    tenant = forms.CharField(required=False, help_text="Its name, or nothing for a system job.")
    is_active = forms.BooleanField(label="Active", required=False)
    missed = forms.ChoiceField(label="Missed slots", choices=Missed.choices)
    overlap = forms.ChoiceField(label="While a run is going", choices=Overlap.choices)
    max_parallel_runs = forms.IntegerField(label="Runs at once", min_value=1)
    spread = Seconds(
        required=False,
        help_text="Such as 10m: the job starts up to so long after each slot, always equally late.",
    )
    notify = forms.CharField(
        label="Mail failures also to", required=False, help_text="Addresses, separated by commas."
    )
    expect_success_every = Seconds(
        label="Expect a success every",
        required=False,
        help_text="Such as 25h. Without one, an alert goes out.",
    )
    ping_urls = PingUrls(label="Ping URL", required=False)
    params = Structured(
        label="Defaults",
        required=False,
        widget=text_area(3, placeholder='{"region": "us", "dry_run": false}'),
        help_text="As JSON. Steps read $BELFRY_PARAM_REGION, :region in SQL, or current_task().params.",
    )
    reason = forms.ChoiceField(required=False, choices=[("", "Changed"), *REASONS])
    comment = Text(required=False, help_text="Kept with this version.")
    expected_version = forms.IntegerField(widget=forms.HiddenInput, min_value=0)

    sections = {
        "about": ("name", "description", "tenant", "is_active"),
        "timing": ("spread",),
        "params": ("params",),
        "policy": ("missed", "overlap", "max_parallel_runs", "notify", "expect_success_every", "ping_urls"),
        "audit": ("reason", "comment"),
    }

    def __init__(self, request: HttpRequest, job: Job | None, *, as_agent: bool = False) -> None:
        registry.discover()
        posted = _unpacked(request.POST) or None
        stored = {name: getattr(job, name) for name in fields.NAMES} if job else fields.defaults()
        initial = stored | {
            "notify": ", ".join(stored["notify"]),
            "params": params.shown(stored["params"]),
            "expected_version": job.version if job else 0,
        }
        super().__init__(posted, initial=initial, use_required_attribute=False)
        self.request, self.job = request, job
        self.metadata = stored["metadata"] if isinstance(stored["metadata"], dict) else {}
        schedule = job.schedule if job else {"kind": LISTS if as_agent else "cron"}
        self.schedule = ScheduleForm(posted, schedule, as_ticks=TICKED in self.metadata)
        self.options = OptionsForm(request, posted, stored["options"], "options")
        self.steps = self._step_forms(posted, as_agent)
        self._offer_tenants()
        if not access.may_set_urls(request.user):
            del self.fields["ping_urls"]

    def _step_forms(self, posted: QueryDict | None, as_agent: bool) -> list[StepForm]:
        stored = {str(n): step for n, step in enumerate(wording.stored_steps(self.job and self.job.steps))}
        if posted:
            chosen = [entry.partition(" ") for entry in posted.getlist("steps")]
            return [StepForm(self.request, key, kind, posted, stored.get(key)) for key, _, kind in chosen]
        if self.job is None:
            return [StepForm(self.request, "first", GENERIC_AGENT_STEP)] if as_agent else []
        return [StepForm(self.request, key, kind_of(step), None, step) for key, step in stored.items()]

    def _offer_tenants(self) -> None:
        if self.job or not Tenant.objects.exists():
            del self.fields["tenant"]
        elif confined_to := access.tenants(self.request.user):
            names = Tenant.objects.filter(id__in=confined_to).order_by("name").values_list("name", "name")
            self.fields["tenant"] = forms.ChoiceField(choices=list(names))

    def grouped(self) -> dict[str, list[forms.BoundField]]:
        return {
            key: [self[name] for name in names if name in self.fields] for key, names in self.sections.items()
        }

    def blank_steps(self) -> list[StepForm]:
        """A step of each kind that the user may write, for the page to copy."""
        in_order = dict.fromkeys([Shell.task_type, Command.task_type, SQL.task_type, *kinds])
        calls = [CALL] if access.suggested_types(self.request.user) else []
        offered = calls + [kind for kind in in_order if access.may_write(self.request.user, [kind])]
        return [StepForm(self.request, NEW_KEY, kind) for kind in offered]

    def clean_params(self) -> Any:
        typed = restored(self.cleaned_data["params"], self.job and self.job.params, self.initial["params"])
        with refusals_as_errors():
            return params.checked_defaults(typed)

    def clean(self) -> None:
        parts: list[Any] = [self.schedule, self.options, *self.steps]
        if not all([part.is_valid() for part in parts]):  # noqa: C419
            raise ValidationError("Please correct the errors below.")
        if not self.steps:
            raise ValidationError("A job needs at least one step.")
        with refusals_as_errors():
            steps = [step.to_json() for step in self.steps]
            access.check_definition(self.request.user, steps, self.options.cleaned_data, self.job)
            for step in self.steps:
                self._check_names(step)

    def _check_names(self, step: StepForm) -> None:
        """Code may name what is yet to come. In a form, that is a typing mistake."""
        if not isinstance(step.form, KindForm):
            return
        typed, stored = step.form.step(), step.form.stored
        if isinstance(typed, Command) and not typed.config and typed.command != stored["command"]:
            if (name := typed.command.strip()) not in (known := get_commands()):
                raise InvalidInput(f"There is no management command {name!r}.{did_you_mean(name, known)}")
        elif isinstance(typed, Pause | Resume) and typed.job not in (
            stored["job"],
            self.cleaned_data.get("name"),
        ):
            tenant = self.job.tenant_id if self.job else self.cleaned_data.get("tenant") or None
            if "tenant" not in self.errors:
                jobs.get(typed.job, tenant=tenant)

    def refuse(self, refusal: BelfryError) -> None:
        """Show why the job was not saved."""
        labels = as_labelled({field.name: field.label for field in self})
        self.add_error(None, in_plain_words(str(refusal), labels))

    def save(self, *, anew: bool = False) -> Job:
        typed = self.cleaned_data
        definition: codec.Object = {
            **{
                name: typed[name] for name in (*COLUMNS, "expected_version", "comment") if name in self.fields
            },
            "schedule": self.schedule.cleaned_data,
            "steps": [step.to_json() for step in self.steps],
            "options": self.options.cleaned_data,
            "metadata": {key: value for key, value in self.metadata.items() if key != TICKED}
            | ({TICKED: True} if self.schedule["kind"].data == LISTS else {}),
            "reason": typed["reason"] or None,
            "by": self.request.user,
        }
        if self.job and not anew:
            return jobs.update(self.job, **definition)
        tenant = self.job.tenant_id if self.job else typed.get("tenant") or None
        definition |= {"expected_version": 0, "tenant": tenant}
        return jobs.define(**definition)


class SpreadForm(forms.Form):
    """What the schedule's preview needs of the rest of the job."""

    spread = Seconds(required=False)

    def clean_spread(self) -> float | None:
        with refusals_as_errors():
            spread: float | None = fields.checked({"spread": self.cleaned_data["spread"]})["spread"]
        return spread


def _unpacked(posted: QueryDict) -> QueryDict:
    """The page sends the fields of all steps as one, since Django refuses a form with many fields."""
    try:
        packed = parse_qsl(posted.get("packed", ""), keep_blank_values=True, max_num_fields=MOST_STEP_FIELDS)
    except ValueError:
        raise BadRequest(f"The steps have more than {MOST_STEP_FIELDS:,} fields.") from None
    unpacked = posted.copy()
    for name, value in packed:
        unpacked.appendlist(name, value)
    return unpacked
