"""A field for each of a job's parameters, where a run is asked for."""

from typing import Any

from django import forms
from django.core.exceptions import ValidationError

from tasks_app.admin.forms.fields import field_for, refusals_as_errors, restored
from tasks_app.jobs import params
from tasks_app.models import Job


class ParamsForm(forms.Form):
    """It starts from the defaults, masked. Its cleaned data are the values that were changed."""

    def __init__(self, posted: Any, job: Job) -> None:
        self._job, self._defaults = job, job.params if isinstance(job.params, dict) else {}
        # A tick box cannot show a mask, and has no secret to keep.
        ticks = {name: value for name, value in self._defaults.items() if isinstance(value, bool)}
        shown = (params.shown(self._defaults) or {}) | ticks
        super().__init__(posted, initial=shown, prefix="params", use_required_attribute=False)
        for name, default in self._defaults.items():
            is_number = type(default) in (int, float)
            self.fields[name] = field_for(
                type(default), shown[name], label=name, help_text="", required=is_number
            )

    def clean(self) -> params.Values:
        given: params.Values = {}
        for name, typed in list(self.cleaned_data.items()):
            try:
                with refusals_as_errors():
                    if (value := restored(typed, self._defaults[name], self.initial[name])) != self._defaults[
                        name
                    ]:
                        given |= params.checked(self._job, {name: value}) or {}
            except ValidationError as error:
                self.add_error(name, error)
        return given
