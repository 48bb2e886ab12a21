"""Procrastinate on uvloop, with async tasks, which spare it a thread for each. Run it for a worker."""

import os
from collections.abc import Iterable
from typing import Any

import uvloop
from procrastinate import App, PsycopgConnector, SyncPsycopgConnector

from ..ledger import work
from . import TYPES, Call

IS_WORKER = __name__ == "__main__"
connector = PsycopgConnector if IS_WORKER else SyncPsycopgConnector
app = App(connector=connector(conninfo=os.environ["DATABASE_URL"]))


async def perform(**call: Any) -> None:
    work(**call)


tasks = [app.task(name=f"work{kind}")(perform) for kind in range(TYPES)]


def install() -> None:
    app.schema_manager.apply_schema()


def enqueue_many(calls: Iterable[Call], kind: int = 0) -> None:
    tasks[kind].batch_defer(*calls)


def enqueue_each(numbers: Iterable[int]) -> None:
    for number in numbers:
        tasks[0].defer(number=number)


def unfinished() -> int:
    query = "SELECT count(*) FROM procrastinate_jobs WHERE status IN ('todo', 'doing')"
    return int(app.connector.execute_query_one(query)["count"])


async def serve() -> None:
    async with app.open_async():
        await app.run_worker_async(concurrency=10)


if IS_WORKER:
    uvloop.run(serve())
else:
    app.open()
