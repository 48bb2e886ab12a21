"""Limits, their use, and overriding them."""

from typing import Any

from django.contrib import admin, messages
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponse

from tasks_app.admin.base import BelfryAdmin, Context, back
from tasks_app.core.notation import parse_id
from tasks_app.exceptions import BelfryError, InvalidInput
from tasks_app.models import LimitOverride
from tasks_app.operations import limits, switches


@admin.register(LimitOverride)
class LimitAdmin(BelfryAdmin):
    """A limit needs no row to exist, so this list is drawn from the task types and the tasks."""

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        if request.method == "POST":
            return self._override(request)
        if not self.has_view_permission(request):
            raise PermissionDenied
        may_override = self.has_operate_permission(request)
        context: Context = {"title": "Limits", "limits": limits.states(), "may_override": may_override}
        return self.page(request, "limits.html", context)

    def _override(self, request: HttpRequest) -> HttpResponse:
        if not self.has_operate_permission(request):
            raise PermissionDenied
        try:
            size = None if "reset" in request.POST else _size(request.POST.get("size", ""))
            messages.success(
                request, switches.override_limit(request.user, request.POST.get("name", ""), size)
            )
        except BelfryError as refusal:
            messages.warning(request, str(refusal))
        return back(request)


def _size(text: str) -> int:
    if (size := parse_id(text)) is None:
        raise InvalidInput(f"The size of a limit is a whole number, not {text[:40]!r}.")
    return size
