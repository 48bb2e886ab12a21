"""One step of a job. The form of a kind follows from the fields of its dataclass."""

from dataclasses import MISSING
from typing import Any, get_type_hints

from django import forms
from django.apps import apps
from django.core.exceptions import ValidationError
from django.http import HttpRequest

from tasks_app.admin.forms.fields import as_labelled, field_for, refusals_as_errors, show_by_choice, unmasked
from tasks_app.admin.forms.tasks import CallForm, OptionsForm
from tasks_app.core import codec, registry
from tasks_app.core.masking import masked_by_name
from tasks_app.exceptions import InvalidInput
from tasks_app.jobs.steps.agent import GenericAgent, Preview
from tasks_app.jobs.steps.base import Step, kinds
from tasks_app.operations import wording

CALL = "call"


class KindForm(forms.Form):
    def __init__(self, kind: type[Step], posted: Any, stored: codec.Object, prefix: str) -> None:
        self.kind = kind
        self.defaults = {own.name: wording.step_field_default(own) for own in kind.own_fields()}
        self.stored = self.defaults | stored.get("data", {})
        shown = {name: value and masked_by_name({name: value})[name] for name, value in self.stored.items()}
        super().__init__(posted, initial=shown, prefix=prefix, use_required_attribute=False)
        types = get_type_hints(kind)
        for own in kind.own_fields():
            self.fields[own.name] = field_for(
                types[own.name],
                shown[own.name],
                multiline=own.metadata.get("multiline", False),
                label=wording.step_field_label(own),
                help_text=own.metadata.get("help", ""),
                required=own.default is MISSING and own.default_factory is MISSING,
            )

    def clean(self) -> None:
        for own in self.kind.own_fields():
            try:
                value = unmasked(
                    self.cleaned_data.get(own.name), self.stored[own.name], self.initial[own.name]
                )
            except ValidationError as error:
                self.add_error(own.name, error)
            else:
                self.cleaned_data[own.name] = self.defaults[own.name] if value is None else value
        if not self.errors:
            phrases = as_labelled({field.name: field.label for field in self})
            with refusals_as_errors(phrases | {self.kind.__name__: wording.kind_label(self.kind.task_type)}):
                registry.require(self.kind.task_type).encode(self.step().data)

    def step(self) -> Step:
        return self.kind.from_data({own.name: self.cleaned_data[own.name] for own in self.kind.own_fields()})

    def call(self) -> codec.Object:
        return {"type": self.kind.task_type, "data": self.step().data}


class AgentForm(KindForm):
    template = "admin/tasks_app/parts/agent_fields.html"

    def __init__(self, kind: type[Step], posted: Any, stored: codec.Object, prefix: str) -> None:
        super().__init__(kind, posted, stored, prefix)
        self.fields["model"].widget.attrs["list"] = f"{prefix}-models"
        self.fields["task"].widget.attrs["list"] = "task-types"
        self.order_fields(["model", "criteria", "exclude"])
        self.models = sorted(model._meta.label for model in apps.get_models())
        show_by_choice(self, "action", {"update": ["changes"], "call": ["task", "arguments"]})

    def preview(self) -> Preview:
        """The rows that match so far, whatever is still missing about the action."""
        finders = ("model", "criteria", "exclude", "limit")
        for name in finders:
            if errors := self.errors.get(name):
                raise InvalidInput(f"{self[name].label}: {errors[0]}")
        agent = GenericAgent.from_data(
            {name: self.cleaned_data[name] for name in finders} | {"action": "delete"}
        )
        return agent.preview()


class StepForm:
    """A step's `key` is its place in the stored job, or something else for a new one. It survives moves."""

    def __init__(
        self,
        request: HttpRequest,
        key: str,
        kind: str,
        posted: Any = None,
        stored: codec.Object | None = None,
    ) -> None:
        stored = stored if stored and kind == kind_of(stored) else {}
        self.key, self.kind, self.label = key, kind, wording.kind_label(kind)
        prefix = f"step-{key}"
        self.form: KindForm | CallForm
        if kind in kinds:
            self.form = (AgentForm if kinds[kind] is GenericAgent else KindForm)(
                kinds[kind], posted, stored, prefix
            )
        else:
            self.form = CallForm(request, posted, stored, prefix)
        self.options = OptionsForm(request, posted, stored.get("options"), f"options-{key}")

    def is_valid(self) -> bool:
        return all([self.form.is_valid(), self.options.is_valid()])

    def to_json(self) -> codec.Object:
        return {**self.form.call(), "options": self.options.cleaned_data}


def kind_of(stored: codec.Object) -> str:
    return str(stored["type"]) if stored["type"] in kinds else CALL
