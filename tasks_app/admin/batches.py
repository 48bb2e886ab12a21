"""Batches: how far each has got, and the way to its failed members."""

from typing import Any

from django.contrib import admin
from django.http import HttpRequest
from django.utils.html import format_html, format_html_join

from tasks_app.admin.base import BelfryAdmin, Context, offer
from tasks_app.admin.columns import column, narrowing
from tasks_app.admin.lists import Choice, linked
from tasks_app.batches import members
from tasks_app.batches.counters import Counts
from tasks_app.models import TaskBatch
from tasks_app.operations import states
from tasks_app.operations.accounts import access
from tasks_app.operations.acting import actions
from tasks_app.operations.reading import batch_callbacks, task_rows
from tasks_app.templatetags.belfry_admin import NOTHING, badge, list_url, when

FAILURES_SHOWN = 10


class BatchState(Choice):
    title = parameter_name = "status"
    conditions = states.BATCHES


def status(batch: TaskBatch) -> str:
    return badge("cancelling" if batch.is_cancelled and not batch.finished_at else batch.status)


def bar(counts: Counts) -> str:
    ended = {"succeeded": counts.succeeded, "failed": counts.failed, "cancelled": counts.cancelled}
    widths = [(name, f"{100 * count / counts.members:.2f}") for name, count in ended.items() if count]
    return format_html(
        '<span class="progress-bar" role="progressbar" aria-label="Members that are over" aria-valuenow="{}" '
        'aria-valuemax="{}">{}</span> {}',
        str(counts.members - counts.pending),
        str(counts.members),
        format_html_join("", '<span class="{}" style="width: {}%"></span>', widths),
        f"{counts.members - counts.pending:,} of {counts.members:,}",
    )


def failures_url(batch: TaskBatch) -> str:
    return list_url("taskrun", batch=batch.pk, outcome="final")


class TaskBatchAdmin(BelfryAdmin):
    retry = offer(actions.retry_batches)
    cancel = offer(actions.cancel_batches, confirm=True)
    actions = ["retry", "cancel"]
    detail_template = "batch.html"
    empty_text = "No batch has been started yet."
    list_display = [
        *("id", status, narrowing("name"), "progress", "failed"),
        column("created_at", "started", when),
        column("finished_at", "finished", when),
    ]
    list_filter = [BatchState, linked("name")]
    ordering = ["-id"]
    scan_by = "id"
    search_fields = ["name"]
    search_help_text = "Part of a batch's name."

    def prepare(self, request: HttpRequest, rows: list[Any]) -> None:
        counts = members.counts([row.pk for row in rows])
        for row in rows:
            row.counts = counts[row.pk]

    @admin.display
    def progress(self, batch: Any) -> str:
        return bar(batch.counts)

    @admin.display
    def failed(self, batch: Any) -> str:
        count = batch.counts.failed
        return format_html('<a href="{}">{}</a>', failures_url(batch), f"{count:,}") if count else NOTHING

    def details(self, request: HttpRequest, batch: Any) -> Context:
        self.prepare(request, [batch])
        failures = batch.member_runs.filter(states.FAILED).only("task_id", "type", "error").order_by("id")
        may_see_runs = batch.counts.failed and access.may(request.user, "tasks_app.view_taskrun")
        return {
            "status": status(batch),
            "bar": bar(batch.counts),
            "counts": batch.counts,
            "callbacks": [
                (each, each.task_id and task_rows.latest(each.task_id))
                for each in batch_callbacks.of_batch(batch)
            ],
            "failures": failures[:FAILURES_SHOWN] if may_see_runs else [],
            "urls": {
                "due": list_url("workertask", batch=batch.pk),
                "later": list_url("futuretask", batch=batch.pk),
                "failed": failures_url(batch),
                "ended": list_url("taskrun", batch=batch.pk),
            },
        }
