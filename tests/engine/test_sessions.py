"""What a task does to its database session harms neither the engine nor the next task."""

import pytest
from django.contrib.auth.models import Group
from django.db import connection, transaction

from tasks_app import TaskFailed
from tasks_app.models import TaskRun, WorkerTask
from tasks_app.worker import inline
from tests.sample.attempts import set_path
from tests.sample.basics import add, create_group
from tests.sample.concurrent import await_sql, query, raise_speechless, run_sql
from tests.support import journal
from tests.support.cluster import ROOT
from tests.support.waiting import wait_until

# What a task does, how the next one would notice, and what that one should find.
CHANGES = [
    ("SET search_path TO customer_a", "SHOW search_path", '"$user", public'),
    ("/* why */ set statement_timeout = 1234", "SHOW statement_timeout", "0"),
    ("SELECT set_config('app.tenant', 'a', false)", "SELECT current_setting('app.tenant', true)", None),
    ("CREATE TEMP TABLE scratch (n int)", "SELECT to_regclass('scratch')", None),
    ("SELECT pg_advisory_lock(7)", "SELECT pg_advisory_unlock(7)", False),
    ('SET"search_path"TO customer_a', "SHOW search_path", '"$user", public'),
    ("""SELECT "set_config"('search_path', 'a', false)""", "SHOW search_path", '"$user", public'),
    (
        "UPDATE pg_settings SET setting = 'a' WHERE name = 'search_path'",
        "SHOW search_path",
        '"$user", public',
    ),
    ("SET default_transaction_read_only = on", "SHOW transaction_read_only", "off"),
]
BACKEND = "SELECT pg_backend_pid()"


def start_with(cluster, database_settings, **env):
    (cluster.folder / "changed.py").write_text(
        f"from tests.settings import *\nDATABASES['default'].update({database_settings})"
    )
    settings = {"DJANGO_SETTINGS_MODULE": "changed", "PYTHONPATH": f"{ROOT}:{cluster.folder}"}
    return cluster.worker(concurrency=1, env={**settings, **env})


@pytest.mark.postgres
@pytest.mark.parametrize(
    "settings",
    [
        "CONN_MAX_AGE=0",
        "CONN_MAX_AGE=600",
        pytest.param("CONN_MAX_AGE=0, OPTIONS={'pool': True}", marks=pytest.mark.needs("psycopg")),
    ],
)
def test_each_task_gets_a_clean_session_and_runs_once(cluster, settings):
    start_with(cluster, settings)

    for task in run_sql, run_sql.using(atomic=True):
        for change, look, clean in CHANGES:
            changing, looking = task.enqueue(change), task.enqueue(look)
            changing.wait(60)
            assert looking.wait(60) == clean, change

    assert set(TaskRun.objects.values_list("status", flat=True)) == {"succeeded"}
    assert Group.objects.count() == TaskRun.objects.count() == 4 * len(CHANGES)


@pytest.mark.postgres
def test_a_statement_is_read_in_any_form_that_the_driver_takes(cluster):
    start_with(cluster, "CONN_MAX_AGE=600")

    for form in "composed", "bytes":
        set_path.enqueue(form).wait(60)
        assert run_sql.enqueue("SHOW search_path").wait(60) == '"$user", public', form


@pytest.mark.postgres
@pytest.mark.parametrize(("settings", "sessions"), [("CONN_MAX_AGE=0", 3), ("CONN_MAX_AGE=600", 1)])
def test_a_clean_session_is_kept_as_the_settings_say(cluster, settings, sessions):
    start_with(cluster, settings)

    assert len({run_sql.enqueue(BACKEND).wait(60) for _ in range(3)}) == sessions


@pytest.mark.postgres
def test_coroutines_share_few_sessions_and_never_a_changed_one(cluster):
    start_with(cluster, "CONN_MAX_AGE=600", SCHEDULER_ASYNC_ORM_THREADS=2)
    changing = await_sql.enqueue("SET search_path TO customer_a", "SHOW search_path", gate="go")
    journal.wait_for("queried")
    others = [await_sql.enqueue(BACKEND, BACKEND, gate="go") for _ in range(10)]
    journal.wait_for("queried", 11)

    assert {await_sql.enqueue(BACKEND, "SHOW search_path").wait(60) for _ in range(4)} == {'"$user", public'}
    journal.open_gate("go")

    assert changing.wait(60) == "customer_a"
    assert len({handle.wait(60) for handle in others}) == 2


@pytest.mark.postgres
def test_an_atomic_task_waits_for_a_lock_while_it_settles(cluster):
    cluster.worker(concurrency=1, env={"SCHEDULER_LOCK_TIMEOUT": 3})  # The engine itself waits half a second.
    handle = create_group.enqueue("patient", gate="go")
    journal.wait_for("created")
    has_waited = (
        "SELECT count(*) FROM pg_locks WHERE NOT granted AND waitstart < clock_timestamp() - '1s'::interval"
    )

    with transaction.atomic():
        WorkerTask.objects.select_for_update().get()
        journal.open_gate("go")
        wait_until(lambda: query(has_waited))

    handle.wait(60)
    assert len(journal.entries("created")) == Group.objects.count() == 1


@pytest.mark.django_db
def test_an_error_that_cannot_be_printed_is_only_its_tasks_failure():
    speechless, neighbour = raise_speechless.enqueue(), add.enqueue(1)

    inline.run_due()

    with pytest.raises(TaskFailed, match="str"):
        speechless.wait(0)
    assert "raise_speechless" in speechless.run.traceback
    assert neighbour.wait(0) == 1
    assert connection.in_atomic_block
