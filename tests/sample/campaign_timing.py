"""The fault campaign's tasks that may start only at a certain time, or in a certain turn."""

from celery import shared_task

from tasks_app import Concurrency, Rate, current_task, task
from tests.sample.campaign import RATE, note

WINDOW_SECONDS = 1  # A busy machine would keep to a shorter one with no limit at all.
PACE_SECONDS = 0.1
DEBOUNCE_SECONDS = 4
FIRST = 9  # A task that has waited behind many others can no longer start too soon.


def note_start(event):
    """With the moment, by the database's clock, before which its claim did not let it start."""
    permit = current_task().permit
    note(event, not_before=permit and permit.earliest)


@task(limits=[Rate(RATE, WINDOW_SECONDS)], priority=FIRST)
def rated():
    note_start("rated")
    note("done")


@shared_task(rate_limit=f"{1 / PACE_SECONDS:.0f}/s", acks_late=True)
def paced():
    note_start("paced")


@task(unique="{key}", debounce=DEBOUNCE_SECONDS, priority=FIRST)
def debounced(key, called_at):
    note("debounced", called_at=called_at)
    note("done")


@task(fair="{burst} {customer}", limits=[Concurrency(1, key="{burst}")])
def in_turn(burst, customer):
    note("in turn", burst=burst, customer=customer)
    note("done")
