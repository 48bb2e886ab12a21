"""Work of every kind that is given a password. Each notes what it got, outside the database."""

import json
import logging

from celery import shared_task
from kombu import serialization

from tasks_app import current_task, task
from tasks_app.workflows import Step, Workflow, workflow
from tests.sample.django_api import api
from tests.support import journal

logger = logging.getLogger(__name__)


def _scrambled(raw):
    return bytes(byte ^ 0x5A for byte in raw)


serialization.register(
    "scrambled",
    lambda value: _scrambled(json.dumps(value).encode()),
    lambda raw: json.loads(_scrambled(raw)),
    "application/x-scrambled",
    "binary",
)


def use(user, password, gate=None):
    """It repeats the password wherever it can, and fails while the gate is shut."""
    journal.note("used", user=user, password=password)
    logger.warning("Trying %s", password)
    current_task().publish_output(f"{user} came with {password}")
    if gate and not journal.is_open(gate):
        raise PermissionError(f"{password} is wrong")


@task
def log_in(user, password, gate=None):
    use(user, password, gate)


@task(attempts=3, backoff=0)
def log_in_at_last(user, password):
    use(user, password, gate="never" if current_task().attempt < 3 else None)


@task
def log_in_from_checkpoint(user, password, gate):
    current_task().checkpoint(password)
    use(user, password, gate)


@task
def quote(password):
    return f"You said {password}"


@api.task
def log_in_with_django(user, password):
    use(user, password)


@shared_task
def log_in_with_celery(user, password, gate=None, padding=""):
    use(user, password, gate)


@shared_task(bind=True)
def log_in_after_a_retry(self, user, password):
    use(user, password)
    if not self.request.retries:
        raise self.retry(countdown=0, exc=PermissionError(f"{password} is wrong"))


@shared_task
def pay(card, gate=None):
    journal.note("paid", card=card)
    if gate and not journal.is_open(gate):
        raise ConnectionError("The bank is away.")


def _forget_password(flow):
    journal.note("used", user="steps", password=flow.options.pop("password"))


def _pass_gate(flow):
    if not journal.is_open("steps"):
        raise PermissionError("Not yet.")


log_in_in_steps = Workflow(
    "log_in_in_steps", steps=[Step(_forget_password, undo=lambda flow: None), _pass_gate]
)


@workflow
def log_in_from_a_function(flow):
    password = journal.entries("password")[0].value
    logger.warning("Beginning")
    flow.run(use, "run", password)
    flow.call(log_in, "call", password)
    flow.map(log_in, [{"user": "map", "password": password, "gate": "map"}])
