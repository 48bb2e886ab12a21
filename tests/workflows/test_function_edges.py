"""Workflows that are functions: odd arguments, secrets, children's errors, deploys and stopping."""

from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from uuid import UUID

import pytest
from django.contrib.auth.models import Group
from django.db import connection

from tasks_app import Batch, Fail, Retry, TaskCancelled, TaskFailed, current_task, jobs, task
from tasks_app.exceptions import WrongState
from tasks_app.models import Notification, RecordedStep, Worker, WorkflowRun
from tasks_app.operations.reading import recorded_steps
from tasks_app.retention import rules
from tasks_app.testing import advance, run_due
from tasks_app.worker import execute
from tasks_app.workflows import CallFailed, Step, Workflow, workflow
from tasks_app.workflows.functions.identity import of_arguments
from tests.sample import adopted
from tests.sample import functions as sample
from tests.sample.functions import act, take_back
from tests.support import journal
from tests.support.waiting import wait_until
from tests.workflows.test_functions import finish
from tests.workflows.test_undo import did


@dataclass
class Box:
    content: object


@pytest.mark.parametrize(
    "wrap", [lambda it: it, Box, lambda it: {"a": [it]}, lambda it: {it, 1}, lambda it: {(1, 2): it}]
)
def test_arguments_count_by_what_every_process_sees_alike(wrap):
    def digests(*values):
        return len({of_arguments(wrap(value)) for value in values})

    numbers = iter([1, 2])
    assert digests(object(), object()) == 1
    assert digests((each for each in numbers), (each for each in numbers)) == 1
    assert next(numbers) == 1
    assert digests(Group.objects.all(), Group.objects.all()) == 1  # This test may make no query.
    assert digests(Group(pk=1, name="before"), Group(pk=1, name="after")) == 1
    assert digests(Group(pk=1, name="same"), Group(pk=2, name="same")) == 2
    assert digests("\udc80", "\udc81", 1.5, None) == 4


def test_a_step_whose_result_does_not_fit_its_annotation_is_not_tried_again(deploy):
    def pay() -> datetime:
        act("paid")
        return object()

    with pytest.raises(TaskFailed, match="does not fit its annotation"):
        finish(deploy(lambda flow: flow.run(Step(pay, attempts=3))).start())
    assert did() == ["paid"]


def test_a_step_without_an_annotation_gives_back_what_json_would_turn_into_text(deploy):
    values = [Decimal("1.50"), datetime(2027, 3, 1, tzinfo=UTC), date(2027, 3, 1), UUID(int=7), b"\xff", b"a"]
    seen = []

    def function(flow):
        seen.append(flow.run(Box, (1, *values)))
        flow.sleep(1)

    finish(deploy(function).start())
    assert seen == [{"content": [1, *values]}] * 2


@pytest.mark.parametrize(
    ("called", "reason"), [(adopted.give_a_model, "is not JSON"), (adopted.delegate, "replaced itself")]
)
def test_a_call_whose_result_was_not_stored_fails_unless_it_is_ignored(deploy, monkeypatch, called, reason):
    def function(flow, name):
        try:
            return flow.call(called, name)
        except CallFailed as error:
            return str(error)

    calling = deploy(function)
    assert reason in finish(calling.start({"name": "first"}))
    monkeypatch.setattr(called, "ignore_result", True)
    assert finish(calling.start({"name": "second"})) is None


def test_a_job_is_not_resumed_into_a_run_that_has_other_arguments(deploy):
    def function(flow, to):
        raise Fail(f"No way to {to}.")

    sending = deploy(function)
    run = jobs.run(jobs.define("send", steps=[jobs.Call(sending, to="old")]))
    advance("1m", allow_failures=True)
    jobs.update("send", steps=[jobs.Call(sending, to="new")])

    with pytest.raises(WrongState, match="a workflow run that has the earlier arguments"):
        jobs.resume(run, current_version=True)
    jobs.resume(run)
    assert not jobs.get_run(run).finished_at


def test_secrets_stay_out_of_errors_and_of_what_is_shown(deploy):
    def log_in(user, password):
        raise ValueError(f"{user} and {password} do not match.")

    def function(flow, api_key):
        flow.run(str, f"I used {api_key}.")
        flow.run(log_in, "ada", "hunter2-7781"[::-1])

    run = deploy(function).start({"api_key": "sk-4711-abc"})
    with pytest.raises(TaskFailed, match=r"ada and \*+ do not match"):
        finish(run)
    assert "1877-2retnuh" not in str([*RecordedStep.objects.values(), *run.run.step_runs.values()])
    assert recorded_steps.of_run(run.run, 10)[0].result == "I used ********."


