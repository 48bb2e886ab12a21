import os
import pty
import re
import subprocess
import termios
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from io import StringIO
from select import select

import pytest
from django.contrib.admin.models import CHANGE, LogEntry
from django.core.management import CommandError, call_command
from django.db import connection, transaction
from django.db.models import BooleanField, F
from django.db.models.expressions import RawSQL
from django.utils import timezone

from tasks_app import jobs, retention
from tasks_app.engine.database import bulk
from tasks_app.jobs.scheduling import service
from tasks_app.models import Job, JobRun, JobVersion, RecurrentTask, TaskRun
from tasks_app.models.notifications import AlertCounter, Notification
from tasks_app.models.workflows import WORKFLOW, WorkflowEvent, WorkflowRun
from tasks_app.retention import sweep
from tasks_app.schedules import Cron
from tasks_app.worker import inline
from tests.sample.basics import add, fail
from tests.support.cluster import MANAGE

OLD = timezone.now() - timedelta(days=400)
ADD = jobs.Call(add, a=1)


def purge(command, *arguments):
    call_command(command, *arguments, stdout=(output := StringIO()))
    return output.getvalue()


def run_due():
    inline.run_due(serves=lambda queue: queue == "default")


def record(finished_at, status="succeeded", count=1, **columns):
    shared = {"type": "t", "data": "{}", "options": "{}", "status": status, "final": True, **columns}
    ids = list(range(10**9, 10**9 + count))
    return bulk.insert(TaskRun, {"task_id": ids}, {"finished_at": finished_at, **shared})


def test_successes_stay_a_week_failures_a_year_and_attempts_of_live_tasks_for_ever(db):
    waiting = fail.using(attempts=2, backoff=3600).enqueue()
    run_due()
    TaskRun.objects.update(finished_at=OLD)
    now = timezone.now()
    kept = [TaskRun.objects.get(task_id=waiting.id).pk]
    kept += record(now - timedelta(days=6)) + record(now - timedelta(days=360), "failed")
    record(now - timedelta(days=8))
    record(OLD, "failed")

    assert "Would remove task runs: 2\n" in purge("purgelogs", "--dry-run")
    assert TaskRun.objects.count() == 5
    assert "Removed task runs: 2\n" in purge("purgelogs")
    assert sorted(TaskRun.objects.values_list("pk", flat=True)) == kept


def test_batches_pass_over_the_rows_between_them_that_stay(db, monkeypatch):
    monkeypatch.setattr(sweep, "CHUNK_ROWS", 2)
    job, kept = jobs.define("job", steps=[ADD]), []
    for _ in range(5):
        record(OLD)
        kept += record(timezone.now())
        for moment in OLD, timezone.now():
            job.runs.create(version=1, status="failed", triggered_at=moment, finished_at=moment)

    output = purge("purgelogs")

    assert ("Removed job runs: 5\n" in output, "Removed task runs: 5\n" in output) == (True, True)
    assert sorted(TaskRun.objects.values_list("pk", flat=True)) == kept
    assert job.runs.filter(finished_at__gt=OLD).count() == job.runs.count() == 5


def test_the_cut_off_is_in_calendar_months_and_only_older_rows_go(db, settings):
    settings.CN_KEEPLOGS = "1"
    cutoff = datetime(2027, 2, 28, 12, tzinfo=UTC)
    [kept] = record(cutoff, "failed")
    record(cutoff - timedelta(microseconds=1), "failed")

    for expired in retention.expired_logs(datetime(2027, 3, 31, 12, tzinfo=UTC)):
        list(expired.delete())
    assert TaskRun.objects.get().pk == kept


def test_runs_take_their_steps_along_but_not_the_counters_and_unfinished_ones_stay(db):
    job = jobs.define("quick", steps=[ADD, ADD])
    jobs.run(job)
    stuck = jobs.run(jobs.define("stuck", steps=[ADD, ADD.using(queue="unserved")]))
    run_due()
    JobRun.objects.update(triggered_at=OLD, started_at=OLD)
    recent = jobs.run(job)
    run_due()
    TaskRun.objects.update(finished_at=OLD)
    growing = job.runs.create(version=1, status="skipped", triggered_at=OLD, finished_at=timezone.now())
    average = jobs.get(job).average_duration

    assert "Removed job runs: 1\n" in purge("purgelogs")

    assert set(JobRun.objects.all()) == {stuck, recent, growing}
    assert (stuck.step_runs.count(), recent.step_runs.count(), TaskRun.objects.count()) == (1, 2, 3)
    assert (jobs.get(job).run_count, jobs.get(job).average_duration) == (2, average)


