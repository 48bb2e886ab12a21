"""Questions about queues, and pausing them."""

from tasks_app.core.options import checked_queue
from tasks_app.engine.database import db
from tasks_app.engine.database.dialects import QUEUES, TASKS
from tasks_app.engine.rings import wakeups
from tasks_app.models import Queue, Worker


def with_ready_tasks() -> list[str]:
    """Return the queues that have work and are not paused, at the cost of one index probe for each."""
    first = f"SELECT queue FROM {TASKS} WHERE lock_token IS NULL AND NOT parked {{}} ORDER BY queue LIMIT 1"
    rows = db.probe(f"""
        WITH RECURSIVE found(name) AS (
            SELECT ({first.format("")})
            UNION ALL
            SELECT ({first.format("AND queue > found.name")}) FROM found WHERE name IS NOT NULL
        )
        SELECT name FROM found WHERE name IS NOT NULL
          AND name NOT IN (SELECT name FROM {QUEUES} WHERE is_paused)
    """)
    return [row[0] for row in rows]


def claiming_workers() -> list[Worker]:
    """Those that are alive and not stopping."""
    return list(Worker.objects.alive().filter(is_stopping=False))


def workers_for(queue: str, *, is_celery_call: bool = False) -> list[Worker]:
    return [each for each in claiming_workers() if each.would_take(queue, is_celery_call=is_celery_call)]


def is_served(queue: str) -> bool:
    return bool(workers_for(queue))


def is_paused(queue: str) -> bool:
    return Queue.objects.filter(name=queue, paused=True).exists()


def pause(queue: str) -> None:
    """Let no worker claim from the queue. Tasks that are claimed finish, and new ones are accepted."""
    Queue.objects.update_or_create(name=checked_queue(queue), defaults={"paused": True})


def resume(queue: str) -> None:
    Queue.objects.filter(name=checked_queue(queue)).update(paused=False)
    wakeups.ring(queue)
