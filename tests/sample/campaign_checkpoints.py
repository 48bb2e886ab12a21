"""The fault campaign's tasks that save their place. Their effects are users, with names that say whose."""

import time
from uuid import uuid4

from django.contrib.auth.models import User
from django.db import transaction

from tasks_app import Retry, current_task, task
from tests.sample.campaign import note

STEPS = 4
ROWS = User.objects.filter(last_name="a row to visit")
EFFECTS = User.objects.filter(last_name="an effect")
THROUGH_OUTAGES = {"attempts": 1000, "backoff": 0.2, "max_backoff": 1, "per_process": 8}


@task(**THROUGH_OUTAGES)
def stepping(seconds=0, forgets=False):
    me = current_task()
    for step in range(0 if forgets else me.last_checkpoint or 0, STEPS):
        with transaction.atomic():
            User.objects.create(username=f"{me.id} {step} {uuid4()}", last_name="an effect")
            me.checkpoint(step + 1)
        time.sleep(seconds / STEPS)
        me.checkpoint(step + 1)
        if me.attempt == 1:
            raise Retry(0)
    note("done")


@task(**THROUGH_OUTAGES)
def visiting(seconds=0, skips=False):
    for row in current_task().iterate(ROWS.all(), size=3):
        time.sleep(seconds / STEPS)
        if not skips:
            note("visited", row=row.pk)
    note("done")
