"""What the fault campaign's project has of its own: Celery tasks from before Belfry, and slow receivers."""

import os
import time

from celery import shared_task
from django.contrib.auth.models import User

from tasks_app import signals
from tests.sample.campaign import outlast_outages
from tests.support import journal

WITH_RECEIVERS = "CAMPAIGN_RECEIVERS"
SLOW_RECEIVERS = "slow receivers"


@shared_task(acks_late=True)
def welcome(username):
    is_known = outlast_outages(User.objects.filter(username=username).exists)
    journal.note("welcomed", username=username, is_known=is_known)


@shared_task
def tick():
    pass


def receive(**named):
    if journal.is_open(SLOW_RECEIVERS):
        began = time.monotonic()
        time.sleep(1)
        journal.note("slow receiver", began=began)


if os.environ.get(WITH_RECEIVERS):
    for name in "task_enqueued", "task_succeeded", "task_failed", "workflow_ended", "job_run_changed":
        getattr(signals, name).connect(receive)
