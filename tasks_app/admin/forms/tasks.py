"""A call of a task: its type, its arguments and its options."""

from typing import Any

from django import forms
from django.core.exceptions import ValidationError
from django.http import HttpRequest
from django.utils import timezone

from tasks_app.admin.forms.fields import Seconds, Structured, refusals_as_errors, restored, text_area
from tasks_app.api.tasks import Task
from tasks_app.core import codec, typed_arguments
from tasks_app.core.masking import MASK, editable, masked
from tasks_app.core.names import is_function
from tasks_app.core.options import without_inherited
from tasks_app.engine.database.dialects import as_json
from tasks_app.jobs.steps.base import checked_options
from tasks_app.models import TaskRun
from tasks_app.operations import clock, wording
from tasks_app.operations.accounts import access
from tasks_app.schedules.parsing import parse_time


class KeyField(Structured):
    widget: Any = forms.TextInput

    def write(self, value: str | bool) -> str:
        return value if isinstance(value, str) else str(value).lower()

    def read(self, text: str) -> str | bool | None:
        return {"": None, "true": True, "false": False}.get(text.strip().lower(), text.strip())


class BackoffField(Seconds):
    """A task's function shows as its name, and stays if that is left alone."""

    def write(self, value: float | str) -> str:
        return value if isinstance(value, str) else super().write(value)

    def read(self, text: str) -> Any:
        return text.strip() if is_function(text.strip()) else super().read(text)


class ErrorsField(Structured):
    widget: Any = forms.TextInput

    def write(self, value: list[str]) -> str:
        return ", ".join(value) or "none"

    def read(self, text: str) -> list[str] | None:
        names = text.replace(",", " ").split()
        return [] if names == ["none"] else names or None


class OptionsForm(forms.Form):
    """Task options. One that is left empty is as the task declares it."""

    queue = forms.CharField(required=False)
    timeout = Seconds(required=False, help_text="Such as 90s, 10m or 2h.")
    expires = Seconds(required=False, help_text="How long an attempt may wait to start.")
    attempts = forms.IntegerField(required=False, min_value=1)
    retry_on = ErrorsField(
        required=False, help_text="Only these are tried again: ConnectionError, smtplib.SMTPException"
    )
    backoff = BackoffField(
        required=False, help_text="The wait before the second attempt. It grows with each."
    )
    max_backoff = Seconds(required=False, help_text="The longest that it grows to.")
    priority = forms.IntegerField(required=False, help_text="Higher goes first.")
    on_crash = forms.ChoiceField(
        required=False,
        choices=[("", ""), ("fail", "Fail"), ("rerun", "Run it again")],
    )
    atomic = forms.NullBooleanField(
        required=False, widget=forms.Select(choices=[("", ""), (True, "Yes"), (False, "No")])
    )
    encrypt = forms.NullBooleanField(
        required=False,
        widget=forms.Select(choices=[("", ""), (True, "Yes"), (False, "No")]),
        help_text="Its results, logs and errors. The job's own definition stays readable.",
    )
    per_process = forms.IntegerField(
        required=False, min_value=1, help_text="How many may run at once in a process."
    )
    max_running = forms.IntegerField(required=False, min_value=1, help_text="Further ones wait.")
    maximum_parallel_instances = forms.IntegerField(required=False, min_value=1)
    name = forms.CharField(required=False, help_text="The two above count the tasks of one type and name.")
    limits = Structured(
        required=False,
        widget=text_area(2),
        help_text='As JSON. A rate has "per", in seconds: [{"size": 10, "per": 1, "key": "{customer}"}]',
    )
    ordered = KeyField(required=False, help_text="A key, such as {account}: one at a time, oldest first.")
    fair = KeyField(required=False, help_text="A key whose values are served round-robin.")
    unique = KeyField(required=False, help_text="A key whose waiting calls become one run, or true for all.")
    debounce = Seconds(required=False, help_text="With unique, how long no further call must have come.")
    max_debounce = Seconds(required=False, help_text="The longest that a call waits for that.")
    keep = Seconds(required=False, help_text="How long the record of a success stays, such as 1h or 2555d.")
    keep_failed = Seconds(required=False, help_text="How long that of any other ending stays.")

    def __init__(self, request: HttpRequest, posted: Any, stored: Any, prefix: str) -> None:
        super().__init__(posted, initial=stored, prefix=prefix)
        self.fields = {
            name: field for name, field in self.fields.items() if access.may_set(request.user, name)
        }
        for name, field in self.fields.items():
            field.label = wording.option_label(name)
        self.reserved = access.reserved(request.user, stored)

    def labels_in_use(self) -> list[str]:
        return [wording.option_label(name) for name in self.initial]

    def clean(self) -> codec.Object:
        # A stored None lifts a declared timeout or limit, and shows as empty too.
        lifted = {name: None for name, value in self.initial.items() if value is None}
        given = {name: value for name, value in self.cleaned_data.items() if value not in (None, "")}
        with refusals_as_errors():
            return checked_options(lifted | given | self.reserved)


