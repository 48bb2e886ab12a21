import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from django.db import connection, transaction
from django.utils import timezone
from prometheus_client.parser import text_string_to_metric_families

from tasks_app.http.metrics import exposition
from tasks_app.models import TaskRun, TypeStatistics, WorkerTask
from tasks_app.observability import rollup
from tasks_app.observability.numbers import Histogram
from tasks_app.operations.monitoring import statistics
from tasks_app.operations.monitoring.statistics import Period
from tasks_app.worker.inline import run_due
from tests.sample.basics import add, fail
from tests.support.waiting import wait_until


def record(type="report", status="succeeded", ago=0, wait=0.5, duration=2.0):
    finished = timezone.now() - timedelta(seconds=ago)
    started = finished - timedelta(seconds=duration or 0)
    times = {"due_at": started - timedelta(seconds=wait), "started_at": started, "finished_at": finished}
    return TaskRun.objects.create(
        type=type, data={}, task_id=1, status=status, final=True, duration=duration, **times
    )


def runs(period=Period.HOUR):
    return {task_type: numbers.runs for task_type, numbers in statistics.by_type(period).items()}


def samples():
    families = text_string_to_metric_families(exposition().decode())
    return {(each.name, *sorted(each.labels.values())): each.value for f in families for each in f.samples}


def test_attempts_are_counted_once_and_outlast_the_history(db):
    add.enqueue(1)
    fail.using(attempts=2).enqueue()
    WorkerTask.objects.update(due_time=timezone.now() - timedelta(seconds=200))
    run_due()
    rollup.roll_up()
    add.enqueue(2)
    run_due()
    rollup.roll_up()
    rollup.roll_up()
    TaskRun.objects.all().delete()

    for period in Period:
        added, failed = (statistics.by_type(period)[each.type] for each in (add, fail))
        assert (added.runs, added.failures, failed.runs, failed.failure_rate) == (2, 0, 2, 1)
        assert added.wait.mean == pytest.approx(100, abs=20)
    assert statistics.last_minute(timezone.now() + timedelta(minutes=2)) == []
    assert sorted(statistics.last_minute(timezone.now())) == [
        ("default", "failed", 2),
        ("default", "succeeded", 2),
    ]


def test_each_period_has_its_own_runs_in_their_stretches(db, monkeypatch):
    monkeypatch.setattr(rollup, "CHUNK_RUNS", 1)
    for ago in 0, 2 * 3600, 3 * 86400, 30 * 86400, 32 * 86400:
        record(ago=ago)
    record("other", ago=600)
    rollup.roll_up()

    assert [runs(period)["report"] for period in Period] == [1, 2, 3, 4]
    stretches = statistics.over_time(Period.HOUR, "other")
    (busy,) = [each for each in stretches if each.numbers.runs]
    assert len(stretches) == 60
    assert busy.start <= TaskRun.objects.get(type="other").finished_at < busy.end
    assert sum(each.numbers.runs for each in statistics.over_time(Period.HOUR)) == 2


def test_metrics_have_counters_and_cumulative_histograms(db):
    record(duration=0.1, wait=20)
    record(duration=2, status="timed_out", wait=-1)
    record(duration=20_000)
    record(duration=None, status="cancelled")
    rollup.roll_up()
    found = samples()

    statuses = "succeeded", "timed_out", "cancelled", "failed"
    assert [found["belfry_task_runs_total", *sorted(["report", each])] for each in statuses] == [2, 1, 1, 0]
    bounds = "0.025", "0.1", "2.5", "14400.0", "+Inf"
    assert [found["belfry_task_duration_seconds_bucket", each, "report"] for each in bounds] == [
        0,
        1,
        2,
        2,
        3,
    ]
    assert found["belfry_task_duration_seconds_sum", "report"] == pytest.approx(20_002.1)
    assert found["belfry_task_wait_seconds_sum", "report"] == pytest.approx(20.5, abs=0.01)
    assert found["belfry_task_wait_seconds_count", "report"] == 3


def test_labels_are_bounded_and_freed_after_a_month(db, settings):
    settings.SCHEDULER_METRICS_MAX_TYPES = 2
    for name in "abcda":
        record(name)
        rollup.roll_up()
    assert {name: each.runs for name, each in statistics.totals().items()} == {"a": 2, "b": 1, "(other)": 2}
    assert runs() == {"a": 2, "b": 1, "c": 1, "d": 1}

    TypeStatistics.objects.filter(type="b").exclude(width=0).update(start=0)
    record("c")
    rollup.roll_up()
    assert {name: each.runs for name, each in statistics.totals().items()} == {"a": 2, "c": 1, "(other)": 2}


def test_quantiles_are_interpolated_within_a_bucket():
    histogram = Histogram()
    assert histogram.quantile(0.5) is histogram.mean is None
    histogram.counts[0], histogram.counts[8], histogram.counts[-1] = 5, 4, 1
    assert [histogram.quantile(share) for share in (0.5, 0.7, 1)] == [0.001, 20, 14400]


@pytest.mark.postgres
def test_a_run_that_commits_after_a_later_one_still_counts(transactional_db, monkeypatch):
    monkeypatch.setattr(rollup, "PATIENCE_SECONDS", 0.05)
    written, may_commit = threading.Event(), threading.Event()

    def settle_slowly():
        with transaction.atomic():
            record("slow")
            written.set()
            may_commit.wait(30)
        connection.close()

    with ThreadPoolExecutor() as pool:
        pool.submit(settle_slowly)
        written.wait(30)
        record("quick")
        rollup.roll_up()
        may_commit.set()
    rollup.roll_up()
    assert runs() == {"quick": 1, "slow": 1}


def test_two_workers_keep_the_numbers_exact(cluster):
    cluster.worker(1), cluster.worker(1)
    add.enqueue_many([{"a": number} for number in range(3000)])
    wait_until(lambda: runs().get(add.type, 0) >= 3000)
    rollup.roll_up()
    assert runs() == {add.type: 3000}
