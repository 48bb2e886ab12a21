"""django-celery-beat's own pages, guarded as Belfry's are, and with the secrets of periodic tasks masked."""

import json
from contextlib import suppress
from typing import Any

from django import forms
from django.contrib import admin, messages
from django.core.exceptions import ValidationError
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.template.defaultfilters import pluralize
from django_celery_beat.models import PeriodicTask

from tasks_app.admin.forms.fields import restored
from tasks_app.admin.guard import Guarded
from tasks_app.celery.periodic import calls
from tasks_app.core import registry, typed_json
from tasks_app.core.masking import MASK, masked, masked_by_position
from tasks_app.exceptions import InvalidInput, did_you_mean
from tasks_app.operations.accounts import access

JSON_FIELDS = ("args", "kwargs", "headers")


class PeriodicPages(Guarded):
    """A schedule's page shows periodic tasks too."""

    @property
    def change_list_template(self) -> Any:  # type: ignore[override]
        """With Belfry's navigation, unless the project has given the list a template."""
        return super().change_list_template or "admin/tasks_app/change_list.html"

    def lookup_allowed(self, lookup: str, value: str, request: Any = None) -> bool:
        """A filter on the arguments would be a guess at a masked value."""
        return not set(lookup.split("__")) & set(JSON_FIELDS) and super().lookup_allowed(
            lookup, value, request
        )

    def get_form(self, request: HttpRequest, obj: Any = None, change: bool = False, **kwargs: Any) -> Any:
        form = super().get_form(request, obj, change, **kwargs)
        if self.model is not PeriodicTask:
            return form
        return type(form.__name__, (_MaskingForm, form), {"request": request})

    @admin.action(description="Run selected tasks")
    def run_tasks(self, request: HttpRequest, queryset: QuerySet[PeriodicTask]) -> None:
        """As django-celery-beat's action, for Belfry's tasks too."""
        try:
            count = calls.run_now(queryset)
        except Exception as error:  # The project's routers and tasks have a say.
            self.message_user(request, f"Nothing was enqueued. {error}", messages.ERROR)
        else:
            self.message_user(request, f"Enqueued {count} task{pluralize(count)}.")

    def save_model(self, request: HttpRequest, obj: Any, form: Any, change: bool) -> None:
        """An unknown name is allowed, since the workers of another project may know it."""
        super().save_model(request, obj, form, change)
        if isinstance(obj, PeriodicTask) and registry.lookup(obj.task) is None:
            warning = (
                f"This project has no task {obj.task!r}.{did_you_mean(obj.task, registry.names())} "
                "Its calls go to the broker, and are lost unless another project's worker knows it."
            )
            self.message_user(request, warning, messages.WARNING)

    def render_change_form(
        self, request: HttpRequest, context: Any, *args: Any, **kwargs: Any
    ) -> HttpResponse:
        # A read-only field shows its row's value. Nothing is saved once a page is being drawn.
        inlines = [form for inline in context["inline_admin_formsets"] for form in inline.formset.forms]
        for form in context["adminform"].form, *inlines:
            if isinstance(form.instance, PeriodicTask):
                vars(form.instance).update(_shown(form.instance))
        return super().render_change_form(request, context, *args, **kwargs)


class _MaskingForm(forms.BaseForm):
    """Shows secrets masked, and keeps those whose masks are left alone."""

    instance: PeriodicTask
    request: HttpRequest

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if "regtask" in self.fields:
            names = ["", *(name for name in registry.names() if not name.startswith("belfry."))]
            self.fields["regtask"].widget = forms.Select(choices=[(name, name) for name in names])
        if self.instance.pk:
            self.initial = {**self.initial, **_shown(self.instance)}

    def clean(self) -> Any:
        data = super().clean() or self.cleaned_data
        task = data.get("task", self.instance.task)
        if reason := access.objection(self.request.user, task):
            raise ValidationError(reason)
        for field in JSON_FIELDS:
            if reason := _repeated_key(data.get(field)):
                self.add_error(field, reason)
            elif MASK in data.get(field, ""):
                try:
                    data[field] = self._restored(field, data[field], is_same_task=task == self.instance.task)
                except ValidationError as error:
                    self.add_error(field, error)
        return data

    def _restored(self, field: str, typed: str, is_same_task: bool) -> str:
        if not is_same_task:  # Its result could show the secret.
            raise ValidationError("A masked value cannot be given to another task. Type it again.")
        stored, shown = getattr(self.instance, field), self.initial.get(field)
        if typed == shown:
            return str(stored)
        value = restored(*(_by_place(_parsed(text)) for text in (typed, stored, shown)))
        return json.dumps(list(value.values()) if isinstance(_parsed(typed), list) else value)


def _shown(row: PeriodicTask) -> dict[str, str]:
    """The JSON of those fields that hold a secret, masked."""
    shown = {}
    for field in JSON_FIELDS:
        value = _parsed(getattr(row, field))
        safe = masked_by_position(row.task, value) if isinstance(value, list) else masked(value)
        if safe != value:
            shown[field] = json.dumps(safe, ensure_ascii=False)
    return shown


def _repeated_key(text: str | None) -> str | None:
    """Whether it is JSON at all is for django-celery-beat's own form to say."""
    with suppress(ValueError, RecursionError):
        try:
            typed_json.loads(text or "null")
        except InvalidInput as error:
            return str(error)
    return None


def _parsed(text: str | None) -> Any:
    """Text that is not JSON stays text."""
    try:
        return json.loads(text or "null")
    except (ValueError, RecursionError):
        return text


def _by_place(value: Any) -> Any:
    """An argument's position is its name, so a mask must stay where it was."""
    return {str(place): item for place, item in enumerate(value)} if isinstance(value, list) else value