def test_resuming_does_not_try_a_failure_again_that_the_function_has_dealt_with(deploy):
    def function(flow):
        try:
            return flow.run(act, "card", fails=True)
        except CallFailed:
            flow.run(act, "invoice")
            return {True: "invoiced"}[bool(journal.entries("mended"))]

    run = deploy(function).start()
    with pytest.raises(TaskFailed, match="KeyError"):
        finish(run)
    journal.note("mended")
    run.resume()
    assert (finish(run), did()) == ("invoiced", ["card", "invoice"])


def test_resuming_tries_a_failure_again_that_the_function_has_only_reworded(deploy):
    def function(flow):
        try:
            return flow.run(act, "card", fails=True)
        except CallFailed:
            raise Fail("No payment.")  # noqa: B904

    run = deploy(function).start()
    run_due(allow_failures=True)
    journal.note("mended")
    run.resume()
    assert finish(run) == "card"


def test_a_run_that_has_missed_a_date_waits_as_long_again(deploy, monkeypatch):
    run = deploy(lambda flow, until: flow.wait_for("paid", deadline=datetime.fromtimestamp(until, UTC)))
    until = datetime.now(UTC) + timedelta(seconds=2)
    run = run.start({"until": until.timestamp()})
    run_due()
    wait_until(lambda: datetime.now(UTC) > until)
    with pytest.raises(TaskFailed, match="WaitTimeout"):
        finish(run)
    RecordedStep.objects.update(duration=3600)  # As if the date had been an hour ahead.

    run.resume()
    advance("30m")
    run.send_event("paid", 5)
    assert finish(run) == 5


def test_an_undone_run_that_is_resumed_gets_its_events_again(deploy):
    def function(flow):
        first = flow.wait_for("paid")
        flow.run(Step(act, undo=take_back), "room")
        return [first, flow.wait_for("paid"), flow.run(act, "book", fails=True)]

    run = deploy(function).start()
    run.send_event("paid", 1)
    run.send_event("paid", 2)
    run_due(allow_failures=True)
    journal.note("mended")
    run.resume()
    assert (finish(run), did()) == ([1, 2, "book"], ["room", "book", "undo room", "room", "book"])


def test_an_undo_may_return_what_json_cannot_hold(deploy):
    def refund(what, result) -> object:
        take_back(what, result=result)
        return object()

    def function(flow):
        flow.run(Step(act, undo=take_back), "room")
        flow.run(Step(act, undo=refund), "card")
        flow.run(act, "book", fails=True)

    deploy(function).start()
    run_due(allow_failures=True)
    assert did() == ["room", "card", "book", "undo card", "undo room"]


def test_a_run_is_undone_although_a_deploy_has_added_calls_before_the_step(deploy):
    def old(flow):
        flow.run(Step(act, undo=take_back), "room")
        flow.wait_for("go")

    def new(flow):
        flow.run(Step(act, name="greet", undo=take_back), "greeting")
        flow.map(sample.charge, [{"customer": 1}])
        old(flow)

    run = deploy(old).start()
    run_due()
    deploy(new)
    run.cancel()
    with pytest.raises(TaskCancelled):
        finish(run)
    assert (did(), journal.entries("charge")) == (["room", "undo room"], [])


def test_an_undoing_sees_the_slot_of_its_job(deploy):
    def function(flow):
        flow.run(Step(act, undo=take_back), f"{current_task().slot:%Y}")
        raise Fail("No more.")

    jobs.define("yearly", steps=[jobs.Call(deploy(function))])
    jobs.run("yearly", slot=datetime(2020, 5, 6, tzinfo=UTC))
    advance("1m", allow_failures=True)
    assert did() == ["2020", "undo 2020"]


def test_the_functions_own_errors_get_its_attempts_and_repeat_no_step(deploy):
    errors = [OSError(), Retry(1)]

    def function(flow):
        flow.run(act, "once")
        if errors:
            raise errors.pop()
        return "through"

    assert (finish(deploy(function, attempts=2).start()), did()) == ("through", ["once"])


