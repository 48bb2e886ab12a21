"""One measure of the tasks' numbers over time, as a bar chart."""

from collections.abc import Callable
from datetime import datetime
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import urlencode

from django import template

from tasks_app.observability.numbers import Numbers
from tasks_app.templatetags.belfry_admin import NOTHING, duration, list_url, share

if TYPE_CHECKING:
    from tasks_app.operations.monitoring.statistics import Stretch

register = template.Library()


class Measure(NamedTuple):
    title: str
    style: str
    of: Callable[[Numbers], float | None]
    written: Callable[[float], str]
    filters: dict[str, str] = {}  # Of the list of attempts.


class Bar(NamedTuple):
    start: datetime
    height: str  # In per cent of the peak.
    value: str
    url: str


MEASURES = {
    "runs": Measure("Attempts", "succeeded", lambda each: each.runs, "{:,}".format),
    "failure_rate": Measure(
        "Failure rate", "failed", lambda each: each.failure_rate, share, {"outcome": "failures"}
    ),
    "wait": Measure("Wait, 95th percentile", "due", lambda each: each.wait.quantile(0.95), duration),
    "duration": Measure(
        "Duration, 95th percentile", "running", lambda each: each.duration.quantile(0.95), duration
    ),
}


@register.inclusion_tag("admin/tasks_app/parts/chart.html")
def belfry_chart(
    stretches: list["Stretch"], name: str, period: str, task_type: str = ""
) -> dict[str, object]:
    """The heading has the measure of the whole period. It leads to its attempts, and so does each bar."""
    measure, attempts = MEASURES[name], list_url("taskrun")
    filters = measure.filters | ({"type": task_type} if task_type else {})

    def url(first: "Stretch", last: "Stretch") -> str:
        span = {"since": first.start.isoformat(), "before": last.end.isoformat()}
        return f"{attempts}?{urlencode(filters | span)}"

    values = [measure.of(each.numbers) or 0 for each in stretches]
    peak = max(values)
    bars = [
        Bar(each.start, f"{100 * value / peak:.1f}" if value else "", measure.written(value), url(each, each))
        for each, value in zip(stretches, values, strict=True)
    ]
    return {
        "measure": measure,
        "bars": bars,
        "peak": measure.written(peak) if peak else NOTHING,
        "width": (stretches[0].end - stretches[0].start).total_seconds(),
        "period": period,
        "total": measure.written(measure.of(Numbers.total([each.numbers for each in stretches])) or 0),
        "url": url(stretches[0], stretches[-1]),
    }
