"""Workflows declared as functions."""

import logging
import re
from datetime import UTC, datetime, timedelta
from logging.handlers import BufferingHandler
from pathlib import Path

import pytest
from django.contrib.auth.models import Group
from django.db import transaction

from tasks_app import InvalidInput, Retry, TaskCancelled, TaskFailed, current_task, task
from tasks_app.core import registry
from tasks_app.exceptions import NotFound, WrongState
from tasks_app.models import FutureTask, Notification, WorkerTask, WorkflowRun
from tasks_app.worker.inline import InlineWorker
from tasks_app.workflows import Step, Workflow, WorkflowHandle, steps
from tests.sample.flows import billing, first, last, mixed, patient, plain
from tests.support import journal
from tests.support.statements import round_trips

pytestmark = pytest.mark.django_db


def test_steps_pass_the_document_along_in_order(work):
    handle = plain.start({"n": 1})

    work()

    assert handle.wait(0) == {"n": 1, "trail": ["first", "fragile", "last"]}
    assert handle.run.meta["log"] == ["first", "fragile", "last"]
    assert handle.run.finished_at
    assert plain.get(handle.id) == handle == WorkflowHandle(handle.id)


def test_the_result_is_what_the_last_step_returns(work):
    handle = plain.start({"result": 0})
    work()
    assert handle.wait(0) == 0


def test_a_run_exists_only_if_its_transaction_commits():
    with transaction.atomic():
        plain.start()
        transaction.set_rollback(True)

    assert not WorkflowRun.objects.exists()
    assert not WorkerTask.objects.exists()


def test_only_a_key_makes_two_starts_one_run():
    assert plain.start({"a": 1}) != plain.start({"a": 1})
    assert plain.start({"a": 1}, key=7) == plain.start({"a": 2}, key=7) == plain.get(7)
    assert WorkerTask.objects.count() == 3
    with pytest.raises(NotFound):
        patient.get(7)


def test_a_batch_of_steps_costs_no_more_statements_than_a_few(monkeypatch):
    monkeypatch.setattr("tasks_app.worker.capacity.CLAIM_SECONDS", 1000)
    runner = InlineWorker()
    patient.start_many({"order": number} for number in range(200))
    costs = {}
    while len(costs) < 4:
        with round_trips() as sent:
            size = len(runner.run_claim("default"))
        # In a test's transaction, the runner guards each task with a probe.
        costs[size] = len([sql for sql in sent if sql != "SELECT 1"])

    assert max(costs) >= 32
    assert costs[max(costs)] <= costs[min(costs)] + 1  # Some claims also look for fair tasks.


def test_a_failed_run_is_reported_and_resumes_at_its_step(work):
    handle = plain.start({"failures": 2})
    work()

    with pytest.raises(TaskFailed, match="ValueError: It broke"):
        handle.wait(0)
    assert (handle.run.step, handle.options["trail"]) == ("fragile", ["first"])
    assert "plain" in str(Notification.objects.get())

    handle.resume()
    work()

    assert handle.wait(0)["trail"] == ["first", "fragile", "last"]
    with pytest.raises(WrongState, match="is done"):
        handle.resume()


def test_a_recovery_is_announced_only_when_a_whole_run_is_done(work):
    patient.start({"seconds": 0})
    work()
    second = patient.start()
    work()
    assert Notification.objects.count() == 1

    second.send_event("go")
    work()
    assert Notification.objects.count() == 2


@pytest.mark.parametrize("as_hook", [False, True])
def test_the_data_of_a_retry_are_the_options_of_the_next_attempt(work, monkeypatch, as_hook):
    def poll(options):
        options["spoilt"] = options["page"] < 3
        if options["spoilt"]:
            raise Retry(timedelta(0), data={"page": options["page"] + 1})

    monkeypatch.setitem(billing.hooks(), "bill", lambda message: poll(message["data"]["options"]) or message)
    step = Step("bill", queue="billing") if as_hook else Step(lambda flow: poll(flow.options), name="poll")
    handle = Workflow(f"polling {as_hook}", [step]).start({"page": 1, "dropped": True})
    work()

    assert handle.wait(0) == {"page": 3, "spoilt": False}


def test_an_atomic_step_writes_once_together_with_its_document(work):
    def enrol(flow):
        flow.options["group"] = Group.objects.create(name=f"try {current_task().attempt}").name
        if current_task().attempt == 1:
            raise ValueError("After the write.")

    handle = Workflow("atomic", [enrol, first], atomic=True, attempts=2, backoff=0).start()
    work()

    assert handle.wait(0)["group"] == Group.objects.get().name == "try 2"


def test_a_step_that_spoils_the_document_fails_and_the_document_is_kept(work):
    def spoil(flow):
        flow.options["when"] = datetime.now(UTC)

    handle = Workflow("spoilt", [spoil]).start({"a": 1})
    work()

    assert "'when'" in handle.run.error
    assert (handle.status, handle.options) == ("failed", {"a": 1})


@pytest.mark.parametrize("parked", [False, True])
def test_a_cancelled_run_goes_no_further_until_it_is_resumed(work, parked):
    handle = patient.start({"seconds": 60})
    if parked:
        work()

    assert handle.cancel()
    handle.send_event("go")
    work()

    assert not handle.cancel()
    assert not journal.entries("woken")
    assert not FutureTask.objects.exists()
    with pytest.raises(TaskCancelled):
        handle.wait(0)
    handle.resume()
    work()
    assert handle.status == "done"


