"""However a run ends, and whatever its hooks do on the way, its sender gets one truthful answer."""

import pytest

from tasks_app.engine.settling import pending_endings
from tasks_app.models import Notification, WorkerTask, WorkflowRun
from tasks_app.workflows import JobQueue, Step, Workflow, WorkflowHandle, steps
from tests.sample.flows import billing, first, fragile, last, mixed, plain
from tests.support import journal

pytestmark = pytest.mark.django_db


def ask(**options):
    message = {"data": {"command": "mixed", "options": options}}
    return JobQueue().queue("workflow", message, reply_queue="desk")


def errors_answered():
    return [task.data["message"].get("error") for task in WorkerTask.objects.filter(queue="desk")]


def give_up_silently(message):
    billing.job_failed(message)


def finish_silently(message):
    billing.job_done(message)


def finish_and_stop(message):
    billing.stop_here()
    return message | {"status": "done"}


def finish_and_go_on(message):
    billing.job_done(message)
    return message


def give_up_and_raise(message):
    billing.job_failed(message)
    raise ValueError("It broke.")


def finish_and_raise(message):
    billing.job_done(message)
    raise ValueError("It broke.")


@pytest.mark.parametrize(
    ("hook", "status", "error"),
    [
        (give_up_silently, "failed", "It was marked as failed, with no error given."),
        (give_up_and_raise, "failed", "ValueError: It broke."),
        (finish_silently, "done", None),
        (finish_and_stop, "done", None),
        (finish_and_raise, "done", None),
        (finish_and_go_on, "done", None),
    ],
)
def test_a_step_that_ends_its_run_has_the_sender_answered_once(work, monkeypatch, hook, status, error):
    monkeypatch.setitem(billing.hooks(), "bill", hook)
    tag = ask()
    work(spare=["desk"])

    assert (WorkflowRun.objects.get().status, errors_answered()) == (status, [error])
    assert tag.wait(0).get("error") == error


@pytest.mark.parametrize(
    ("end", "error"),
    [
        (lambda run: WorkflowHandle.of(run).cancel(), "It was cancelled."),
        (lambda run: JobQueue().job_failed(run.message | {"error": "No credit."}), "No credit."),
        (lambda run: JobQueue().job_done(run.message), None),
    ],
)
def test_a_parked_run_that_is_ended_from_outside_has_the_sender_answered_once(work, end, error):
    tag = ask(then="park")
    work(spare=["desk"])

    for _ in range(2):
        end(WorkflowRun.objects.get())

    assert errors_answered() == [error]
    assert tag.wait(0).get("error") == error


def test_an_address_that_cannot_be_answered_is_refused_before_any_step(work):
    tag = JobQueue().queue("workflow", {"meta": {"reply_to": "my desk"}, "data": {"command": "plain"}})
    work()

    assert not WorkflowRun.objects.unfinished().exists()
    assert "'my desk' holds a space" in tag.wait(0)["error"]


@pytest.mark.parametrize("forward", [False, True])
def test_a_step_that_gives_up_its_lock_is_not_repeated(work, monkeypatch, forward):
    commands = []

    def bill(message):
        commands.append("bill")
        assert commands.count("bill") == 1
        if forward:
            billing.queue("billing", message | {"data": {"command": "book"}}, reply_queue="workflow")
        else:
            billing.unlock_job(message)
        return message

    def book(message):
        commands.append("book")
        return message | {"data": {"options": {"trail": ["book"]}}}

    monkeypatch.setattr(billing, "_hooks", {"bill": bill, "book": book})
    handle = mixed.start()
    work(spare=["workflow"])

    assert handle.wait(0)["trail"] == ["book" if forward else "first", "last"]
    assert commands == (["bill", "book"] if forward else ["bill"])
    assert not WorkerTask.objects.exists()


async def never_awaited(message):
    return message


@pytest.mark.parametrize(
    ("hook", "reason"),
    [
        (never_awaited, "is async"),
        (lambda message: {"ok": True}, "neither returned"),
        (billing.unlock_job, "neither returned"),
        (lambda message: billing.unlock_job(message) and message | {"status": "failed"}, "marked as failed"),
    ],
)
def test_a_careless_hook_fails_its_run_instead_of_stranding_it(work, monkeypatch, hook, reason):
    monkeypatch.setitem(billing.hooks(), "bill", hook)
    mixed.start()
    work()

    run = WorkflowRun.objects.get()
    assert (run.status, run.meta["log"]) == ("failed", ["first"])
    assert reason in run.error


def test_a_run_resumes_at_its_step_though_the_one_before_was_removed(work, monkeypatch):
    handle = plain.start({"failures": 2})
    work()
    monkeypatch.setitem(steps.plans, "plain", steps.Plan("plain", [Step(fragile), Step(last)], {}))

    handle.resume()
    work()

    assert handle.wait(0)["trail"] == ["first", "fragile", "last"]


@pytest.mark.parametrize("limit", ["max_running", "maximum_parallel_instances"])
def test_a_limit_on_a_step_loses_no_run(work, limit):
    narrow = Workflow(limit, [first, Step(last, **{limit: 1})])
    handles = narrow.start_many([{}] * 3)
    work()
    assert [handle.status for handle in handles] == ["done"] * 3


@pytest.mark.parametrize("reply_queue", [None, "workflow"])
def test_a_message_that_a_workflow_has_overtaken_is_handled_but_cannot_turn_it_back(work, reply_queue):
    handle, jobs = plain.start({"result": 7}, priority="high"), JobQueue()
    message = jobs.get_job(handle.id)["message"]
    message["data"]["command"] = "bill"
    jobs.queue("billing", message, reply_queue)

    work(spare=["billing"])
    work()

    assert (handle.wait(0), handle.run.meta["log"]) == (7, ["first", "fragile", "last"])
    assert [len(journal.entries(event)) for event in ("bill", "fragile")] == [1, 1]


def test_a_reply_is_as_new_as_the_document_that_was_saved_with_it(work):
    handle, jobs = plain.start(), JobQueue()
    work()
    message = jobs.get_job(handle.id)["message"]
    message["data"]["command"] = "bill"

    jobs.queue("billing", message, reply_queue="billing")
    work()

    assert handle.options["trail"][-2:] == ["bill", "bill"]


def test_a_run_that_keeps_failing_to_go_on_fails_and_resumes_while_its_step_stays_a_success(
    work, monkeypatch
):
    handle = Workflow("stuck", [first, last]).start()
    with monkeypatch.context() as patch:
        patch.setattr(pending_endings, "FAULTS_BEFORE_REPORT", 1)
        patch.setattr(steps.Plan, "send", lambda *_: 1 / 0)
        work()

    assert (handle.status, handle.run.step_runs.get().status) == ("failed", "succeeded")
    assert "ZeroDivisionError" in handle.run.error
    assert "ZeroDivisionError" in Notification.objects.get().body
    handle.resume()
    work()
    assert handle.status == "done"
