"""The load of an upgrade: a web process of the release that calls in every way until it is restarted."""

import time
from contextlib import suppress
from datetime import timedelta
from itertools import count

from django.db import DatabaseError, transaction

from tasks_app import Task
from tests.support import journal
from tests.upgrade.shop import IS_0_1
from tests.upgrade.shop.tasks import SALES, count_on, sale, sell, sell_with_celery

if not IS_0_1:
    from tests.upgrade.shop import since_0_2

SOON = sell.using(run_after=timedelta(seconds=0.5))


def keep_calling(bulk, pause):
    """Note each call that has returned. No way of enqueueing may fail, and starting a run may."""
    for turn in count():
        for way, call in WAYS.items():
            call(f"{way} {turn}")
        labels = [f"bulk {turn}.{number}" for number in range(bulk)]
        sell.enqueue_many([{"label": label} for label in labels])
        labels += [f"{way} {turn}" for way in WAYS]
        labels += _in_one_transaction(turn) + _in_a_chain(turn)
        labels += [] if IS_0_1 else since_0_2.call_in_every_way(turn)
        with suppress(DatabaseError):
            sale.start({"label": f"run {turn}"})
            labels += [f"run {turn}: pack", f"run {turn}: post"]
        journal.note("called", labels=labels)
        if journal.is_open("restart"):
            return
        time.sleep(pause)


def _in_a_chain(turn):
    first, second = labels = [f"chain {turn}.{number}" for number in range(2)]
    (count_on.s(0, first).set(queue=SALES) | count_on.s(second).set(queue=SALES)).delay()
    return labels


def _in_one_transaction(turn):
    """As a request does, which holds its locks on one table while it writes to the other."""
    calls = {f"together {turn}: now": sell, f"together {turn}: soon": SOON}
    with transaction.atomic():
        for label in sorted(calls, reverse=turn % 2):
            calls[label].enqueue(label)
            time.sleep(0.02)
    return [*calls]


WAYS = {
    "task": sell.enqueue,
    "future": SOON.enqueue,
    "single": lambda label: sell.using(name=label, maximum_parallel_instances=1).enqueue(label),
    "limited": sell.using(name="till", max_running=1).enqueue,
    "atomic": sell.using(atomic=True).enqueue,
    "unrepeatable": sell.using(on_crash="fail").enqueue,
    "stored for Celery": Task.named(sell_with_celery.name).using(queue=SALES).enqueue,
    "sent to the broker": lambda label: sell_with_celery.apply_async([label], queue=SALES),
}
