"""Dramatiq on Redis, with no results and no middleware."""

import os
from collections.abc import Iterable

import dramatiq
from dramatiq.brokers.redis import RedisBroker

from .. import bodies
from . import TYPES, Call

broker = RedisBroker(url=os.environ["CELERY_BROKER_URL"], middleware=[])
dramatiq.set_broker(broker)
actors = [dramatiq.actor(bodies.chosen(), actor_name=f"work{kind}") for kind in range(TYPES)]


def install() -> None:
    broker.client.ping()


def enqueue_many(calls: Iterable[Call], kind: int = 0) -> None:
    for call in calls:
        actors[kind].send(**call)


def enqueue_each(numbers: Iterable[int]) -> None:
    for number in numbers:
        actors[0].send(number)


def unfinished() -> int:
    return int(broker.client.hlen("dramatiq:default.msgs"))
