"""Which failures are tried again, and when, on every face that takes options."""

import smtplib
import sys
import threading
from datetime import timedelta

import pytest
from celery import shared_task
from django.core.management import call_command
from django.db import OperationalError
from django.utils import timezone

from tasks_app import Fail, InvalidInput, Retry, TaskFailed, current_task, jobs, task
from tasks_app.core import registry
from tasks_app.engine.claiming import rescue
from tasks_app.engine.database import db
from tasks_app.engine.tasks import task_locks
from tasks_app.models import FutureTask, TaskRun, WorkerTask
from tasks_app.testing import assert_enqueued, enqueued, run_due
from tasks_app.worker.board import Reason
from tasks_app.worker.execute import stopped
from tasks_app.workflows import Step, Workflow
from tests.sample.basics import echo
from tests.support.pages import form_of, post

pytestmark = pytest.mark.django_db

ERRORS = {
    "reset": ConnectionResetError,
    "value": ValueError,
    "smtp": smtplib.SMTPServerDisconnected,
    "fail": lambda: Fail("Gone for good."),
    "resets": lambda: ExceptionGroup("", [ConnectionResetError(), ConnectionError()]),
    "mixed": lambda: ExceptionGroup("", [ConnectionResetError(), ValueError()]),
    "fail in a group": lambda: ExceptionGroup("", [Fail()]),
    "counted": lambda: Retry(0, counts=True),
}


@task(attempts=3, backoff=0)
def throw(error):
    raise ERRORS[error]()


@task(attempts=5, backoff=lambda failures: f"{failures * 10}m", max_backoff="25m")
def stepwise():
    if current_task().attempt == 2:
        raise Retry("1m")
    raise ValueError


@shared_task(attempts=3, retry_on=ConnectionError, backoff=lambda failures: 0)
def celery_throw(error):
    raise ERRORS[error]()


def throwing_step(flow):
    raise ERRORS[flow.options["error"]]()


picky = Workflow("picky", [Step(throwing_step, attempts=3)], retry_on=ConnectionError, backoff=lambda n: 0)


def attempts_made():
    run_due(allow_failures=True)
    assert not enqueued()
    return TaskRun.objects.filter(status="failed").count()


def next_pause():
    """Run the next attempt, and return the seconds until the one after it."""
    run_due(after="30d")
    return (FutureTask.objects.get().execution_time - timezone.now()).total_seconds()


@pytest.mark.quick_on_sqlite
@pytest.mark.parametrize(
    ("retry_on", "error", "attempts"),
    [
        (None, "value", 3),
        (None, "fail", 1),
        (None, "fail in a group", 1),
        (Exception, "fail", 1),
        (ConnectionError, "reset", 3),
        ((KeyError, ConnectionError), "value", 1),
        (ConnectionError, "resets", 3),
        (ConnectionError, "mixed", 1),
        (ConnectionError, "counted", 3),
        ("smtplib.SMTPException", "smtp", 3),
        ("IOError", "smtp", 3),
        ((), "value", 1),
    ],
)
def test_what_is_tried_again(retry_on, error, attempts):
    throw.using(retry_on=retry_on).enqueue(error)

    assert attempts_made() == attempts


@pytest.mark.quick_on_sqlite
@pytest.mark.parametrize(("error", "attempts"), [("reset", 3), ("value", 1), ("fail", 1), ("counted", 3)])
@pytest.mark.parametrize("face", ["job", "workflow", "celery", "command", "admin"])
def test_every_face_has_the_policy(face, error, attempts, request, django_capture_on_commit_callbacks):
    data = f'{{"error": "{error}"}}'
    if face == "job":
        jobs.run(jobs.define("j", steps=[jobs.Call(throw.using(retry_on=ConnectionError), error=error)]))
    elif face == "workflow":
        picky.start({"error": error})
    elif face == "celery":
        with django_capture_on_commit_callbacks(execute=True):
            celery_throw.delay(error)
    elif face == "command":
        call_command("schedule_task", throw.type, "--data", data, "--retry-on", "ConnectionError")
    else:
        client, path = request.getfixturevalue("admin_client"), "workertask/add/"
        typed = {"type": throw.type, "arguments": data, "options-retry_on": "KeyError,  ConnectionError"}
        post(client, path, form_of(client, path) | typed)

    assert attempts_made() == attempts


@pytest.mark.quick_on_sqlite
@pytest.mark.parametrize(
    ("error", "message"), [("fail", "failed: Gone for good.$"), ("counted", "in 0 s. No attempt is left.$")]
)
def test_the_last_error_says_why(error, message):
    handle = throw.enqueue(error)
    run_due(allow_failures=True)

    with pytest.raises(TaskFailed, match=message):
        handle.wait(0)


def test_a_function_is_told_the_failures_and_is_capped():
    stepwise.enqueue()

    assert [round(next_pause() / 60) for _ in range(4)] == [10, 1, 20, 25]


@pytest.mark.parametrize(("cap", "longest"), [("90m", 5400), (timedelta(hours=5), 18_000)])
def test_doubling_stops_at_the_cap(cap, longest):
    throw.using(attempts=6, backoff="1h", max_backoff=cap).enqueue("value")

    first, *_, last = (next_pause() for _ in range(5))

    assert 3590 < first <= 4500
    assert longest - 10 < last <= longest


