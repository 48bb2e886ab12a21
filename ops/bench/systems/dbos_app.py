"""DBOS, whose every call is a workflow. Run it for a worker, with the workflows that it may run at once."""

import os
import sys
import threading
from collections.abc import Iterable
from functools import cache

import psycopg
from dbos import DBOS, DBOSClient
from sqlalchemy import create_engine

from ..ledger import work
from . import Call

QUEUE = "bench"
URL = os.environ["DATABASE_URL"].replace("postgres://", "postgresql://")
POLLING_SECONDS = 0.01  # By default it looks at its queues once a second.


@DBOS.step()
def step(number: int) -> None:
    work(number)


@DBOS.workflow(name="steps")
def steps(first: int, count: int) -> None:
    for index in range(count):
        step(first + index)


@cache
def launch() -> None:
    DBOS(
        config={
            "name": "bench",
            "system_database_url": URL,
            "application_version": "1",
            "log_level": "ERROR",
            "executor_id": str(os.getpid()),
            # By default it has 20 connections, and spends a round trip on testing one before each use.
            "db_engine_kwargs": {"pool_size": 36, "pool_pre_ping": False},
        }
    )
    DBOS.launch()


@cache
def _client() -> DBOSClient:
    return DBOSClient(system_database_engine=create_engine(URL.replace("://", "+psycopg://")))


def install() -> None:
    launch()
    DBOS.destroy()
    launch.cache_clear()


def start(first: int, count: int) -> None:
    _client().enqueue({"queue_name": QUEUE, "workflow_name": "steps", "app_version": "1"}, first, count)


def enqueue_many(calls: Iterable[Call], kind: int = 0) -> None:
    enqueue_each(call["number"] for call in calls)


def enqueue_each(numbers: Iterable[int]) -> None:
    for number in numbers:
        start(number, 1)


@cache
def _connection() -> psycopg.Connection[tuple[int]]:
    return psycopg.connect(URL, autocommit=True)


def unfinished() -> int:
    query = "SELECT count(*) FROM dbos.workflow_status WHERE status IN ('ENQUEUED', 'PENDING')"
    return _connection().execute(query).fetchall()[0][0]


if __name__ == "__main__":
    launch()
    DBOS.register_queue(QUEUE, worker_concurrency=int(sys.argv[1]), polling_interval_sec=POLLING_SECONDS)
    threading.Event().wait()
