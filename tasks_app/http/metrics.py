"""The metrics. All are read from the database, so every web process gives the same answer."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from itertools import accumulate, product
from typing import Any

from django.db.models import Min
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from tasks_app.core.options import DEFAULT_QUEUE
from tasks_app.engine import queues, recurrence
from tasks_app.engine.database import db
from tasks_app.models import Beat, Queue, RecurrentTask, RunStatus, Worker
from tasks_app.models.runs import FAILURES
from tasks_app.observability.numbers import BOUNDS, Histogram
from tasks_app.operations.monitoring import counts, health, statistics
from tasks_app.operations.states import TaskState

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
# Dashboards and alert rules know these states by other names.
STATE_LABELS: dict[str, str] = {
    TaskState.WAITING: "ready",
    TaskState.HELD: "limited",
    TaskState.SCHEDULED: "deferred",
}


def exposition() -> bytes:
    return generate_latest(_Metrics())


class _Metrics(Collector):
    def collect(self) -> Iterator[Metric]:
        now = db.now()
        yield from _services()
        yield from _tasks(now)
        yield from _jobs(now)
        yield from _task_types()


def _services() -> Iterator[GaugeMetricFamily]:
    workers = queues.claiming_workers()
    yield _gauge("healthy", "1 while the health check passes.", not health.check())
    yield _gauge("workers", "Workers that are alive and not stopping.", len(workers))
    yield _gauge("worker_processes", "Their pool processes.", sum(w.concurrency for w in workers))
    yield _gauge("beats", "Beats that are alive.", Beat.objects.alive().count())


def _tasks(now: datetime) -> Iterator[GaugeMetricFamily]:
    """An autoscaler would take a series that vanishes for a failed scrape, so known queues have zeros."""
    numbers = {
        (queue, STATE_LABELS.get(state, state)): count for queue, state, count in counts.tasks_by_queue()
    }
    paused = dict(Queue.objects.values_list("name", "paused"))
    served = {queue for worker in Worker.objects.alive() for queue in worker.queues}
    known = sorted({DEFAULT_QUEUE, *served, *paused, *(queue for queue, _ in numbers)})
    states = [TaskState.RUNNING.value, *STATE_LABELS.values()]
    live = [
        (*series, count) for series, count in (dict.fromkeys(product(known, states), 0) | numbers).items()
    ]
    yield _labelled("tasks", "Tasks that are not over.", ["queue", "state"], live)
    next_due = dict.fromkeys(known) | {queue: head.due for queue, head in health.next_in_line().items()}
    waits = [(queue, _age(due, now)) for queue, due in next_due.items()]
    yield _labelled("queue_wait_seconds", "How long the next task has waited.", ["queue"], waits)
    yield _labelled("queue_paused", "1 while the queue is paused.", ["queue"], paused.items())
    ended = statistics.last_minute(now)
    yield _labelled("runs_last_minute", "Attempts that ended in the last minute.", ["queue", "status"], ended)


def _jobs(now: datetime) -> Iterator[GaugeMetricFamily]:
    earliest = RecurrentTask.objects.aggregate(slot=Min("next_execution_time"))["slot"]
    yield _gauge("jobs_active", "Jobs that are switched on.", counts.jobs("active"))
    yield _gauge("jobs_failing", "Active jobs whose last run failed.", counts.jobs("failing"))
    yield _gauge("schedule_delay_seconds", "How late the earliest unfired slot is.", _age(earliest, now))
    yield _gauge("suspended", "1 while the scheduler is suspended.", bool(recurrence.suspension()))


def _task_types() -> Iterator[Metric]:
    totals = statistics.totals()
    runs = CounterMetricFamily("belfry_task_runs", "Attempts that have ended.", labels=["type", "status"])
    # Prometheus sees no increase in the first sample of a series, so these begin at 0.
    zeros: dict[str, int] = dict.fromkeys([RunStatus.SUCCEEDED, *sorted(FAILURES)], 0)
    for task_type, numbers in totals.items():
        for status, count in (zeros | numbers.statuses).items():
            runs.add_metric([task_type, str(status)], count)
    yield runs
    waits = {task_type: numbers.wait for task_type, numbers in totals.items()}
    yield _histograms("task_wait_seconds", "From when an attempt was due until it started.", waits)
    durations = {task_type: numbers.duration for task_type, numbers in totals.items()}
    yield _histograms("task_duration_seconds", "How long an attempt took.", durations)


def _histograms(name: str, meaning: str, by_type: dict[str, Histogram]) -> HistogramMetricFamily:
    family = HistogramMetricFamily(f"belfry_{name}", meaning, labels=["type"])
    bounds = [*map(str, BOUNDS), "+Inf"]
    for task_type, histogram in by_type.items():
        buckets = [*zip(bounds, accumulate(histogram.counts), strict=True)]
        family.add_metric([task_type], buckets, histogram.seconds)
    return family


def _gauge(name: str, meaning: str, value: float) -> GaugeMetricFamily:
    return _labelled(name, meaning, [], [(value,)])


def _labelled(name: str, meaning: str, labels: list[str], rows: Iterable[Sequence[Any]]) -> GaugeMetricFamily:
    family = GaugeMetricFamily(f"belfry_{name}", meaning, labels=labels)
    for *label_values, value in rows:
        family.add_metric(label_values, value)
    return family


def _age(moment: datetime | None, now: datetime) -> float:
    return max((now - moment).total_seconds(), 0) if moment else 0
