"""Guarantee 15. Work is given a marked value, and then the whole database is searched for it."""

from functools import partial

import pytest
from celery import chain, chord, current_app, group

from tasks_app import Batch, TaskHandle, jobs
from tasks_app.celery.backend import Backend
from tasks_app.celery.canvases import sharing, sweep
from tasks_app.celery.canvases.handle import Canvas
from tasks_app.engine.tasks import checkpoints
from tasks_app.models import (
    FutureTask,
    Notification,
    RecordedStep,
    TaskRun,
    WorkerTask,
)
from tasks_app.worker import inline
from tests.sample import logins
from tests.sample.logins import log_in, log_in_with_celery, pay
from tests.support import journal
from tests.support.dump import places_that_hold
from tests.support.waiting import wait_while

MARK = "x7-Marked-9f3q"
LONG = "." * sharing.LONGEST_INLINE  # A signature with this is stored apart from the messages.
DATA, HEADERS = "tasks_app_taskrun.data", "tasks_app_taskrun.headers"


@pytest.fixture
def finish(cluster):
    """Call it to wait until a real worker has done all that there is."""

    def finish():
        if not cluster.processes:
            cluster.worker()
        wait_while(lambda: list(WorkerTask.objects.values("id").union(FutureTask.objects.values("id"))))

    return finish


def left_after_upkeep():
    """Workers do these once a minute."""
    checkpoints.remove_unneeded()
    sweep.remove_spent()
    return places_that_hold(MARK)


def users_who_gave_the_password():
    assert {entry.password for entry in journal.entries("used")} == {MARK}
    return {entry.user for entry in journal.entries("used")}


def link(user, gate=None, padding=""):
    return log_in_with_celery.si(user, MARK, gate, padding)


def test_nothing_is_left_of_a_secret_once_its_task_has_succeeded(finish):
    log_in.enqueue("task", MARK)
    logins.log_in_at_last.enqueue("third attempt", MARK)
    django_result = logins.log_in_with_django.enqueue("django", MARK)
    log_in_with_celery.delay("by position", MARK)
    log_in_with_celery.apply_async(kwargs={"user": "by name", "password": MARK}, headers={"auth_token": MARK})
    logins.log_in_after_a_retry.delay("retried", MARK)
    log_in_with_celery.starmap([("starmap", MARK)]).delay()
    for _ in range(2):
        (link("unique").set(unique="{user}") | link("after unique")).delay()
    chain(link("first"), link("second", padding=LONG), link("third")).delay()
    chord([link("member"), link("member")], link("body", padding=LONG)).delay()
    link("linked").apply_async(link=link("callback"), link_error=link("errback"))
    with Batch("logins") as batch:
        log_in.using(batch=batch).enqueue("batch", MARK)
    assert {"tasks_app_workertask.data", "tasks_app_sharedsignatures.content"} <= places_that_hold(MARK)
    finish()

    assert users_who_gave_the_password() == {
        *("task", "third attempt", "django", "by position", "by name", "retried", "starmap"),
        *("unique", "after unique", "first", "second", "third", "member", "body", "linked", "callback"),
        "batch",
    }
    assert left_after_upkeep() == set()
    assert logins.log_in_with_django.get_result(django_result.id).args == ["django", "********"]
    # What is no secret is kept, and only once.
    assert places_that_hold("by position") == {DATA, "tasks_app_taskrun.output"}


def test_real_values_stay_for_a_retry_a_resume_or_a_repair_and_then_go(finish):
    task = logins.log_in_from_checkpoint.enqueue("task", MARK, "gate")
    call = log_in_with_celery.delay("celery", MARK, "gate")
    with Batch("logins") as batch:
        log_in.using(batch=batch).enqueue("batch", MARK, "gate")
    links = chain(link("link"), link("broken link", "gate"), link("last link", padding=LONG)).delay()
    joined = chord([link("member"), link("broken member", "gate")], link("body", padding=LONG)).delay()
    finish()

    assert Notification.objects.exists()
    needed = {DATA, HEADERS, "tasks_app_checkpoint.value", "tasks_app_sharedsignatures.content"}
    # An exception is the result of a Celery call, so the result backend has its text.
    results = {"tasks_app_taskrun.external_result", "tasks_app_celeryresult.meta"}
    assert left_after_upkeep() - results == needed

    journal.clear()
    journal.open_gate("gate")
    task.retry()
    TaskHandle.of(call).retry()
    batch.retry_failed()
    Canvas.of(links).resume()
    Canvas.of(joined).resume()
    finish()

    assert users_who_gave_the_password() == {
        *("task", "celery", "batch", "broken link", "last link", "broken member", "body")
    }
    assert left_after_upkeep() == set()


