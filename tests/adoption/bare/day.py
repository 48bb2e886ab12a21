"""A call, a chord and a schedule, on the worker and the beat of `manage.py up`."""

import time

from celery import chord

from bare.tasks import add, total
from tasks_app.models import TaskRun
from tasks_app.models.periodic import ENTRY

SECONDS = 120


def recorded_results(count, **wanted):
    runs, deadline = TaskRun.objects.filter(**wanted), time.monotonic() + SECONDS
    while runs.count() < count:
        assert time.monotonic() < deadline, f"The history lacks {wanted}."
        time.sleep(0.1)
    return {run.result for run in runs}


assert recorded_results(2, name="pulse", owner_kind=ENTRY) == {42}

call = add.delay(1, 2)
assert call.get(timeout=SECONDS) == 3
assert recorded_results(1, external_id=call.id) == {3}

assert chord(add.s(n, n) for n in range(3))(total.s()).get(timeout=SECONDS) == 6
assert recorded_results(1, type=total.name) == {6}
