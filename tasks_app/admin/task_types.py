"""Task types: how each is doing, and pausing one."""

from typing import NamedTuple

from django.http import HttpRequest, HttpResponse

from tasks_app.admin.base import BelfryAdmin, Context, answer
from tasks_app.admin.guard import require
from tasks_app.engine.gate import overrides
from tasks_app.operations.accounts import access
from tasks_app.operations.acting import switches
from tasks_app.operations.monitoring import statistics
from tasks_app.operations.monitoring.statistics import Numbers, Period

MOST_TYPES = 200


class Row(NamedTuple):
    name: str
    is_paused: bool
    numbers: Numbers

    def times(self) -> list[float | None]:
        histograms = self.numbers.wait, self.numbers.duration
        return [figure for each in histograms for figure in (each.mean, each.quantile(0.95))]


def task_types(page: BelfryAdmin, request: HttpRequest) -> HttpResponse:
    may_switch = page.has_operate_permission(request)
    if request.method == "POST":
        require(may_switch)
        switch = switches.pause_type if "pause" in request.POST else switches.resume_type
        return answer(request, lambda: switch(request.user, request.POST.get("type", "")))
    require(page.has_view_permission(request))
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
        "stretches": statistics.over_time(period, name or None),
    }
    return page.page(request, "task_types.html", context)
