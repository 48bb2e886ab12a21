import json
import signal
from datetime import timedelta

import pytest
from django.core.management import CommandError, call_command
from django.db import transaction
from django.utils import timezone

from tasks_app import jobs, scheduler_db
from tasks_app.engine import recurrence
from tasks_app.engine.enqueueing import future
from tasks_app.engine.tasks import task_locks
from tasks_app.models import RecurrentTask, Tenant, WorkerTask
from tasks_app.schedules import Every
from tests.sample.basics import add, die, echo, fail, mark
from tests.support.cluster import MANAGE


@pytest.fixture
def scheduler(db, capsys):
    def run(*arguments):
        call_command("scheduler", *arguments)
        return capsys.readouterr().out

    return run


def make_overdue():
    RecurrentTask.objects.update(next_execution_time=timezone.now() - timedelta(days=1))


def test_the_summary_shows_every_group_and_counts_what_it_leaves_out(scheduler):
    first, second, *_ = echo.enqueue_many([{}] * 5)
    scheduler_db.task_lock(first.id, 7, 4321)
    echo.using(run_after=timedelta(hours=1)).enqueue()
    acme = Tenant.objects.create(name="acme")
    jobs.define("nightly", schedule="0 3 * * *", steps=[jobs.Call(echo)], tenant=acme)

    tables = json.loads(scheduler("summary", "--json", "--limit", "1"))["tables"]

    assert [(table["header"], len(table["rows"]), table["left_out"]) for table in tables] == [
        ("Tasks to be executed in future:", 1, 0),
        ("Recurrent cron tasks:", 0, 0),
        ("Recurrent generic agent tasks:", 0, 0),
        ("Recurrent job tasks:", 1, 0),
        ("Unhandled Worker Tasks:", 1, 3),
        ("Handled Worker Tasks:", 1, 0),
    ]
    [nightly], [free], [locked] = (table["rows"] for table in tables[3:])
    assert (nightly["name"], nightly["last_worker_status"]) == ("nightly", "N/A")
    assert free["task_id"] == second.id
    assert (locked["node_id"], locked["pid"]) == ("007", "00004321")
    assert "3 more left out" in scheduler("summary", "worker", "--limit", "1")


@pytest.mark.once
def test_the_summary_fits_the_terminal_and_loses_no_text(scheduler, monkeypatch):
    monkeypatch.setenv("COLUMNS", "60")
    echo.using(name="[bold]:smile:" + "§" * 100).enqueue()

    printed = scheduler("summary", "worker")

    assert max(map(len, printed.splitlines())) <= 60
    assert "[bold]:smile:" in printed
    assert printed.count("§") == 100
    assert "No task is running." in printed


@pytest.mark.once
def test_suspend_and_resume(scheduler):
    assert "now suspended" in scheduler("suspend")
    assert "already suspended" in scheduler("suspend")
    assert "is suspended" in scheduler("summary")
    assert "fire again" in scheduler("resume")
    assert recurrence.suspension() is None
    assert "not suspended" in scheduler("resume")


@pytest.mark.once
def test_health_fails_while_there_is_a_problem(scheduler, capsys):
    assert scheduler("health") == "Belfry is healthy.\n"
    jobs.define("nightly", schedule="0 3 * * *", steps=[jobs.Call(echo)])
    make_overdue()

    with pytest.raises(CommandError, match="not healthy"):
        scheduler("health", "--json")
    [problem] = json.loads(capsys.readouterr().out)["problems"]
    assert "'nightly'" in problem


def test_a_tick_alone_fires_runs_stops_rescues_and_mails(cluster, smtp):
    job = jobs.define("daily", schedule=Every("1d"), steps=[jobs.Call(add, a=1), jobs.Call(add, a=2)])
    make_overdue()
    stuck = mark.using(timeout=0.2).enqueue(gate="never")
    broken = fail.enqueue()
    later = echo.using(run_after=timedelta(hours=1)).enqueue()
    elsewhere = echo.using(queue="other").enqueue()
    orphan = echo.enqueue("rescued")
    task_locks.lock([orphan.id], task_locks.new_token(), 1, "a worker that has died")
    WorkerTask.objects.filter(id=orphan.id).update(lock_time=timezone.now() - timedelta(hours=1))
    env = {
        "SCHEDULER_LOCK_TIMEOUT": 3,
        "SCHEDULER_JOB_FAILURE_EMAIL_TO": "ops@example.com",
        "SCHEDULER_CRON_TASKS": json.dumps(
            {
                "a": {
                    "task_name": "declared",
                    "schedule": "@yearly",
                    "module": "tasks_app.tasks",
                    "function": "hello",
                }
            }
        ),
    }

    result = cluster.manage("scheduler", "tick", "--queues", "default", "--json", env=env)

    assert result.returncode == 0, result.stderr
    assert job.runs.exclude(status="skipped").get().status == "succeeded"
    assert (stuck.run.status, broken.run.status, orphan.run.result) == ("timed_out", "failed", "rescued")
    assert (later.status, elsewhere.status) == ("scheduled", "waiting")
    assert jobs.get("declared").next_run_at
    assert json.loads(result.stdout) == {"fired": 1, "ran": 5, "failed": 2, "mailed": 2}
    assert len(smtp.messages) == 2


@pytest.mark.postgres
def test_a_tick_runs_a_task_that_upkeep_is_just_making_ready(cluster):
    handle = echo.using(run_after=timedelta(0)).enqueue()
    with transaction.atomic():
        assert future.move_due() == 1
        tick = cluster.start("tick", [*MANAGE, "scheduler", "tick"])
        tick.wait_until(lambda: cluster.postgres.execute("SELECT 1 FROM pg_locks WHERE NOT granted"))

    assert (tick.wait(), handle.status) == (0, "succeeded")


@pytest.mark.once
def test_a_task_that_kills_its_tick_is_run_by_the_next(cluster):
    handle = die.enqueue(times=1)
    assert cluster.manage("scheduler", "tick").returncode == -signal.SIGKILL
    assert handle.status.is_live

    result = cluster.manage("scheduler", "tick", "--quiet")
    assert (result.returncode, result.stdout, handle.status) == (0, "", "succeeded")