class CallForm(forms.Form):
    type = forms.CharField(label="Task type", widget=forms.TextInput({"list": "task-types", "class": "code"}))
    arguments = Structured(
        required=False, widget=text_area(3), help_text='By name, as JSON: {"order_id": 42}'
    )

    def __init__(
        self, request: HttpRequest, posted: Any, stored: codec.Object, prefix: str | None = None
    ) -> None:
        self.request, self.stored = request, stored
        initial = {"type": stored.get("type"), "arguments": masked(stored.get("data"))}
        super().__init__(posted, initial=initial, prefix=prefix, use_required_attribute=False)

    def clean_type(self) -> str:
        """Refused before it is looked up, since the hints for a wrong call name tasks and their arguments."""
        if reason := access.objection(self.request.user, self.cleaned_data["type"]):
            raise ValidationError(reason)
        return str(self.cleaned_data["type"])

    def clean_arguments(self) -> Any:
        typed = self.cleaned_data["arguments"]
        # Handed to another task, a secret could be read in its result.
        is_same_task = self.cleaned_data.get("type") == self.stored.get("type")
        earlier = (self.stored.get("data"), self.initial["arguments"]) if is_same_task else (None, None)
        return {} if typed is None else restored(typed, *earlier)

    def clean(self) -> None:
        if not self.errors:
            with refusals_as_errors():
                task_type = Task.named(self.cleaned_data["type"]).task_type
                task_type.encode(self.cleaned_data["arguments"])
                self.cleaned_data["arguments"] |= typed_arguments.fitted_arguments(
                    task_type, self._changed_arguments()
                )

    def _changed_arguments(self) -> codec.Object:
        """What code has passed may stay as it is, whatever its annotation says."""
        stored = self.stored.get("data") if self.cleaned_data["type"] == self.stored.get("type") else None
        before = stored.items() if isinstance(stored, dict) else ()
        return dict(pair for pair in self.cleaned_data["arguments"].items() if pair not in before)

    def call(self) -> codec.Object:
        return {"type": self.cleaned_data["type"], "data": self.cleaned_data["arguments"]}


class EnqueueForm(CallForm):
    run_after = forms.CharField(
        label="Not before", required=False, help_text="Such as 09:00 or 2027-03-01 09:00."
    )

    def __init__(self, request: HttpRequest, earlier: TaskRun | None) -> None:
        posted = request.POST or None
        if earlier and not access.may_enqueue(request.user, earlier.type):
            earlier = None  # The form would show the secrets in its command.
        call = {"type": earlier.type, "data": editable(earlier.type, earlier.data)} if earlier else {}
        super().__init__(request, posted, call)
        self._lacks_secrets = bool(earlier and not earlier.can_be_repeated)
        options = (
            {**without_inherited(earlier.options), **({"name": earlier.name} if earlier.name else {})}
            if earlier
            else {}
        )
        self.options = OptionsForm(request, posted, options, "options")

    def clean_type(self) -> str:
        if not access.may_enqueue(self.request.user, self.cleaned_data["type"]):
            raise ValidationError(access.NOT_PRIVILEGED)
        return str(self.cleaned_data["type"])

    def clean_arguments(self) -> Any:
        if self._lacks_secrets and MASK in as_json(self.cleaned_data["arguments"]):
            raise ValidationError("The history no longer has what is masked here. Type it again.")
        return super().clean_arguments()

    def clean_run_after(self) -> Any:
        text = self.cleaned_data["run_after"]
        with refusals_as_errors():
            return parse_time(text, now=clock.now(), tz=timezone.get_current_timezone()) if text else None

    def task(self) -> Task[..., object]:
        task = Task.named(self.cleaned_data["type"])
        return task.using(run_after=self.cleaned_data["run_after"], **self.options.cleaned_data)
