"""Every schedule in one list, the soonest first."""

from typing import Any

from django.contrib import admin
from django.db.models import F, QuerySet
from django.http import HttpRequest, HttpResponse
from django.utils.html import format_html

from tasks_app.admin.base import BelfryAdmin
from tasks_app.admin.columns import column
from tasks_app.models.periodic import ENTRY
from tasks_app.operations import amounts
from tasks_app.operations.reading import schedules
from tasks_app.operations.reading.search import Found
from tasks_app.templatetags.belfry_admin import NOTHING, badge, url, when


def _status(status: str) -> str:
    return badge(status) if status else NOTHING


class ScheduleAdmin(BelfryAdmin):
    empty_text = "Nothing is scheduled."
    list_display = [
        "owner",
        column("entry.status", "status", _status),
        column("entry.schedule", "schedule", str),
        "kind",
        column("entry.last_status", "last run", _status),
        "last_slot",
        "next_slot",
    ]
    list_display_links = None
    ordering = [F("next_execution_time").asc(nulls_last=True)]
    search_fields = ["name"]
    search_help_text = "Part of the name of a job or a periodic task."

    def search(self, request: HttpRequest, rows: QuerySet[Any], text: str) -> Found:
        return Found(schedules.named(rows, text))

    def prepare(self, request: HttpRequest, rows: list[Any]) -> None:
        for row, entry in zip(rows, schedules.entries(rows), strict=True):
            row.entry = entry

    @admin.display(description="name")
    def owner(self, row: Any) -> str:
        owner, name = row.entry.owner, row.entry.name
        return format_html('<a href="{}">{}</a>', url(owner), name) if owner else str(name)

    def last_slot(self, row: Any) -> str:
        return when(row.last_execution_time, row.entry.zone)

    def next_slot(self, row: Any) -> str:
        return when(row.next_execution_time, row.entry.zone)

    def kind(self, row: Any) -> str:
        if owner := row.entry.owner:
            return str(owner._meta.verbose_name)
        return str(row.type) if row.owner_kind == ENTRY else "bookmark"

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        return super().changelist_view(request, {"unseen": amounts.capped(schedules.unseen_periodic_tasks())})