def test_a_function_that_is_done_cannot_be_reopened(deploy):
    finish(run := deploy(lambda flow: "done").start())
    assert run.send_event("more") is False
    with pytest.raises(WrongState, match="cannot be reopened"):
        run.send_event("more", reopen=True)


def retry_with_data(flow):
    raise Retry(0, data={"page": 2})


def wait_for_a_batch(flow):
    with Batch() as batch:
        sample.charge.enqueue(1)
    current_task().wait_for(batch)


@pytest.mark.parametrize(
    ("function", "words"), [(retry_with_data, "takes no data"), (wait_for_a_batch, "Use flow.map")]
)
def test_what_only_a_list_can_do_is_refused(deploy, function, words):
    with pytest.raises(TaskFailed, match=words):
        finish(deploy(function).start())


@pytest.mark.parametrize("is_atomic", [True, False])
def test_an_atomic_step_has_the_timeout_that_an_atomic_task_has_on_sqlite(deploy, is_atomic):
    def allowed():
        return RecordedStep.objects.values_list("duration", flat=True).first()

    is_limited = is_atomic and connection.vendor == "sqlite"
    seconds = finish(deploy(lambda flow: flow.run(Step(allowed, atomic=is_atomic))).start())
    assert seconds == (execute.SQLITE_ATOMIC_TIMEOUT if is_limited else None)


@task
def raising(name, text):
    raise {"Fail": Fail, "ValueError": ValueError}[name](*filter(None, [text]))


@workflow
def raising_function(flow, name, text):
    raising(name, text)


raising_list = Workflow("raising_list", [Step(lambda flow: raising(**flow.options), name="only")])


@pytest.mark.parametrize("child", [raising, raising_function, raising_list])
@pytest.mark.parametrize(
    ("name", "text"),
    [("Fail", "Declined: no funds"), ("Fail", "Declined"), ("ValueError", "a: b"), ("ValueError", "")],
)
def test_a_childs_failure_has_its_name_and_text_and_is_reported_once(deploy, child, name, text):
    def function(flow):
        try:
            flow.call(child, name=name, text=text)
        except CallFailed as failure:
            return [failure.name, failure.text]

    assert finish(deploy(function).start()) == [name, text]
    assert Notification.objects.count() == 1


def test_a_purge_takes_the_records_with_their_run_and_spares_those_of_a_live_one(db):

    live, over = sample.parent.start({"customers": [0]}), sample.parent.start({"customers": []})
    run_due()
    over_id = over.run.pk
    for expired in rules.expired_logs(datetime.now(UTC) + timedelta(days=30)):
        sum(expired.delete())
    WorkflowRun.objects.filter(pk=over_id).update(finished_at=datetime(2001, 1, 1, tzinfo=UTC))
    for expired in rules.expired_logs(datetime.now(UTC)):
        sum(expired.delete())
    assert not RecordedStep.objects.filter(run=over_id).exists()

    sample.child.get(WorkflowRun.objects.get(waits_for="go").key).send_event("go")
    assert finish(live) == ["bill 1", "bill 0"]


def test_a_timeout_stops_a_step_of_either_kind_in_a_workflow_of_either_kind(cluster):
    # A step that went on would hold its process for all of this grace.
    cluster.worker(concurrency=1, env={"SCHEDULER_STOP_GRACE": "600"})
    assert sample.impatient_with_a_coroutine.start().wait(30) == ["TimeoutError", "after"]
    assert sample.impatient_coroutine.start().wait(30) == ["TimeoutError", "TimeoutError", "after"]
    with pytest.raises(TaskFailed, match="Timed out"):
        sample.impatient_list.start().wait(30)
    assert did() == ["coroutine ended", "after", "coroutine ended", "after", "coroutine ended"]


def test_two_workers_with_two_versions_leave_each_run_to_the_one_that_it_has_seen(cluster):
    old = cluster.worker(concurrency=1)
    cluster.worker(concurrency=1, env={"SAMPLE_VERSION": "new"})
    wait_until(lambda: Worker.objects.alive().count() == 2)
    *early, late = sample.versioned.start_many([{}] * 4)
    assert Worker.objects.filter(workflow_code__contains=late.run.meta["function_code"]).count() == 1
    for run in early:
        run.send_event("go")
    assert [run.wait(60) for run in early] == ["old"] * 3

    assert old.stop() == 0
    late.send_event("go")
    assert late.wait(60) == "new"