def test_only_its_definition_keeps_the_secret_of_a_job_that_was_resumed(finish):
    steps = [
        jobs.Call(log_in, user="first", password=MARK),
        jobs.Call(logins.log_in_from_checkpoint, user="second", password=MARK, gate="gate"),
        jobs.Shell(f"PASSWORD={MARK}; echo $PASSWORD"),
    ]
    run = jobs.run(jobs.define("logins", steps=steps))
    finish()
    journal.open_gate("gate")
    jobs.resume(run)
    finish()

    assert jobs.wait(run, timeout=60).status == "succeeded"
    assert users_who_gave_the_password() == {"first", "second"}
    assert {place.split(".")[0] for place in left_after_upkeep()} == {"tasks_app_job", "tasks_app_jobversion"}


def test_a_workflow_keeps_what_its_steps_were_given_until_it_is_done(finish):
    journal.note("password", value=MARK)
    runs = logins.log_in_in_steps.start({"password": MARK}), logins.log_in_from_a_function.start({})
    finish()
    assert [run.status for run in runs] == ["failed", "failed"]
    assert RecordedStep.objects.exclude(digest="").count() == 3

    journal.open_gate("steps")
    journal.open_gate("map")
    for run in runs:
        run.resume()
    finish()

    assert [run.status for run in runs] == ["done", "done"]
    # The first step was undone, and has got its password again although the document had dropped it.
    assert [entry.user for entry in journal.entries("used")].count("steps") == 2
    assert users_who_gave_the_password() == {"steps", "run", "call", "map"}
    assert not RecordedStep.objects.exclude(digest="").exists()
    assert left_after_upkeep() == set()


def test_only_the_callers_own_description_is_kept(finish):
    call = pay.apply_async([MARK], argsrepr="(<a card>,)")
    pay.apply_async(kwargs={"card": MARK}, kwargsrepr="{<redacted>}")
    finish()

    assert [entry.card for entry in journal.entries("paid")] == [MARK, MARK]
    assert places_that_hold(MARK) == set()
    assert places_that_hold("<a card>") == {DATA}
    assert TaskHandle.of(call).run.data == {"args": "(<a card>,)"}


def test_the_projects_own_serializer_leaves_no_readable_copy_at_any_time(finish, monkeypatch):
    monkeypatch.setitem(current_app.conf.changes, "task_send_sent_event", True)
    scrambled = partial(pay.signature, serializer="scrambled", immutable=True)
    failing = scrambled([MARK, "bank"]).delay()
    scrambled([MARK]).apply_async(durable=False)
    chain(scrambled([MARK]), scrambled([MARK])).delay()
    chord([scrambled([MARK])], scrambled([MARK])).delay()
    assert places_that_hold(MARK) == set()
    finish()
    journal.wait_for("paid", 6)
    assert places_that_hold(MARK) == set()

    journal.open_gate("bank")
    TaskHandle.of(failing).retry()
    finish()

    assert [entry.card for entry in journal.entries("paid")] == [MARK] * 7
    assert places_that_hold(MARK) == places_that_hold("x-scrambled") == set()


def test_extended_results_have_the_arguments_that_pages_show(transactional_db, monkeypatch):
    assert isinstance(current_app.backend, Backend)
    monkeypatch.setitem(current_app.conf.changes, "result_extended", True)
    monkeypatch.setattr(current_app.backend, "_is_extended", True)
    calls = [
        logins.log_in_after_a_retry.delay("ada", password=MARK),
        log_in_with_celery.delay(f"named after {MARK}", MARK),
        pay.apply_async([MARK], argsrepr="(<a card>,)"),
        pay.apply_async([MARK], serializer="scrambled"),
    ]
    inline.run_due()

    assert [(call.args, call.kwargs) for call in calls] == [
        (["ada"], {"password": "********"}),
        (["named after ********", "********"], {}),
        ("(<a card>,)", {}),
        ("(...)", "{...}"),
    ]
    assert places_that_hold(MARK) == set()


def test_signatures_stay_while_their_group_is_still_being_sent(transactional_db):
    def members():
        for number in range(4):
            yield link(str(number)).set(link=[link("callback", padding=LONG).set(task_id="same")])
            inline.run_due()
            sweep.remove_spent()

    group(members()).delay()
    inline.run_due()

    assert set(TaskRun.objects.values_list("status", flat=True)) == {"succeeded"}
    assert len(journal.entries("used")) == 8
    assert left_after_upkeep() == set()
