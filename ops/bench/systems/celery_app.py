"""Celery on Redis: by itself, in a Django project, or storing results in Redis or django-celery-results."""

import os
from collections.abc import Iterable

from celery import Celery
from django.db import transaction
from redis import Redis

from .. import bodies
from . import TYPES, Call

BROKER = os.environ["CELERY_BROKER_URL"]
RESULTS = os.environ.get("BENCH_RESULTS")

app = Celery("bench", broker=BROKER, backend=BROKER if RESULTS == "redis" else RESULTS)
app.conf.update(
    task_ignore_result=not RESULTS,
    worker_prefetch_multiplier=64,
    CELERY_DB_REUSE_MAX=1_000_000,  # Otherwise it reconnects to the database for each task.
)
work = bodies.chosen()
if "atomic" in os.environ.get("BENCH_OPTIONS", ""):
    work = transaction.atomic(work)
tasks = [app.task(name=f"work{kind}")(work) for kind in range(TYPES)]
redis = Redis.from_url(BROKER)


@app.task(name="count_results")
def count_results(results: list[None]) -> int:
    return len(results)


def install() -> None:
    if RESULTS == "django-db":
        import django
        from django.core.management import call_command

        django.setup()
        call_command("migrate", "django_celery_results", verbosity=0)


def enqueue_many(calls: Iterable[Call], kind: int = 0) -> None:
    with app.producer_or_acquire() as producer, producer.batch():
        for call in calls:
            tasks[kind].apply_async(kwargs=call, producer=producer)


def enqueue_each(numbers: Iterable[int]) -> None:
    for number in numbers:
        tasks[0].delay(number)


def unfinished() -> int:
    return int(sum(redis.pipeline().llen("celery").hlen("unacked").execute()))
