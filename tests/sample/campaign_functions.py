"""The fault campaign's workflow that is a function."""

import time
from uuid import uuid4

from django.contrib.sessions.models import Session
from django.utils import timezone

from tasks_app.workflows import Step, workflow
from tests.sample.campaign_batches import member
from tests.support import journal

STEPS = 6


def go(run, number, seconds):
    journal.note("recorded step", run=run, number=number)
    time.sleep(seconds)
    return number


def book(run, seconds):
    Session.objects.create(session_key=uuid4().hex, session_data=f"errand {run}", expire_date=timezone.now())
    time.sleep(seconds)


@workflow
def errand(flow, seconds):
    total = 0
    for number in range(STEPS):
        total += flow.run(go, flow.id, number, seconds / STEPS)
        if number == 1:
            flow.sleep(0.1)
        if number == 3:
            total += sum(flow.map(member, [{"value": 100}] * 2))
    flow.run(Step(book, atomic=True), flow.id, 0.02)
    return total
