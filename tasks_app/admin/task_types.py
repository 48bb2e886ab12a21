"""Task types: how each is doing, and pausing one."""

from collections.abc import Callable
from datetime import datetime
from typing import NamedTuple

from django.contrib import messages
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponse

from tasks_app.admin.base import BelfryAdmin, Context, back
from tasks_app.engine.gate import overrides
from tasks_app.exceptions import BelfryError
from tasks_app.operations import access, statistics, switches
from tasks_app.operations.statistics import Numbers, Period
from tasks_app.templatetags.belfry_admin import NOTHING, duration, share

MOST_TYPES = 200
MEASURES: list[tuple[str, str, Callable[[Numbers], float | None], Callable[[float], str]]] = [
    ("Attempts", "succeeded", lambda numbers: numbers.runs, "{:,}".format),
    ("Failure rate", "failed", lambda numbers: numbers.failure_rate, share),
    ("Wait, 95th percentile", "due", lambda numbers: numbers.wait.quantile(0.95), duration),
    ("Duration, 95th percentile", "running", lambda numbers: numbers.duration.quantile(0.95), duration),
]


class Row(NamedTuple):
    name: str
    is_paused: bool
    numbers: Numbers

    def times(self) -> list[float | None]:
        histograms = self.numbers.wait, self.numbers.duration
        return [figure for each in histograms for figure in (each.mean, each.quantile(0.95))]


class Bar(NamedTuple):
    start: datetime
    height: str  # In per cent of the peak.
    value: str


class Chart(NamedTuple):
    title: str
    style: str
    bars: list[Bar]
    peak: str


def task_types(page: BelfryAdmin, request: HttpRequest) -> HttpResponse:
    may_switch = page.has_operate_permission(request)
    if not (may_switch if request.method == "POST" else page.has_view_permission(request)):
        raise PermissionDenied
    if request.method == "POST":
        return _switch(request)
    name = request.GET.get("type", "").replace("\0", "")
    period = Period.__members__.get(request.GET.get("period", "").upper(), Period.DAY)
    paused, numbers = overrides.paused_types(), statistics.by_type(period)
    names = {name} if name else {*numbers, *access.suggested_types(request.user), *paused}
    rows = [Row(each, each in paused, numbers.get(each, Numbers())) for each in sorted(names)]
    rows.sort(key=lambda row: (not row.is_paused, -row.numbers.failures, -row.numbers.runs))
    context: Context = {
        "title": name or "Task types",
        "opts": None,
        "may_switch": may_switch,
        "name": name,
        "rows": rows[:MOST_TYPES],
        "others": max(len(rows) - MOST_TYPES, 0),
        "period": period.name.lower(),
        "periods": [each.name.lower() for each in Period],
        "width": duration(period.width),
        "charts": _charts(statistics.over_time(period, name or None)),
    }
    return page.page(request, "task_types.html", context)


def _charts(stretches: list[statistics.Stretch]) -> list[Chart]:
    charts = []
    for title, style, measure, written in MEASURES:
        values = [measure(each.numbers) or 0 for each in stretches]
        peak = max(values)
        bars = [
            Bar(each.start, f"{100 * value / peak:.1f}" if value else "", written(value))
            for each, value in zip(stretches, values, strict=True)
        ]
        charts.append(Chart(title, style, bars, written(peak) if peak else NOTHING))
    return charts


def _switch(request: HttpRequest) -> HttpResponse:
    switch = switches.pause_type if "pause" in request.POST else switches.resume_type
    try:
        messages.success(request, switch(request.user, request.POST.get("type", "")))
    except BelfryError as refusal:
        messages.warning(request, str(refusal))
    return back(request)
