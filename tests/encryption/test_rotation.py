"""After `scheduler reencrypt`, nothing needs the old key, whatever workers do meanwhile."""

import pytest
from django.core.management import call_command
from django.db import connection
from django_celery_beat.models import IntervalSchedule, PeriodicTask

from tasks_app import jobs, testing
from tasks_app.celery.periodic import calls
from tasks_app.engine import control
from tasks_app.engine.database import chunked
from tasks_app.models import FutureTask, WorkerTask
from tasks_app.operations.maintenance import reencryption
from tests.sample import encrypted as work
from tests.support import journal
from tests.support.dump import places_that_need
from tests.support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("transactional_db")

VALUE = "patient-7f3a91"


def test_running_tasks_do_not_bring_the_old_key_back(cluster, use_keys, key, new_key):
    failing = work.spread.enqueue(VALUE, gate="go", fails=True)
    retried = work.spread.using(attempts=2, backoff="1h").enqueue(VALUE, gate="go", fails=True)
    call = (work.call.s(VALUE, gate="go") | work.link.s(VALUE).set(countdown=3600)).delay()
    use_keys(new_key, key)
    cluster.worker(3)
    wait_until(lambda: WorkerTask.objects.exclude(log=None).count() == 3)

    call_command("scheduler", "reencrypt")
    journal.open_gate("go")
    wait_until(lambda: not WorkerTask.objects.exists() and FutureTask.objects.count() == 2)

    assert (failing.status, retried.status, call.parent.state) == ("failed", "scheduled", "SUCCESS")
    assert places_that_need(key) == set()


def test_what_a_killed_worker_has_left_is_encrypted_anew(cluster, use_keys, key, new_key):
    call = (work.call.s(VALUE, gate="go").set(on_crash="rerun") | work.link.s()).delay()
    worker = cluster.worker(1, env={"SCHEDULER_LOCK_TIMEOUT": 2})
    wait_until(lambda: WorkerTask.objects.exclude(log=None).exists())
    worker.kill()
    assert places_that_need(key)

    use_keys(new_key, key)
    call_command("scheduler", "reencrypt")
    assert places_that_need(key) == set()

    use_keys(new_key)
    journal.open_gate("go")
    cluster.worker(1, env={"SCHEDULER_LOCK_TIMEOUT": 2})
    assert call.get(60) == [{"seen": VALUE}]


def test_the_calls_of_periodic_tasks_and_jobs_are_encrypted_anew(use_keys, key, new_key):
    daily = IntervalSchedule.objects.create(every=1, period="days")
    for task in work.echo.type, work.call_unbound.name:
        PeriodicTask.objects.create(name=task, task=task, args=f'["{VALUE}"]', interval=daily)
    calls.run_now(PeriodicTask.objects.all())
    job = jobs.define("echo", params={"to": "a"}, steps=[jobs.Call(work.echo, value=VALUE)] * 2)
    jobs.run(job, params={"to": "b"})
    assert places_that_need(key)

    use_keys(new_key, key)
    call_command("scheduler", "reencrypt")
    assert places_that_need(key) == set()

    use_keys(new_key)
    assert [run.decrypted().result for run in testing.run_due()] == [VALUE] * 4


def test_a_task_that_changes_its_table_during_a_pass_is_not_missed(use_keys, key, new_key):
    handle = work.echo.using(run_after="1h").enqueue(VALUE)
    use_keys(new_key, key)
    moved = []

    def fall_due_before_its_table_is_searched(execute, sql, params, many, context):
        if not moved and f'"{FutureTask._meta.db_table}"."data"' in sql and " LIKE " in sql:
            moved.append(True)
            control.hasten([handle.id])
        return execute(sql, params, many, context)

    with connection.execute_wrapper(fall_due_before_its_table_is_searched):
        assert reencryption.reencrypt().is_complete
    assert WorkerTask.objects.get().pk == handle.id
    assert places_that_need(key) == set()


def test_tables_are_searched_a_stretch_at_a_time(monkeypatch, use_keys, key, new_key):
    monkeypatch.setattr(chunked, "READ_ROWS", 3)
    monkeypatch.setattr(reencryption, "PAGE_ROWS", 2)
    for number in range(14):
        work.echo.using(run_after="1h" if number % 3 else None).enqueue(number)

    use_keys(new_key)
    tables = WorkerTask._meta.db_table, FutureTask._meta.db_table
    assert reencryption.reencrypt() == (0, dict(zip(tables, (5, 9), strict=True)), True)
    use_keys(new_key, key)
    assert reencryption.reencrypt() == (14, {}, True)
    assert places_that_need(key) == set()
