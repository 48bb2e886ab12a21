"""`JobQueue`: sending, receiving, hooks and the router."""

import logging
from datetime import timedelta

import pytest
from django.db.models.functions import Now

from tasks_app import InvalidInput
from tasks_app.models import FutureTask, Notification, TaskRun, WorkerTask, WorkflowRun
from tasks_app.workflows import JobQueue, WorkflowHandle
from tasks_app.workflows.jobqueue import mailbox
from tests.sample.flows import billing, mixed
from tests.support import journal
from tests.support.waiting import wait_until

pytestmark = pytest.mark.django_db


def message(command="bill", meta=None, **options):
    return {"meta": meta or {}, "data": {"command": command, "options": options}}


@pytest.fixture
def client(monkeypatch):
    monkeypatch.setattr("tasks_app.workflows.messages.DUPLICATE_WINDOW_SECONDS", 10**12)
    return JobQueue("client")


@pytest.fixture
def desk():
    desk = JobQueue("desk")
    yield desk
    desk.stop()


def stored(client, sent):
    client.create_job(sent)
    return sent


def test_a_message_inherits_whose_it_is_by_key(client, desk):
    client.job = {"message": message(meta={"user": 1, "account": 2, "session": 3, "lang": "de"})}

    client.queue("desk", message(meta={"user": None}))

    assert desk.dequeue()["meta"] == {"user": None, "account": 2, "session": 3}


def test_start_job_only_sends_a_message_to_the_router(client):
    client.job = {"message": message(meta={"id": "parent", "user": 1, "session": 3})}

    client.start_job("")
    client.start_job("plain", {"a": 1}, priority="urgent")

    meta = {"session": 3, "lang": "en", "user": None, "created_by": "parent"}
    assert WorkerTask.objects.get(queue="workflow").data["message"] == message("plain", meta, a=1)
    assert not WorkflowRun.objects.exists()

    client.start_job("plain", {"user_id": 9}, priority="low")
    sent = WorkerTask.objects.get(queue="workflow.low").data["message"]
    assert sent["meta"] == meta | {"user": 9, "priority": "low"}


def test_priority_picks_the_queue_of_a_message_and_of_its_reply(client, desk, work):
    for priority in "low", None, "high":
        client.queue("billing", message(meta={"priority": priority}), reply_queue="desk")
    work(spare=["desk"])
    assert sorted(task.queue for task in WorkerTask.objects.all()) == ["desk", "desk.high", "desk.low"]

    order = []
    while reply := desk.dequeue(timeout=0):
        order.append(reply["meta"]["priority"])
        desk.ack()

    assert order == ["high", None, "low"]
    assert (desk.job, WorkerTask.objects.count()) == ({}, 0)


def test_a_hook_holds_the_lock_and_its_message_is_saved_logged_and_answered(client, work, caplog):
    caplog.set_level(logging.INFO, "belfry")
    sent = stored(client, message(meta={"user": 7}, then="finish"))

    tag = client.queue("billing", sent)
    assert not client.job_locked
    work()

    answer, document = client.dequeue(tag), client.get_job(sent["meta"]["id"])
    assert (document["status"], document["message"]) == ("done", answer)
    assert answer["meta"]["log"] == ["billing"]
    assert "status" not in answer
    assert journal.entries("bill")[0].locked
    assert f"job={document['_id']} user=7 [bill]" in caplog.messages
    assert client.lock_job(sent)


def test_without_the_worker_log_nothing_is_saved(client, work, monkeypatch):
    monkeypatch.setattr(billing, "log_worker_enabled", True)
    billing.dont_log_worker()
    sent = stored(client, message(then="finish"))

    client.queue("billing", sent)
    work()

    assert client.get_job(sent["meta"]["id"])["_rev"] == 1


def test_the_worker_log_skips_repeats_and_plain_messages(client):
    job = message(meta={"id": "x", "worker": "step"})
    assert client.log_worker(client.log_worker(job))["meta"]["log"] == ["step"]
    assert client.log_worker(message()) == message()


def test_sending_another_job_keeps_the_current_lock(client):
    other = stored(JobQueue("client"), message(n=1))
    stored(client, message(n=2))

    client.queue("billing", other)

    assert client.job_locked


