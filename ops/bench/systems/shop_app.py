"""One project's unedited Celery tasks, which run the same code with Belfry and without."""

import os
from collections.abc import Iterable

import django
from celery import Celery, shared_task
from django.core.management import call_command
from redis import Redis

from ..ledger import work
from . import Call

WITH_BELFRY = "BENCH_BELFRY" in os.environ

app = Celery("shop")
app.config_from_object("django.conf:settings", namespace="CELERY")
django.setup()

task = shared_task(name="work")(work)
BROKER = os.environ["CELERY_BROKER_URL"]
redis = Redis.from_url(BROKER) if BROKER.startswith("redis") else None


@shared_task
def count(results: list[None]) -> int:
    return len(results)


def install() -> None:
    call_command("migrate", verbosity=0)


def enqueue_many(calls: Iterable[Call], kind: int = 0) -> None:
    for call in calls:
        task.delay(**call)


def enqueue_each(numbers: Iterable[int]) -> None:
    for number in numbers:
        task.delay(number)


def unfinished() -> int:
    in_broker = int(sum(redis.pipeline().llen("celery").hlen("unacked").execute())) if redis else 0
    if not WITH_BELFRY:
        return in_broker
    from tasks_app.models import WorkerTask

    return in_broker + WorkerTask.objects.count()
