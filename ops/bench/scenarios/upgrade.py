"""Migrate from the first release's tables with five million runs."""

import time
from collections.abc import Iterator

from ..figures import Figure, Measure, Target
from ..lab import Lab

ON_REQUEST = True

WHOLE = Measure("Migrate from the first release", "s", (Target(60),))
# Each migration is one transaction, so no lock lasts longer.
LONGEST = Measure("The longest migration", "s", (Target(10),))
RELEASED = "tasks_app", "0002_postgresql"


def run(lab: Lab) -> Iterator[Figure]:
    for _ in lab.systems("belfry"):
        with lab.site() as site:
            site.sql("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
            site.call(fill, lab.scaled(5_000_000))
            seconds = site.call(migrate)
            yield WHOLE.of("belfry", sum(seconds))
            yield LONGEST.of("belfry", max(seconds))


def fill(runs: int) -> None:
    from django.db import connection
    from django.db.migrations.executor import MigrationExecutor
    from django.utils import timezone

    from ._rows import multiply

    history = MigrationExecutor(connection).migrate([RELEASED]).apps.get_model("tasks_app", "TaskRun")
    times = dict.fromkeys(("create_time", "started_at", "finished_at"), timezone.now())
    call = {"type": "shop.send", "queue": "default", "data": {"order": 1}, "options": {}}
    history.objects.create(task_id=0, attempt=1, status="succeeded", final=True, **call, **times)
    multiply(history, runs, task_id="n", status="CASE n % 100 WHEN 0 THEN 'failed' ELSE 'succeeded' END")
    with connection.cursor() as cursor:
        cursor.execute("VACUUM ANALYZE")
        cursor.execute("CHECKPOINT")


def migrate() -> list[float]:
    """Return the seconds that each migration took."""
    from django.db import connection
    from django.db.migrations.executor import MigrationExecutor

    moments: dict[str, list[float]] = {"apply_start": [], "apply_success": []}
    executor = MigrationExecutor(
        connection, lambda event, *_: moments.get(event, []).append(time.monotonic())
    )
    executor.migrate(executor.loader.graph.leaf_nodes("tasks_app"))
    return [end - start for start, end in zip(*moments.values(), strict=True)]