def test_a_message_for_a_locked_job_is_requeued(client, work):
    sent = stored(client, message())
    client.queue("billing", sent)
    client.lock_job(sent)

    work()
    assert (journal.entries("bill"), FutureTask.objects.count()) == ([], 1)

    client.unlock_job(sent)
    work(hurry=True)
    assert len(journal.entries("bill")) == 1


def test_a_message_that_comes_with_an_error_skips_the_hook_and_does_not_fail(client, work):
    sent = stored(client, message())

    tag = client.queue("billing", sent | {"error": "Earlier."})
    work()

    assert tag.wait(0)["error"] == "Earlier."
    assert (WorkflowRun.objects.get().status, journal.entries("bill")) == ("new", [])


@pytest.mark.parametrize(
    ("sent", "reason"),
    [
        (message(""), "has no command"),
        ({"data": "text"}, "has no command"),
        (message("refund"), "no hook for the command 'refund'"),
        (message(then="raise"), "It broke."),
    ],
)
def test_a_job_that_cannot_be_handled_fails_with_the_reason(client, desk, work, sent, reason):
    client.queue("billing", stored(client, sent), reply_queue="desk")
    work(spare=["desk"])

    run = WorkflowRun.objects.get()
    assert (run.status, run.message["data"]) == ("failed", sent["data"])
    assert reason in run.error
    assert reason in desk.dequeue()["error"]
    assert Notification.objects.count() == 1


def test_a_job_outside_any_workflow_resumes_with_the_message_that_failed(client, work, monkeypatch):
    sent = stored(client, message("refund"))
    client.queue("billing", sent)
    work()
    monkeypatch.setitem(billing.hooks(), "default", lambda received: received | {"status": "done"})

    WorkflowHandle(sent["meta"]["id"]).resume()
    work()

    assert WorkflowRun.objects.get().status == "done"


def test_a_cancelled_job_resumes_with_its_message_though_an_event_came_after_that(client, work):
    sent = stored(client, message(then="finish"))
    client.queue("billing", sent)
    handle = WorkflowHandle(sent["meta"]["id"])
    handle.send_event("go")
    handle.cancel()

    handle.resume()
    work()

    assert handle.status == "done"


@pytest.mark.parametrize("queue", ["billing", "workflow"])
def test_a_message_that_is_no_mapping_is_answered_with_an_error(client, work, queue):
    tag = client.queue(queue, [1])
    work()
    assert tag.wait(0) == {"error": "A message must be a mapping, not list."}


def test_undecodable_json_is_an_empty_message(client, desk):
    client.queue("desk", message())
    WorkerTask.objects.update(data=Now())
    assert desk.dequeue() == {}


def test_the_router_runs_a_workflow_once_and_answers_every_sender(client, desk, work):
    tags = [client.queue("workflow", message("mixed", then="park"), reply_queue="desk") for _ in range(2)]
    work(spare=["desk"])
    run = WorkflowRun.objects.get()
    assert (run.waits_for, desk.dequeue(timeout=0)) == ("go", None)

    WorkflowHandle.of(run).send_event("go")
    work(spare=["desk"])
    work(spare=["desk"], hurry=True)

    answers = [tag.wait(0) for tag in tags] + [task.data["message"] for task in WorkerTask.objects.all()]
    assert [answer["data"]["options"]["trail"] for answer in answers] == [["first", "bill", "last"]] * 4
    assert len(journal.entries("bill")) == 1


@pytest.mark.parametrize(
    ("sent", "reason"),
    [
        (message("plane"), "no workflow 'plane'. Did you mean 'plain'?"),
        (message(""), "has no command"),
        (message("plain", {"log": ["gone"]}), "has no step 'gone'"),
    ],
)
def test_the_router_keeps_and_fails_a_job_that_it_cannot_route(client, work, sent, reason):
    tag = client.queue("workflow", sent)
    work()

    run = WorkflowRun.objects.get()
    assert (run.status, run.message["data"]) == ("failed", sent["data"])
    assert reason in tag.wait(0)["error"]


