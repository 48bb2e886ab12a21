"""What people have done to Belfry in the admin, from Django's own log."""

from typing import Any

from django.contrib.admin.models import LogEntry
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest

from tasks_app.admin import access
from tasks_app.core.notation import parse_id

PAGE_ROWS = 100


def may_read(request: HttpRequest) -> bool:
    return access.is_operator(request) and access.may(request, "admin.view_logentry")


def context(request: HttpRequest) -> dict[str, Any]:
    if not may_read(request):
        raise PermissionDenied
    entries = LogEntry.objects.filter(content_type__app_label="tasks_app").order_by("-id")
    if before := parse_id(request.GET.get("before", "")):
        entries = entries.filter(id__lt=before)
    shown = list(entries.select_related("user", "content_type")[:PAGE_ROWS])
    return {"title": "Action log", "entries": shown, "older": len(shown) == PAGE_ROWS and shown[-1].pk}
