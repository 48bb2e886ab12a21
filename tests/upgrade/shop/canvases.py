"""Canvases that one release leaves half-way, and the next finishes."""

from celery import chain, chord, current_app, group, shared_task

from tasks_app.engine import control
from tasks_app.models import FutureTask
from tasks_app.worker import inline


@shared_task
def plus(a, b):
    return a + b


@shared_task
def total(numbers):
    return sum(numbers)


def leave():
    def late(*args):
        return plus.s(*args).set(countdown=3600)

    canvases = [
        chain(plus.s(0, 1), late(1), *[plus.s(1) for _ in range(30)]),
        chord([plus.s(1, 1), late(2, 2) | plus.s(1)], total.s()) | group(plus.s(1), plus.s(2)) | total.s(),
    ]
    results = [canvas.delay() for canvas in canvases]
    inline.run_due()
    return [[result.id, result.state] for result in results]


def finish(ids):
    control.hasten(FutureTask.objects.values_list("id", flat=True))
    inline.run_due()
    return [current_app.AsyncResult(each).result for each in ids]
