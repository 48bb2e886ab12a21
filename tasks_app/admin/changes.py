"""What a saved form has changed, for the action log. Django's own message names only the fields."""

from collections.abc import Iterator
from typing import Any

from django.contrib.auth import get_user_model
from django.db.models import Model
from django.forms import BooleanField, ModelForm


def described(form: "ModelForm[Any]") -> Iterator[str]:
    """Members, permissions, switches and names. Any other value could be a secret, or be long."""
    if not isinstance(form, ModelForm):
        return
    relations = {field.name for field in form.instance._meta.many_to_many}
    for name in form.changed_data:
        label, before, after = form[name].label, form.initial.get(name), form.cleaned_data.get(name)
        if name in relations:
            old, new = {*(before or ())}, {*(after or ())}
            for verb, rows in ("added", new - old), ("removed", old - new):
                if rows:
                    yield f"{label} {verb}: {', '.join(sorted(map(_name, rows)))}."
        elif isinstance(form.fields[name], BooleanField) and hasattr(form.instance, name):
            yield f"{label}: {'yes' if after else 'no'}."
        elif name in ("name", get_user_model().USERNAME_FIELD) and before:
            yield f"It was called “{before}”."


def _name(row: Model) -> str:
    return str(getattr(row, "name", row))  # A permission's text also has its app and its model.
