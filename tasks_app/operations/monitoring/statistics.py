"""Runs, failures, waits and durations of each task type. They lag by a few seconds, and are for operators."""

from collections import Counter, defaultdict
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from django.db.models import Count, QuerySet

from tasks_app.engine.database import db
from tasks_app.models import StatisticsCursor, TaskRun, TypeStatistics
from tasks_app.observability.numbers import Numbers as Numbers
from tasks_app.observability.numbers import Period as Period
from tasks_app.observability.numbers import decode
from tasks_app.observability.rollup import ALL_TIME


class Stretch(NamedTuple):
    start: datetime
    end: datetime
    numbers: Numbers


def by_type(period: Period) -> dict[str, Numbers]:
    """The numbers of each type that had a run in the period."""
    parts = defaultdict(list)
    for task_type, stored in _rows(period, _starts(period)).values_list("type", "numbers"):
        parts[task_type].append(decode(stored))
    return {task_type: Numbers.total(each) for task_type, each in sorted(parts.items())}


def over_time(period: Period, task_type: str | None = None) -> list[Stretch]:
    """Every stretch of the period, the oldest first, for one type or for all together."""
    starts = _starts(period)
    rows, parts = _rows(period, starts), defaultdict(list)
    for start, stored in (rows.filter(type=task_type) if task_type else rows).values_list("start", "numbers"):
        parts[start].append(decode(stored))
    return [
        Stretch(_time(start), _time(start + period.width), Numbers.total(parts[start])) for start in starts
    ]


def totals() -> dict[str, Numbers]:
    """Numbers that only ever rise. Types beyond SCHEDULER_METRICS_MAX_TYPES count together."""
    rows = TypeStatistics.objects.filter(width=ALL_TIME).order_by("type").values_list("type", "numbers")
    return {task_type: decode(stored) for task_type, stored in rows}


def last_minute(now: datetime) -> list[tuple[str, str, int]]:
    """The queue, the status and the number of the attempts that have ended. This one does not lag."""
    since = now - timedelta(minutes=1)
    cursor = StatisticsCursor.objects.first() or StatisticsCursor()
    uncounted = TaskRun.objects.filter(id__gt=cursor.last_run_id, finished_at__gte=since)
    rows = uncounted.values_list("queue", "status").annotate(Count("id"))
    runs = Counter({(queue, status): count for queue, status, count in rows})
    for second, queue, status, count in cursor.last_minute:
        if second >= since.timestamp():
            runs[queue, status] += count
    return [(*key, count) for key, count in runs.items()]


def _starts(period: Period) -> range:
    return period.starts(db.now().timestamp())


def _rows(period: Period, starts: range) -> QuerySet[TypeStatistics]:
    return TypeStatistics.objects.filter(width=period.width, start__gte=starts[0])


def _time(seconds: int) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)
