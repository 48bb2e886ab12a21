"""The metrics. All are read from the database, so every web process gives the same answer."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, timedelta
from typing import Any

from django.db.models import Min
from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from tasks_app.engine import db, recurrence
from tasks_app.models import Beat, Queue, RecurrentTask, Worker
from tasks_app.operations import counts, health
from tasks_app.operations.states import TaskState

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
# Dashboards and alert rules know these states by other names.
STATE_LABELS: dict[str, str] = {
    TaskState.WAITING: "ready",
    TaskState.HELD: "limited",
    TaskState.SCHEDULED: "deferred",
}


def exposition() -> bytes:
    return generate_latest(_Gauges())


class _Gauges(Collector):
    def collect(self) -> Iterator[GaugeMetricFamily]:
        now = db.now()
        yield from _services()
        yield from _tasks(now)
        yield from _jobs(now)


def _services() -> Iterator[GaugeMetricFamily]:
    workers = list(Worker.objects.alive())
    yield _gauge("healthy", "1 while the health check passes.", not health.check())
    yield _gauge("workers", "Workers that are alive.", len(workers))
    yield _gauge("worker_processes", "Tasks that they can run at once.", sum(w.concurrency for w in workers))
    yield _gauge("beats", "Beats that are alive.", Beat.objects.alive().count())


def _tasks(now: datetime) -> Iterator[GaugeMetricFamily]:
    live = [(queue, STATE_LABELS.get(state, state), count) for queue, state, count in counts.tasks_by_queue()]
    yield _labelled("tasks", "Tasks that are not over.", ["queue", "state"], live)
    waits = [(queue, _age(due, now)) for queue, due in health.next_in_line().items()]
    yield _labelled("queue_wait_seconds", "How long the next task has waited.", ["queue"], waits)
    paused = Queue.objects.values_list("name", "paused")
    yield _labelled("queue_paused", "1 while the queue is paused.", ["queue"], paused)
    ended = counts.runs_by_queue(since=now - timedelta(minutes=1))
    yield _labelled("runs_last_minute", "Attempts that ended in the last minute.", ["queue", "status"], ended)


def _jobs(now: datetime) -> Iterator[GaugeMetricFamily]:
    earliest = RecurrentTask.objects.aggregate(slot=Min("next_execution_time"))["slot"]
    yield _gauge("jobs_active", "Jobs that are switched on.", counts.jobs("active"))
    yield _gauge("jobs_failing", "Active jobs whose last run failed.", counts.jobs("failing"))
    yield _gauge("schedule_delay_seconds", "How late the earliest unfired slot is.", _age(earliest, now))
    yield _gauge("suspended", "1 while the scheduler is suspended.", bool(recurrence.suspension()))


def _gauge(name: str, meaning: str, value: float) -> GaugeMetricFamily:
    return _labelled(name, meaning, [], [(value,)])


def _labelled(name: str, meaning: str, labels: list[str], rows: Iterable[Sequence[Any]]) -> GaugeMetricFamily:
    family = GaugeMetricFamily(f"belfry_{name}", meaning, labels=labels)
    for *label_values, value in rows:
        family.add_metric(label_values, value)
    return family


def _age(moment: datetime | None, now: datetime) -> float:
    return max((now - moment).total_seconds(), 0) if moment else 0