def test_an_unfinished_workflow_run_keeps_its_steps_and_events(db):
    for key, finished_at in (("waiting", None), ("over", OLD)):
        run = WorkflowRun.objects.create(key=key, message={}, created_at=OLD, finished_at=finished_at)
        run.events.create(name="paid", event_id="1")
        record(OLD, owner_kind=WORKFLOW, owner_id=run.pk)

    assert "Removed workflow runs: 1\n" in purge("purgelogs")

    waiting = WorkflowRun.objects.get(key="waiting")
    assert (WorkflowEvent.objects.get().run, TaskRun.objects.get().owner_id) == (waiting, waiting.pk)


def test_the_host_projects_logged_actions_stay(admin_user):
    for subject in (admin_user, jobs.define("job", steps=[ADD])):
        LogEntry.objects.log_actions(admin_user.pk, [subject], CHANGE)
    LogEntry.objects.update(action_time=OLD)
    purge("purgelogs")
    assert LogEntry.objects.get().get_edited_object() == admin_user


def test_the_newest_versions_stay_and_those_that_unfinished_runs_use(db):
    for number in range(1, 5):
        job = jobs.define("job", steps=[jobs.Call(add, a=number), ADD])
        deleted = jobs.define("deleted", steps=[jobs.Call(add, a=number)])
        if number == 2:
            run = jobs.run(job)
    jobs.delete(deleted)
    age = timedelta(days=400)
    for version in JobVersion.objects.order_by("version").values_list("pk", flat=True):
        JobVersion.objects.filter(pk=version).update(
            valid_from=F("valid_from") - age, valid_to=F("valid_to") - age
        )
    jobs.update(job, description="Replaced only today.")

    assert purge("purgeversions") == "Removed job versions: 5\n"

    assert set(JobVersion.objects.values_list("name", "version")) == {
        ("job", 2),
        ("job", 4),
        ("job", 5),
        ("deleted", 4),
    }
    run_due()
    assert jobs.get_run(run).status == "succeeded"


def test_old_notifications_go_unless_their_mail_is_still_to_be_sent(db):
    for title, created_at, delivery in (
        ("old", OLD, "sent"),
        ("unsent", OLD, "pending"),
        ("new", timezone.now(), "sent"),
    ):
        Notification.objects.create(title=title, created_at=created_at, delivery=delivery)
    for key, hour_ends_at in ("failing", timezone.now()), ("failed and was deleted", OLD):
        AlertCounter.objects.create(subject_key=key, failing=True, hour_ends_at=hour_ends_at)

    purge("purgemessages")

    assert {each.title for each in Notification.objects.all()} == {"unsent", "new"}
    assert AlertCounter.objects.get().pk == "failing"


@pytest.mark.once
@pytest.mark.parametrize("value", [0, -1, "1.5", "a year", 10**9])
def test_a_bad_retention_is_refused_before_anything_goes(db, settings, value):
    record(OLD)
    for command, name in (
        ("purgelogs", "CN_KEEPLOGS"),
        ("purgeversions", "CN_VERSIONAGE"),
        ("purgemessages", "KEEP_INBOX_MESSAGES"),
    ):
        setattr(settings, name, value)
        with pytest.raises(CommandError, match=name):
            purge(command)
    assert TaskRun.objects.exists()


@pytest.mark.once
def test_memory_does_not_grow_with_the_history(db, monkeypatch):
    monkeypatch.setattr(sweep, "CHUNK_ROWS", 500)

    def peak(count):
        record(OLD, count=count)
        tracemalloc.start()
        try:
            assert f"Removed task runs: {count:,}\n" in purge("purgelogs")
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)
    assert peak(15_000) < 2 * peak(1500)


@pytest.mark.postgres
def test_a_run_that_is_being_resumed_is_neither_purged_nor_waited_for(cluster):
    run = jobs.run(jobs.define("job", steps=[jobs.Call(fail)]))
    run_due()
    JobRun.objects.update(triggered_at=OLD, started_at=OLD)
    jobs.update("job", description="Changed.")
    JobVersion.objects.filter(version=1).update(valid_from=OLD, valid_to=OLD + timedelta(days=1))

    with transaction.atomic():
        jobs.resume(run)
        with ThreadPoolExecutor(1) as other:
            output = other.submit(lambda: purge("purgelogs") + purge("purgeversions")).result()
            other.submit(lambda: connection.close()).result()

    assert ("Removed job runs: 0" in output, "Removed job versions: 0" in output) == (True, True)
    assert (run.step_runs.count(), run.definition.version) == (1, 1)


