"""The fault campaign's work with secrets, with encryption and with a time for which its records stay."""

import logging
import time

from celery import shared_task

from tasks_app import current_task, task
from tasks_app.workflows import workflow
from tests.sample.campaign import note
from tests.sample.campaign_checkpoints import THROUGH_OUTAGES

KEEP_SECONDS = 60

logger = logging.getLogger("clinic")


def _use(secret, seconds):
    note("given a secret", secret=secret)
    time.sleep(seconds)


@task(attempts=3, backoff=0.1)
def log_in(password, seconds=0, returns_it=False):
    _use(password, seconds)
    logger.warning("Trying %s", password)
    if current_task().attempt == 1:
        raise ValueError(f"{password} was refused.")
    note("done")
    return password if returns_it else None


@shared_task(bind=True, acks_late=True)
def log_in_with_celery(self, number, password, seconds=0):
    _use(password, seconds)
    if not self.request.retries:
        raise self.retry(countdown=0.1)
    return number + 1


@shared_task(acks_late=True)
def charge(card):
    """Only its caller's `argsrepr` says that this argument is a secret."""
    _use(card, 0)
    return 1


@task(encrypt=True, **THROUGH_OUTAGES)
def diagnose(text, seconds=0):
    me = current_task()
    logger.warning("Reading %s", text)
    me.checkpoint(text)
    time.sleep(seconds)
    if me.attempt == 1:
        raise ValueError(f"{text} is unclear.")
    note("done")
    return me.last_checkpoint


@shared_task(encrypt=True, acks_late=True)
def refer(text, seconds=0):
    time.sleep(seconds)
    return text


def repeat(text):
    return text


@workflow(encrypt=True)
def treat(flow, text):
    text = flow.run(repeat, text)
    flow.sleep(0.1)
    return flow.call(diagnose, text)


@task(keep=KEEP_SECONDS)
def fleeting():
    note("fleeting")
