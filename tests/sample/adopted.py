"""Celery tasks as a project had them before Belfry."""

import os
import signal
import threading
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import celery
from celery import shared_task, signals
from celery.exceptions import Ignore, Reject, SoftTimeLimitExceeded
from celery.worker.request import Request
from django.contrib.auth.models import Group

from tasks_app import TaskHandle
from tests.support import journal


@shared_task
def reprs(*args, **kwargs):
    return [repr(args), repr(kwargs)]


@shared_task
def double(amount: Decimal):
    return amount * 2


@shared_task
def give_back(value):
    return value


@shared_task
def give_a_model(name):
    return Group.objects.create(name=name)


@shared_task(bind=True)
def describe_request(self, *args, **kwargs):
    request = self.request
    facts = {"id": request.id, "headers": request.headers, "directly": request.called_directly}
    return {**facts, "args": args, "kwargs": kwargs, "current": celery.current_task.name}


@shared_task(bind=True, max_retries=2)
def count_down(self, left, quietly=False):
    journal.note("count", left=left, retries=self.request.retries, id=self.request.id)
    if left:
        self.retry(args=[left - 1], countdown=0, exc=KeyError("not yet"), throw=not quietly)
    return "lift-off"


@shared_task(bind=True)
def come_back_in_an_hour(self, by_eta):
    eta = datetime.now(UTC) + timedelta(hours=1)
    raise self.retry(eta=eta) if by_eta else self.retry(countdown=3600)


@shared_task(autoretry_for=(ConnectionError,), max_retries=2, default_retry_delay=0)
def flaky(failures, kind="ConnectionError"):
    journal.note("flaky")
    if len(journal.entries("flaky")) <= failures:
        raise {"ConnectionError": ConnectionError, "ValueError": ValueError}[kind]("no luck")
    return "at last"


@shared_task(bind=True)
def steer(self, how):
    if not self.request.retries:
        raise {"ignore": Ignore(), "requeue": Reject("busy", requeue=True), "reject": Reject("bad")}[how]


@shared_task(soft_time_limit=3, time_limit=150)
def tidy_up_in_time():
    try:
        threading.Event().wait(120)
    except SoftTimeLimitExceeded:
        return "tidied up"


@shared_task(time_limit=0.2)
def overstay():
    journal.wait_at("never")


@shared_task
def linger(stubborn):
    try:
        threading.Event().wait(120)
    except SoftTimeLimitExceeded:
        if stubborn:
            journal.wait_at("never")
        return "tidied up"


@shared_task(bind=True)
def delegate(self, event):
    return self.replace(note.s(event))


@shared_task
def render():
    return "rendered"


def _die_once(event):
    journal.note(event)
    if len(journal.entries(event)) == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    return "survived"


@shared_task
def die_once():
    return _die_once("die")


@shared_task(acks_late=True)
def die_once_acking_late():
    return _die_once("die late")


class Hooked(celery.Task):
    def before_start(self, *_):
        journal.note("hook", name="before_start")

    def on_success(self, *_):
        journal.note("hook", name="on_success")

    def on_retry(self, *_):
        journal.note("hook", name="on_retry")

    def on_failure(self, *_):
        journal.note("hook", name="on_failure")


@shared_task(base=Hooked, bind=True)
def hooked(self, succeed):
    if not self.request.retries:
        raise self.retry(countdown=0)
    return 1 / succeed


def _note_signal(signal, sender, **_):
    if sender.name == hooked.name:
        journal.note("hook", name=signal.name)


for _name in ("prerun", "postrun", "success", "retry", "failure"):
    getattr(signals, f"task_{_name}").connect(_note_signal)


@shared_task
def note(event):
    journal.note(event)


@shared_task(rate_limit="1/h", bind=True)
def call_the_bank(self):
    return self.request.retries


@shared_task
def plus(a, b):
    return a + b


@shared_task
def total(numbers):
    return sum(numbers)


@shared_task
def divide(a, b):
    return a / b


@shared_task
def note_error(request, error, traceback):
    journal.note("errback", id=request.id, error=type(error).__name__)


@shared_task
def note_failed_id(task_id):
    journal.note("errback task", id=task_id)


@shared_task
def sign_in(user, password):
    raise PermissionError(user)


@shared_task(bind=True)
def fan_out(self, count):
    return self.replace(celery.chord([plus.s(number, 1) for number in range(count)], total.s()))


@shared_task(bind=True)
def recruit(self):
    self.add_to_chord(plus.s(40, 2))
    return 0


@shared_task(bind=True)
def move_on(self):
    if not self.request.retries:
        raise self.retry(countdown=0, queue="slow")
    return self.request.delivery_info["routing_key"]


@shared_task
def call_and_look():
    """A call in a task's body is stored at once."""
    return TaskHandle.of(plus.delay(1, 1)).status


@shared_task(attempts=2, backoff=0, max_running=1, ordered="{account}")
def book(account):
    journal.note("book")
    if len(journal.entries("book")) == 1:
        raise ConnectionError
    return account


@shared_task(unique="{document}")
def reindex(document, version):
    journal.note("reindex", version=version)
    return version


class Watched(celery.Task):
    Request = "tests.sample.adopted:WatchedRequest"

    def on_failure(self, error, task_id, *_):
        journal.note("on_failure", id=task_id, error=type(error).__name__)


class WatchedRequest(Request):
    def on_timeout(self, soft, timeout):
        journal.note("on_timeout", soft=soft, timeout=timeout)
        super().on_timeout(soft, timeout)

    def on_success(self, *args, **kwargs):
        journal.note("request succeeded")
        return super().on_success(*args, **kwargs)


@shared_task(base=Watched, bind=True)
def in_progress(self, gate=None, die=False):
    self.update_state(state="PROGRESS", meta={"done": 1})
    journal.note("in progress", id=self.request.id)
    if die:
        os.kill(os.getpid(), signal.SIGKILL)
    if gate:
        journal.wait_at(gate)
    return "through"


class OneAtATime(celery.Task):
    """As the add-ons that take a lock when a task is sent."""

    def apply_async(self, *args, **options):
        journal.note("asked")
        return super().apply_async(*args, **options) if len(journal.entries("asked")) == 1 else None


@shared_task(base=OneAtATime)
def sync_stock():
    pass