@pytest.mark.parametrize(("repeat", "bills"), [(False, 1), (True, 2)])
def test_a_parked_job_is_resumed_by_hand_once(client, work, repeat, bills):
    handle = mixed.start({"order": 5, "then": "park"})
    work()

    parked = client.find_job("by_order", 5)["message"]
    assert client.lock_job(parked)
    del parked["meta"]["wait_for"], parked["data"]["options"]["then"]
    if repeat:
        parked["meta"]["log"].pop()
    client.update_job(parked)
    client.queue("workflow", parked)
    client.queue("workflow", parked)
    work()
    work(hurry=True)

    assert handle.wait(0)["trail"] == ["first", *["bill"] * bills, "last"]


def test_start_survives_its_callback_and_ends_on_stop(client, desk):
    def callback(received):
        if received["data"]["command"] == "break":
            raise ValueError("It broke.")
        desk.stop()
        return received

    tags = [client.queue("desk", stored(client, message(command))) for command in ("break", "end", "later")]

    desk.start(callback)

    assert tags[0].wait(0)["error"] == "ValueError: It broke."
    assert tags[1].wait(0)["meta"]["log"] == ["desk"]
    assert tags[2].task.status == "waiting"


@pytest.mark.once
def test_commands_errors_and_waits_are_logged_and_only_a_job_can_be_stopped(client, desk, caplog):
    def callback(received):
        desk.stop_here()
        if received["meta"].get("id"):
            received["meta"]["wait_for"] = "go"
            desk.stop()
        return received

    caplog.set_level(logging.INFO, "belfry")
    client.queue("desk", message() | {"error": "Earlier."})
    plain, job = client.queue("desk", message("graph")), client.queue("desk", stored(client, message()))

    desk.start(callback)

    assert (plain.wait(0), job.wait(0)) == (message("graph"), None)
    prefix = f"job={WorkflowRun.objects.get().key}"
    assert caplog.messages == ["ERROR: Earlier.", f"{prefix} [bill]", f"{prefix} waiting for go"]


@pytest.mark.once
def test_an_exchange_is_part_of_the_queue_s_name(client):
    client.queue("desk", message(meta={"priority": "high"}), exchange="north")
    assert WorkerTask.objects.get().queue == "north.desk.high"


def test_start_refuses_what_is_not_callable(desk, caplog):
    desk.start("callback")
    assert "not callable" in caplog.text


def test_a_second_jobqueue_cannot_displace_the_hooks_of_a_queue():
    with pytest.raises(InvalidInput, match="Another JobQueue has the hooks of 'billing'"):
        JobQueue("billing").hooks(refund=print)


def test_a_view_needs_a_function(client):
    with pytest.raises(InvalidInput, match="needs a function"):
        client.view("by_customer", "customer")


@pytest.mark.parametrize(
    ("options", "error"), [(None, None), ([1], "The message's options must be a mapping, not list.")]
)
def test_null_options_are_empty_and_others_must_be_a_mapping(client, work, options, error):
    tag = client.queue("workflow", {"data": {"command": "plain", "options": options}})
    work()
    assert tag.wait(0).get("error") == error


def test_hooks_replace_the_table(desk, monkeypatch):
    monkeypatch.setattr("tasks_app.workflows.jobqueue.messaging._hooked", {})
    desk.hooks(a=print)
    assert desk.hooks(b=repr) == desk.hooks() == {"b": repr}


def test_a_dead_receivers_message_is_delivered_again_and_its_writes_are_refused(client, desk):
    sent = stored(client, message())
    client.queue("desk", sent)
    dead = JobQueue("desk")
    dead.dequeue()
    WorkerTask.objects.update(lock_update_time=Now() - timedelta(minutes=6))

    assert desk.dequeue(timeout=30) == sent
    assert dead.job_failed(sent) is None
    dead.ack()

    assert not TaskRun.objects.exists()
    assert desk.job_done(sent)


def test_stop_hands_back_a_message_that_was_not_acknowledged(client, desk):
    client.queue("desk", message())
    desk.dequeue()
    desk.stop()
    assert desk.dequeue(timeout=30) == message()


@pytest.mark.django_db(transaction=True)
def test_the_lock_of_a_message_in_hand_is_renewed(client, desk, monkeypatch):
    monkeypatch.setattr(mailbox, "RENEW_SECONDS", 0.02)
    client.queue("desk", message())
    desk.dequeue()

    wait_until(lambda: (row := WorkerTask.objects.get()).lock_update_time > row.lock_time)