def test_a_removed_step_fails_its_runs_and_keeps_their_documents(work, monkeypatch, settings):
    settings.SCHEDULER_UNKNOWN_TYPE_GRACE = 1e-6
    parked = patient.start({"a": 1})
    work()
    queued = patient.start({"a": 2})
    monkeypatch.delitem(registry._types, "workflow.patient.park")
    monkeypatch.setitem(steps.plans, "patient", steps.Plan("patient", [Step(last)], {}))

    parked.send_event("go")
    work()
    work(hurry=True)

    assert "has no step 'park'" in parked.run.error
    assert "workflow.patient.park" in queued.run.error
    assert [(each.status, each.options) for each in (parked, queued)] == [
        ("failed", {"a": 1}),
        ("failed", {"a": 2}),
    ]


def test_a_process_without_the_code_leaves_the_next_step_to_the_router(work, monkeypatch):
    handle = patient.start()
    work()
    with monkeypatch.context() as patch:
        patch.delitem(steps.plans, "patient")
        handle.send_event("go")
    work()
    assert handle.status == "done"


def test_a_step_may_be_a_hook_on_another_queue(work):
    handle = mixed.start(priority="high")
    work(spare=["billing"])
    assert WorkerTask.objects.get().queue == "billing.high"

    work()

    assert handle.wait(0)["trail"] == handle.run.meta["log"] == ["first", "bill", "last"]


@pytest.mark.parametrize(
    ("then", "reason"),
    [
        ("error", "No credit."),
        ("give up", "No credit."),
        ("mark failed", "No credit."),
        ("raise", "It broke."),
        ("forget", "neither returned"),
    ],
)
def test_a_hook_that_does_not_get_through_fails_its_workflow(work, then, reason):
    handle = mixed.start({"then": then})
    work()

    assert (handle.status, handle.run.meta["log"]) == ("failed", ["first"])
    assert reason in handle.run.error
    assert reason in Notification.objects.get().body


def test_log_lines_carry_the_job_and_whose_it_is(work, caplog):
    handle = plain.start(user="100%\nsure", session="s", account=0)
    work()
    assert f"job={handle.id} session=s user='100%\\nsure' account=0 First of 2." in caplog.messages


def test_every_handler_gets_the_prefix_once_and_the_record_factory_stays_the_projects(work, monkeypatch):
    factory, own, handlers = (
        logging.getLogRecordFactory(),
        logging.getLogger("shop"),
        [BufferingHandler(9) for _ in "ab"],
    )
    monkeypatch.setattr(own, "handlers", handlers)
    monkeypatch.setattr(own, "propagate", False)

    handle = Workflow("chatty", [Step(lambda flow: own.getChild("till").error("Short."), name="say")]).start()
    work()
    own.error("After.")

    for handler in handlers:
        assert [each.getMessage() for each in handler.buffer] == [f"job={handle.id} Short.", "After."]
    assert logging.getLogRecordFactory() is factory


def test_a_step_has_its_own_options_before_the_workflows():
    @task(priority=3, queue="own")
    def declared(flow): ...

    Workflow("layered", [Step(declared, queue="step")], attempts=4, priority=1).start()

    assert WorkerTask.objects.values_list("queue", "priority", "attempts").get() == ("step", 3, 4)


@pytest.mark.parametrize(
    ("mistake", "complaint"),
    [
        (lambda: Workflow("w", []), "at least one step"),
        (lambda: Workflow("w", [first, first]), "twice"),
        (lambda: Workflow("w", [lambda flow: None]), "has no name"),
        (lambda: Workflow("w", [divmod]), "one argument"),
        (lambda: Workflow("w", [Step("bill")]), "needs the queue"),
        (lambda: Workflow("w", [Step(first, atempts=2)]), "Did you mean 'attempts'"),
        (lambda: Workflow("plain", [last]), "already"),
        (lambda: plain.start([1]), "must be a mapping"),
        (lambda: plain.start(order=1), r"in a mapping: start\(\{'order': "),
        (lambda: plain.start({}, prority="high"), "Did you mean 'priority'"),
        (lambda: plain.start({"a": {1}}), "'a'"),
        (lambda: plain.start_many([{}, {"a": {1}}]), "'a'"),
        (lambda: plain.start(key=object()), "text, a whole number or a UUID"),
        (lambda: plain.start(priority=5), "'high' or 'low'"),
    ],
)
def test_mistakes_are_named(mistake, complaint):
    with pytest.raises(InvalidInput, match=complaint):
        mistake()
    assert not WorkflowRun.objects.exists()


def test_the_example_in_the_manual(work, mailoutbox):
    docs = Path(__file__).parents[2] / "docs"
    manual = (docs / "step-lists.md").read_text() + (docs / "jobqueue.md").read_text()
    declare, start, pay, collect, hooks, ask = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    names = {"__name__": "shop.tasks"}

    exec(declare + start, names)
    work()
    assert names["checkout"].get(42).run.waits_for == "payment"
    exec(pay + pay, names)
    work()
    exec(collect, names)

    assert names["outcome"] == {"shipped": 42, "payment": "pay_81"}
    assert [mail.subject for mail in mailoutbox] == ["Please pay for order 42", "Order 42 is on its way"]

    exec(hooks + ask, names)
    work()
    assert names["tag"].wait(0)["data"]["options"]["total"] == 25.88
    assert names["pricing"].find_job("by_customer", "ada")["status"] == "done"
