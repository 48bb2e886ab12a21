"""Task types: how each is doing, and pausing one."""

from django.contrib import messages
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponse

from tasks_app.admin.base import BelfryAdmin, Context, back
from tasks_app.engine.gate import overrides
from tasks_app.exceptions import BelfryError
from tasks_app.operations import access, actions


def task_types(page: BelfryAdmin, request: HttpRequest) -> HttpResponse:
    may_switch = page.has_operate_permission(request)
    if not (may_switch if request.method == "POST" else page.has_view_permission(request)):
        raise PermissionDenied
    if request.method == "POST":
        return _switch(request)
    paused = overrides.paused_types()
    rows = [(name, name in paused) for name in sorted({*access.suggested_types(request.user), *paused})]
    context: Context = {"title": "Task types", "opts": None, "may_switch": may_switch, "rows": rows}
    return page.page(request, "task_types.html", context)


def _switch(request: HttpRequest) -> HttpResponse:
    switch = actions.pause_type if "pause" in request.POST else actions.resume_type
    try:
        messages.success(request, switch(request.user, request.POST.get("type", "")))
    except BelfryError as refusal:
        messages.warning(request, str(refusal))
    return back(request)
