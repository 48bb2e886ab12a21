"""Each private part of Django, psycopg, billiard and Celery's pools that Belfry uses is as it expects."""

import ast
import asyncio
import inspect
import logging
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from threading import current_thread

import billiard.pool
import pytest
from asgiref.sync import sync_to_async
from celery import Celery
from celery.apps.worker import on_cold_shutdown
from celery.concurrency import prefork
from celery.concurrency.asynpool import AsynPool
from celery.worker.autoscale import Autoscaler
from celery.worker.components import Pool
from django.db import DataError, connections, transaction
from django.db.backends.postgresql.base import DatabaseWrapper

from tasks_app.core import celery_internals, django_internals, logging_internals, private_parts
from tasks_app.engine.database import db
from tasks_app.worker import pool_internals
from tests.support.cluster import ROOT


@pytest.fixture
def fresh(transactional_db):
    usual, connections["default"] = connections["default"], connections.create_connection("default")
    yield connections["default"]
    connections["default"].close()
    connections["default"] = usual


def test_every_call_of_the_driver_can_be_seen(fresh):
    calls, seen = django_internals.DriverCalls.of(fresh), []
    for step in fresh.ensure_connection, lambda: fresh.cursor().execute("SELECT 1"), fresh.commit:
        step()
        seen.append(calls.count)

    assert 0 < seen[0] < seen[1] < seen[2]
    assert calls.depth == 0


def test_an_open_transaction_can_be_read_and_dropped(fresh):
    blocks = [transaction.atomic(), transaction.atomic()]
    for block in blocks:
        block.__enter__()
    transaction.on_commit(print)
    assert django_internals.atomic_depth(fresh) == 2
    assert [*django_internals.commit_callbacks(fresh)] == [print]

    django_internals.force_close(fresh)

    assert fresh.cursor()
    assert (fresh.in_atomic_block, fresh.get_autocommit()) == (False, True)


@pytest.mark.parametrize(("age", "is_due"), [(0, True), (600, False)])
def test_a_connection_is_reviewed_when_django_would_close_it(fresh, age, is_due):
    fresh.settings_dict = {**fresh.settings_dict, "CONN_MAX_AGE": age, "CONN_HEALTH_CHECKS": False}
    fresh.ensure_connection()

    assert django_internals.is_due_for_review(fresh) is is_due
    fresh.close_if_unusable_or_obsolete()
    assert (fresh.connection is None) is is_due


def test_django_keeps_its_pools_on_the_class():
    assert isinstance(DatabaseWrapper._connection_pools, dict)


def test_synchronous_calls_can_be_routed():
    async def name_of_thread():
        django_internals.route_sync_calls(ThreadPoolExecutor(1, "routed"))
        return await sync_to_async(lambda: current_thread().name)()

    assert asyncio.run(name_of_thread()).startswith("routed")


def test_a_pool_process_waits_for_jobs_as_expected():
    assert "wait_for_job = self.wait_for_job" in inspect.getsource(billiard.pool.Worker.workloop)
    assert "sigprotection=self.threads" in inspect.getsource(billiard.pool.Pool._create_worker_process)
    assert "self._worker_active(worker)" in inspect.getsource(billiard.pool.Pool._iterinactive)


def test_the_pool_writes_jobs_as_expected():
    registering = inspect.getsource(AsynPool.register_with_event_loop)
    assert "if not self._registered_with_event_loop" in registering
    assert "hub.on_tick.add(self.on_poll_start)" in registering
    assert "hub.consolidate_callback = schedule_writes" in inspect.getsource(AsynPool._create_write_handlers)


def test_the_autoscaler_asks_for_the_added_demand():
    autoscaler = Autoscaler(pool=None, max_concurrency=4)

    pool_internals.add_to_demand(autoscaler, lambda: 3)

    assert autoscaler.qty == 3
    assert "self.qty" in inspect.getsource(Autoscaler._maybe_scale)


def test_the_pool_is_made_and_stopped_as_expected():
    assert "initargs=(w.app, w.hostname)" in inspect.getsource(Pool.create)
    assert not pool_internals.forks(
        prefork.TaskPool(1, forking_enable=False, app=Celery(set_as_current=False))
    )
    assert "self._pool._pool" in inspect.getsource(prefork.TaskPool._get_info)
    assert "worker.wait_for_soft_shutdown()" in inspect.getsource(on_cold_shutdown)


@pytest.mark.postgres
def test_a_script_keeps_text_as_text_and_joins_the_callers_transaction(fresh):
    text = "'; SELECT 1; -- \\' %s %(x)s \N{SNOWMAN}"
    assert db.script(["SELECT %(a)s", "SELECT %(b)s, -%(c)s, '%%'"], a=text, b=None, c=-1) == [
        (text,),
        (None, 1, "%"),
    ]
    with pytest.raises(DataError):
        db.query("SELECT 1 / 0")

    with transaction.atomic():
        db.query("INSERT INTO auth_group (name) VALUES ('undone')")
        transaction.set_rollback(True)
    assert not db.query("SELECT name FROM auth_group")


def test_a_savepoint_that_the_block_makes_undoes_rows_and_callbacks(fresh):
    with transaction.atomic():
        with suppress(KeyError), django_internals.savepoint_made_by_block(fresh, "mine", (KeyError,)):
            assert django_internals.has_savepoint(fresh, "mine")
            db.script(["SAVEPOINT mine", "INSERT INTO auth_group (name) VALUES ('undone')"])
            transaction.on_commit(print)
            raise KeyError

        assert not db.query("SELECT name FROM auth_group")
        assert not [*django_internals.commit_callbacks(fresh)]


def test_every_log_handler_can_be_found():
    handler = logging.NullHandler()

    assert handler in logging_internals.handlers()


def test_the_current_app_is_no_proxy():
    assert type(celery_internals.current_app()) is Celery


def test_private_parts_are_used_only_in_the_internals_modules():
    """Ruff sees to the attributes that begin with an underscore, but not to imports or undocumented names."""
    ours_too = {"_pool", "build_tracer", "data", "execute", "fetch", "send", "wait"}
    private = {re.split("[.:]", part)[-1] for part in private_parts.NEEDED} - ours_too
    used = []
    for path in (ROOT / "tasks_app").rglob("*.py"):
        for node in () if path.stem.endswith("_internals") else ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and node.attr in private:
                used.append((path.name, node.attr))
            elif isinstance(node, ast.ImportFrom) and not node.module.startswith(("tasks_app", "__future__")):
                names = [*node.module.split("."), *(each.name for each in node.names)]
                used += [(path.name, name) for name in names if name in private or name.startswith("_")]

    assert used == []
