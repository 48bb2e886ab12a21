"""The campaign's unedited Celery tasks, chains, chords, errbacks and repairs, and how they are judged."""

from collections import Counter

from celery import chain, chord
from celery.exceptions import ChordError, WorkerLostError
from django.db import transaction
from django.db.models import Count

from tasks_app.models import TaskRun
from tests.sample.campaign import (
    clean_up,
    count_on,
    count_on_acking_late,
    count_on_after_a_retry,
    count_on_once_repaired,
    refuse,
    resume_canvas,
    sum_up,
)
from tests.support import journal

SIZE = 5


def send(seconds):
    """Send one of each kind. Return, for each, its name, its result, and the value that it should have."""

    def fragile(*args):
        return count_on_once_repaired.s(*args).on_error(resume_canvas.s())

    canvases = {
        "a repaired chain": (count_on_acking_late.s(0) | fragile() | count_on_acking_late.s(seconds), 3),
        "a repaired chord": (
            chord(
                [fragile(0), fragile(0) | count_on_acking_late.s(), count_on_acking_late.s(0, seconds)],
                sum_up.s(),
            ),
            4,
        ),
        "a call": (count_on.s(0, seconds), 1),
        "a call with acks_late": (count_on_acking_late.s(0, seconds), 1),
        "a call that retries": (count_on_after_a_retry.s(0), 1),
        "a chain": (
            chain(count_on.s(0), count_on_acking_late.s(seconds), *[count_on.s() for _ in range(SIZE - 2)]),
            SIZE,
        ),
        "a chord": (
            chord([count_on.s(0) for _ in range(SIZE)] + [count_on_acking_late.s(0, seconds)], sum_up.s()),
            SIZE + 1,
        ),
    }
    with transaction.atomic():  # Without one, a call would go to the broker while the database is away.
        refuse.s().on_error(clean_up.s()).delay()
        return [(name, canvas.delay(), expected) for name, (canvas, expected) in canvases.items()]


def wrong_results(sent):
    """Each has its value, or has failed for a lost worker that the history shows."""
    lost = set(TaskRun.objects.filter(status="lost", final=True).values_list("external_id", flat=True))

    def is_right(result, expected):
        if result.successful():
            return result.result == expected
        blames_a_crash = isinstance(result.result, WorkerLostError | ChordError)
        return result.failed() and blames_a_crash and not lost.isdisjoint(_ids(result))

    return [
        (name, result.id, result.state) for name, result, expected in sent if not is_right(result, expected)
    ]


def _ids(result):
    while result is not None:
        yield from (each.id for each in getattr(result, "results", [result]))
        result = result.parent


def wrong_errbacks():
    """Each call that failed or was lost sent one errback. That is a task which a crash may repeat."""
    sent = Counter(call for call, _ in {(entry.call, entry.task) for entry in journal.entries("errback")})
    due = Counter(TaskRun.objects.filter(type=refuse.name, final=True).values_list("external_id", flat=True))
    return [*(sent - due), *(due - sent)]


def repeats():
    """No call without acks_late starts twice, and no link or body is sent twice, except as a retry."""
    starts = Counter(entry.call for entry in journal.entries("celery start"))
    tasks = (
        TaskRun.objects.filter(final=True, retried_as=None)
        .exclude(external_id=None)
        .values("external_id")
        .annotate(n=Count("task_id", distinct=True))
    )
    return [call for call, count in starts.items() if count > 1] + [
        each["external_id"] for each in tasks.filter(n__gt=1)
    ]
