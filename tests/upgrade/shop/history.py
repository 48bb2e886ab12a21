"""History that one release leaves, and the next erases a value from."""

from decimal import Decimal

from tasks_app import jobs
from tasks_app.models import Notification, WorkerTask
from tests.support.dump import places_that_hold
from tests.support.waiting import wait_until
from tests.upgrade.shop import tasks


def leave(value):
    tasks.note.enqueue("note", value)
    tasks.fail.enqueue(value)
    tasks.invoice.delay("invoice", value, Decimal(1), to=value)
    tasks.invoice.apply_async(("pickled", value), serializer="pickle")
    tasks.sale.start({"label": value})
    jobs.run(jobs.define("mailing", steps=[jobs.Call(tasks.fail, label=value)]))
    wait_until(lambda: not WorkerTask.objects.exists())
    return sorted(places_that_hold(value))


def erase(value):
    from tasks_app import erase  # The earlier releases have none.

    Notification.objects.update(delivery="sent")
    erasure = erase(value)
    return [sorted(places_that_hold(value)), erasure.live, erasure.encrypted, sorted(erasure.definitions)]
