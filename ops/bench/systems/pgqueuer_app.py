"""PgQueuer on asyncpg and uvloop, with its default, durable tables. Run it with a batch size for a worker."""

import os
import sys
from collections.abc import Iterable
from functools import cache

import asyncpg
import uvloop
from msgspec import json
from pgqueuer import AsyncpgDriver, Job, Queries, QueueManager

from .. import bodies
from . import Call, types_in_use

body = bodies.chosen()
run = uvloop.new_event_loop().run_until_complete


@cache
def queries() -> Queries:
    return Queries(AsyncpgDriver(run(asyncpg.connect(os.environ["DATABASE_URL"]))))


def install() -> None:
    run(queries().install())


def enqueue_many(calls: Iterable[Call], kind: int = 0) -> None:
    payloads: list[bytes | None] = [json.encode(call) for call in calls]
    run(queries().enqueue([f"work{kind}"] * len(payloads), payloads, [0] * len(payloads)))


def enqueue_each(numbers: Iterable[int]) -> None:
    async def send(queue: Queries) -> None:
        for number in numbers:
            await queue.enqueue("work0", json.encode({"number": number}))

    run(send(queries()))


def unfinished() -> int:
    return int(run(queries().driver.fetch("SELECT count(*) FROM pgqueuer"))[0]["count"])


async def perform(job: Job) -> None:
    if waiting := body(**json.decode(job.payload)):
        await waiting


if __name__ == "__main__":
    manager = QueueManager(queries())
    # Its claim looks at every entry point, so it is given only those that the scenario uses.
    for kind in range(types_in_use()):
        manager.entrypoint(f"work{kind}")(perform)
    run(manager.run(batch_size=int(sys.argv[1])))