@pytest.mark.quick_on_sqlite
@pytest.mark.parametrize("faulty", [lambda n: 1 / 0, lambda n: None, lambda n: -1, lambda n: float("nan")])
def test_a_faulty_function_costs_no_attempt(faulty, caplog):
    throw.using(backoff=faulty).enqueue("value")
    before = timezone.now()

    assert next_pause() <= 6.25
    assert (FutureTask.objects.get().execution_time - before).total_seconds() >= 4.99
    assert "gave no duration" in caplog.text


@pytest.mark.quick_on_sqlite
def test_stored_names_are_never_imported():
    stepwise.using(backoff="function:this.s", retry_on=["this.Error", "ValueError"]).enqueue()

    assert round(next_pause() / 60) == 10
    assert "this" not in sys.modules


@pytest.mark.quick_on_sqlite
def test_a_class_is_stored_under_its_own_name():
    throw.using(retry_on=["django.db.OperationalError", OperationalError]).enqueue("value")

    assert WorkerTask.objects.get().options["retry_on"] == ["django.db.utils.OperationalError"]


@pytest.mark.quick_on_sqlite
def test_a_task_with_a_function_is_enqueued_again_from_the_admin(admin_client):
    stepwise.using(retry_on=()).enqueue()
    [run] = run_due(allow_failures=True)
    path = f"workertask/add/?like={run.pk}"

    post(admin_client, path, form_of(admin_client, path))

    assert WorkerTask.objects.get().options == run.options


@pytest.mark.quick_on_sqlite
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"retry_on": OSError}, "needs more attempts"),
        ({"backoff": "1h", "max_backoff": "1m"}, "shorter than its backoff"),
        ({"attempts": 2, "retry_on": Fail}, "always final"),
        ({"attempts": 2, "retry_on": OSError()}, "exception classes"),
        ({"attempts": 2, "retry_on": "print"}, "exception classes"),
        ({"attempts": 2, "retry_on": "ConectionError"}, "Did you mean 'ConnectionError'"),
        ({"backoff": lambda: 1}, "one argument"),
        ({"backoff": "soon"}, "not a duration"),
        ({"max_backoff": 0}, "max_backoff"),
    ],
)
def test_a_definition_that_cannot_work_is_refused(options, message):
    with pytest.raises(InvalidInput, match=message):
        task(**options)(throwing_step)
    with pytest.raises(InvalidInput, match=message):
        Workflow("never", [throwing_step], **options)
    assert "workflow.never.throwing_step" not in registry.names()


@pytest.mark.quick_on_sqlite
def test_a_job_takes_a_function_only_from_its_task():
    with pytest.raises(InvalidInput, match="Give a function to @task"):
        jobs.define("j", steps=[jobs.Call(stepwise).using(backoff=lambda failures: 1)])

    jobs.run(jobs.define("j", steps=[jobs.Call(stepwise)]))

    assert round(next_pause() / 60) == 10


@pytest.mark.quick_on_sqlite
@pytest.mark.parametrize("duration", [300, 300.0, "5m", timedelta(minutes=5)])
def test_a_duration_has_three_forms(duration):
    throw.using(run_after=duration).enqueue("value")

    assert 290 < (assert_enqueued(throw).run_after - timezone.now()).total_seconds() <= 301
    assert jobs.Shell("true", timeout=duration) == jobs.Shell("true", timeout=300)


@pytest.mark.quick_on_sqlite
@pytest.mark.parametrize("moment", [1_800_000_000, float("nan"), True, "2027-03-01"])
def test_a_timestamp_is_not_taken_for_a_delay(moment):
    with pytest.raises(InvalidInput):
        throw.using(run_after=moment)


@shared_task(autoretry_for=(Exception,), max_retries=2, default_retry_delay=0)
def retries_everything(error):
    raise ERRORS[error]()


@pytest.mark.quick_on_sqlite
@pytest.mark.parametrize(("error", "attempts"), [("fail", 1), ("counted", 1), ("value", 3)])
def test_autoretry_for_leaves_fail_and_retry_their_meaning(error, attempts):
    retries_everything.delay(error)
    run_due(allow_failures=True)

    assert not enqueued()
    assert TaskRun.objects.count() == attempts
    assert TaskRun.objects.latest("id").status == "failed"


def test_a_backoff_that_hangs_does_not_hold_up_a_rescue(transactional_db):
    may_answer = threading.Event()
    backoffs = {"quick": lambda failures: 1000, "hung": lambda failures: may_answer.wait(60) and 1000}
    pauses = {}
    for name, backoff in backoffs.items():
        handle = echo.using(attempts=2, backoff=backoff).enqueue()
        WorkerTask.objects.update(lock_token=(token := task_locks.new_token()))
        killed = rescue.Crash("it was killed", stopped=lambda task: stopped(task, Reason.TIMEOUT))
        rescue.rescue(WorkerTask.objects.all(), task_locks.prefix_of(token), killed)
        pauses[name] = (FutureTask.objects.get(id=handle.id).execution_time - db.now()).total_seconds()
    may_answer.set()

    assert pauses["hung"] < 10 < 900 < pauses["quick"]
