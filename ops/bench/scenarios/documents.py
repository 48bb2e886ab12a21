"""The calls of Workflow, its handles and JobQueue, among stored documents."""

from collections.abc import Callable, Iterator
from itertools import count, cycle
from typing import Any

from ..figures import Figure
from ..lab import Lab
from ..sizes import at_each_size, milliseconds
from .workflows import IMPORTS

DOCUMENTS = 3000
REPEATS = 15
ITEMS = [{"domain": f"{number}.example", "amount": 9.99, "interval": 2} for number in range(10)]


def run(lab: Lab) -> Iterator[Figure]:
    yield from at_each_size(lab, "documents", DOCUMENTS, lambda s, n: s.call(timings, n), imports=IMPORTS)


def timings(size: int) -> dict[str, float]:
    from django.db import connection

    from ._workflows import shop, workflow

    orders = ({"first": 0, "customer": number // 10, "domains": ITEMS} for number in range(size))
    times = {"start_many, all of them": milliseconds(lambda: workflow.start_many(orders))}
    connection.cursor().execute("ANALYZE")
    shop.view("by_customer", lambda document: document["message"]["data"]["options"]["customer"])
    times["rebuild_view"] = milliseconds(lambda: shop.rebuild_view("by_customer"))
    connection.cursor().execute("ANALYZE")
    for calls in workflow_calls, jobqueue_calls:
        times |= {name: milliseconds(call, REPEATS) for name, call in calls().items()}
    return times


def workflow_calls() -> dict[str, Callable[[], Any]]:
    """In an order in which each finds the runs as it needs them."""
    from tasks_app.testing import run_due

    from ._workflows import checkout

    keys, order = count(), {"customer": "ada", "domains": ITEMS}
    waiting = checkout.start_many([order] * REPEATS)
    run_due("checkout")
    runs = cycle(waiting)
    return {
        "handle.cancel": lambda: next(runs).cancel(),
        "handle.resume": lambda: next(runs).resume(),
        "handle.send_event": lambda: next(runs).send_event("payment", {"cents": 2500}),
        "handle.status": lambda: next(runs).status,
        "Workflow.start": lambda: checkout.start(order),
        "Workflow.start, with a key": lambda: checkout.start(order, key=next(keys)),
        "Workflow.start, with a used key": lambda: checkout.start(order, key=0),
        "Workflow.get": lambda: checkout.get(0),
    }


def jobqueue_calls() -> dict[str, Callable[[], Any]]:
    from ._workflows import shop

    messages: list[dict[str, Any]] = [
        {"data": {"command": "quote", "options": {"customer": "bob", "cart": number, "domains": ITEMS}}}
        for number in range(REPEATS)
    ]
    jobs = cycle(messages)

    def receive() -> None:
        if shop.dequeue(timeout=0) is None:
            raise RuntimeError("A message that was sent did not arrive.")
        shop.ack()

    return {
        "create_job": lambda: shop.create_job(next(jobs)),
        "get_job": lambda: shop.get_job(next(jobs)["meta"]["id"]),
        "recalculate": shop.recalculate,
        "update_job": lambda: shop.job_pending(next(jobs)),
        "unlock_job": lambda: shop.unlock_job(next(jobs)),
        "lock_job": lambda: shop.lock_job(next(jobs)),
        "queue, a job": lambda: shop.queue("shop", next(jobs)),
        "dequeue and ack, a job": receive,
        "queue, a plain message": lambda: shop.queue("shop", {"data": {"command": "ping"}}),
        "dequeue and ack, a plain message": receive,
        "dequeue, nothing there": lambda: shop.dequeue(timeout=0),
        "start_job": lambda: shop.start_job("checkout", {"customer": "eve"}),
        "find_job": lambda: shop.find_job("by_customer", 0),
        "find_all_jobs, ten": lambda: shop.find_all_jobs("by_customer", 0),
    }