@pytest.mark.once
def test_a_terminal_gets_a_progress_bar(cluster):
    record(OLD, count=3)
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    subprocess.run([*MANAGE, "purgelogs"], stderr=terminal, env=cluster.environment(), check=True)
    shown = b""
    while select([screen], [], [], 0)[0]:
        shown += os.read(screen, 4096)
    os.close(screen)
    os.close(terminal)
    assert re.search(r"task runs [^\r\n]*100%", shown.decode())


@pytest.mark.once
def test_the_built_in_jobs_purge_and_keep_what_an_operator_did_to_them(transactional_db, settings):
    settings.SCHEDULER_PURGE_JOBS = True
    service.declare()
    tomorrow = timezone.now() + timedelta(days=1)
    due = Job.objects.with_next_run().filter(next_run_at__lte=tomorrow)
    assert {job.name for job in due} == {"purgelogs", "purgeversions", "purgemessages"}

    jobs.update("purgelogs", schedule=Cron("0 12 * * 0"))
    jobs.deactivate("purgeversions")
    jobs.delete("purgemessages")
    before = list(Job.objects.order_by("id").values())
    service.declare()
    assert list(Job.objects.order_by("id").values()) == before

    record(OLD)
    run = jobs.run("purgelogs")
    run_due()
    assert TaskRun.objects.get() == run.step_runs.get()
    assert "Removed task runs: 1" in run.step_runs.get().output


def test_workers_purge_until_a_beat_has_made_the_jobs(db, settings):
    def left_after_duty():
        retention.daily.purge_without_beat()
        return TaskRun.objects.count()

    record(OLD)
    record(timezone.now())
    assert left_after_duty() == 2
    settings.SCHEDULER_PURGE_JOBS = True
    assert left_after_duty() == 1

    retention.daily.declare_purges()
    jobs.delete("purgelogs")
    record(OLD)
    assert left_after_duty() == 2


def test_workers_take_over_the_purges_of_a_beat_that_was_removed(db, settings):
    settings.SCHEDULER_PURGE_JOBS = True
    retention.daily.declare_purges()
    jobs.deactivate("purgemessages")
    record(OLD)
    Notification.objects.create(title="old", created_at=OLD, delivery="sent")
    RecurrentTask.objects.exclude(next_execution_time=None).update(
        next_execution_time=timezone.now() - timedelta(hours=2)
    )

    retention.daily.purge_without_beat()

    assert (TaskRun.objects.count(), Notification.objects.count()) == (0, 1)


@pytest.fixture
def few_rows_in_time(transactional_db):
    """As if a `statement_timeout` let a statement delete only 20 runs. It fails with the same code."""
    with connection.cursor() as cursor:
        cursor.execute("""
            CREATE FUNCTION cancel_big_delete() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
                IF (SELECT count(*) FROM gone) > 20 THEN RAISE query_canceled; END IF; RETURN NULL;
            END $$;
            CREATE TRIGGER cancel_big_delete AFTER DELETE ON tasks_app_taskrun REFERENCING OLD TABLE AS gone
            EXECUTE FUNCTION cancel_big_delete()""")
        yield
        cursor.execute("DROP FUNCTION cancel_big_delete CASCADE")


@pytest.mark.postgres
def test_a_delete_that_is_too_slow_is_made_smaller(few_rows_in_time):
    record(OLD, count=200)
    for key, steps in ("long", 100), ("short", 15), ("short too", 15):
        run = WorkflowRun.objects.create(key=key, message={}, created_at=OLD, finished_at=OLD)
        record(OLD, count=steps, owner_kind=WORKFLOW, owner_id=run.pk)

    output = purge("purgelogs")

    assert ("Removed workflow runs: 3\n" in output, "Removed task runs: 200\n" in output) == (True, True)
    assert not TaskRun.objects.exists()


@pytest.mark.postgres
def test_a_search_that_is_too_slow_is_made_smaller(transactional_db, monkeypatch):
    monkeypatch.setattr(sweep, "WIDEST_STRETCH", 12)
    record(OLD, count=20)
    kept = record(timezone.now())
    record(OLD, count=20)
    slowly = RawSQL("pg_sleep(0.01 + 0 * tasks_app_taskrun.id) IS NOT NULL", (), BooleanField())
    expired = retention.Expired("runs", TaskRun.objects.filter(slowly, finished_at=OLD))
    connection.cursor().execute("SET statement_timeout = 350")
    try:
        assert (expired.count, sum(expired.delete())) == (40, 40)
    finally:
        connection.close()
    assert [*TaskRun.objects.values_list("pk", flat=True)] == kept
