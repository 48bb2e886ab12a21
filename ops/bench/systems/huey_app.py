"""Huey on Redis, with blocking reads and no results."""

import os
from collections.abc import Iterable

from huey import RedisHuey

from ..ledger import work
from . import TYPES, Call

huey = RedisHuey("bench", url=os.environ["CELERY_BROKER_URL"], results=False, blocking=True)
tasks = [huey.task(name=f"work{kind}")(work) for kind in range(TYPES)]


def install() -> None:
    huey.storage.conn.ping()


def enqueue_many(calls: Iterable[Call], kind: int = 0) -> None:
    for call in calls:
        tasks[kind](**call)


def enqueue_each(numbers: Iterable[int]) -> None:
    for number in numbers:
        tasks[0](number)


def unfinished() -> int:
    return int(huey.pending_count())
