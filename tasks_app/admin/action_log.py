"""The page of the action log."""

from typing import Any

from django.core.exceptions import PermissionDenied
from django.http import HttpRequest

from tasks_app.admin import access
from tasks_app.core.notation import parse_id
from tasks_app.operations import action_log

PAGE_ROWS = 100


def may_read(request: HttpRequest) -> bool:
    return access.is_operator(request) and access.may(request, "admin.view_logentry")


def context(request: HttpRequest) -> dict[str, Any]:
    if not may_read(request):
        raise PermissionDenied
    shown = action_log.newest(PAGE_ROWS, parse_id(request.GET.get("before", "")))
    return {"title": "Action log", "entries": shown, "older": len(shown) == PAGE_ROWS and shown[-1].pk}
