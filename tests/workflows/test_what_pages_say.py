"""What the admin and the API say of a run, and what they ask before they act on it."""

import re

import pytest
from cryptography.fernet import Fernet
from django.db.models import Q

from tasks_app.models import FutureTask, Notification, WorkflowRun
from tasks_app.operations.monitoring import task_facts
from tasks_app.operations.reading import paging
from tasks_app.workflows import Step, Workflow, WorkflowHandle
from tasks_app.workflows.running import restarting
from tests.sample import functions
from tests.sample.batched import do, trip, undo, undone_mapping
from tests.sample.flows import patient, plain
from tests.support import journal
from tests.support.pages import act, confirm, read

STARTS = {
    "list": {
        "undone": lambda: trip.start({"fails": ["mail"]}),
        "stuck": lambda: trip.start({"fails": ["mail", "undo flight result"]}),
        "past mail": lambda: trip.start({"fails": ["pay"], "password": "hunter2"}),
    },
    "function": {
        "undone": lambda: functions.journey.start({"stops": ["flight", "hotel"]}),
        "stuck": lambda: functions.journey.start({"stops": ["stuck", "hotel"]}),
        "past mail": lambda: functions.journey.start({"stops": ["flight", "mail"]}),
    },
}


def page_of(client, handle):
    return read(client, f"workflowrun/{handle.run.pk}/change/")


def buttons(page):
    return re.findall(r'name="action" value="(\w+)"', page)


def badges(html):
    return re.findall(r'class="badge \w+">([^<]*)', html)


def did():
    return [entry.what for entry in journal.entries("did")]


@pytest.mark.parametrize("starts", STARTS.values(), ids=STARTS)
def test_a_run_whose_undo_failed_differs_from_one_that_is_undone(work, admin_client, starts):
    undone, stuck = starts["undone"](), starts["stuck"]()
    work()

    assert badges(read(admin_client, "workflowrun/")) == ["failed", "undo failed", "failed", "undone"]
    assert "It has been undone: " in page_of(admin_client, undone)
    assert "It is not wholly undone" in page_of(admin_client, stuck)
    assert "It has been undone" not in page_of(admin_client, stuck)
    assert "Resumed “" in act(admin_client, "workflowrun", "resume", stuck.run)  # It repeats nothing.


@pytest.mark.parametrize("starts", STARTS.values(), ids=STARTS)
def test_resume_asks_before_it_repeats_steps(work, admin_client, starts):
    run = starts["undone"]()
    work()

    question = act(admin_client, "workflowrun", "resume", run.run)

    assert re.search("runs again from the step “(flight|act)”", question)
    assert run.status == "failed"
    confirm(admin_client, question)
    assert run.status == "pending"


@pytest.mark.parametrize("starts", STARTS.values(), ids=STARTS)
def test_a_run_that_can_never_resume_is_started_again_once(work, admin_client, starts):
    run, resumable = starts["past mail"](), starts["undone"]()
    work()
    page = page_of(admin_client, run)
    assert "It cannot be resumed: that would repeat the step" in page
    assert (buttons(page), buttons(page_of(admin_client, resumable))) == (["start_again"], ["resume"])

    journal.note("mended")
    answer = confirm(admin_client, act(admin_client, "workflowrun", "start_again", run.run, resumable.run))
    work()

    assert "it can be resumed instead" in answer
    successor = WorkflowHandle.of(restarting.successor_of(run.run))
    assert (run.status, successor.status, did()[-1]) == ("failed", "done", "pay")
    assert successor.options in (
        {"stops": ["flight", "mail"]},
        {"fails": ["pay"], "password": "hunter2", "done": ["plan", "flight", "hotel", "mail", "pay"]},
    )
    assert f">run {successor.id[:12]}</a>" in page_of(admin_client, run)
    assert "started again already" in act(admin_client, "workflowrun", "start_again", run.run, confirmed="")
    assert WorkflowRun.objects.count() == 3


def second_time_lucky(flow):
    journal.note("tried", password=flow.options["password"])
    if len(journal.entries("tried")) == 1:
        raise ValueError("Not yet.")


def test_starting_again_gives_the_secrets_that_only_the_last_attempt_has(work, admin_client):
    first = Step(second_time_lucky, attempts=2, backoff=0, undo=undo)
    retried = Workflow("retried first", [first, Step(do("mail"), name="mail"), Step(do("pay"), name="pay")])
    run = retried.start({"fails": ["pay"], "password": "hunter2"})
    work()

    act(admin_client, "workflowrun", "start_again", run.run, confirmed="")
    work()

    assert [entry.password for entry in journal.entries("tried")] == ["hunter2"] * 3


def test_an_undo_shows_no_result_of_its_step(work, admin_client):
    run = trip.start({"fails": ["mail"]})
    work()

    cards = dict(re.findall(r"<h2>([^<]*)</h2>(.*?)</li>", page_of(admin_client, run), re.DOTALL))

    assert "hotel result" in cards["hotel"]
    assert "result" not in (cards["Undo hotel"] + cards["Undo flight"]).lower()


def test_only_a_run_that_waits_for_its_batch_says_so(work, admin_client):
    run = undone_mapping.start({"customers": [1, -1]})
    work(spare=["charges"])
    assert "its batch</a> has succeeded" in page_of(admin_client, run)
    assert badges(read(admin_client, "futuretask/")) == ["waiting for its batch"]

    work()
    work(hurry=True)

    assert run.status == "failed"
    assert "It goes on" not in page_of(admin_client, run)


def test_waiting_for_children_is_no_retry(work, admin_client):
    run = functions.parent.start({"customers": [0]})
    for _ in range(5):
        work(hurry=True)

    def listed(status):
        return paging.ids([*task_facts.sources(status, Q())], None, 10)[0]

    assert "waiting for its batch" in page_of(admin_client, run)
    assert sorted(badges(read(admin_client, "futuretask/"))) == [
        "waiting for its batch",
        "waiting for its run",
    ]
    assert (listed("retrying"), len(listed("scheduled"))) == ([], 2)


def test_attempts_are_numbered_on_after_a_resume(work, admin_client):
    run = plain.start({"failures": 2})
    work()
    run.resume()
    work()

    assert re.findall(r"Attempt (\d)", page_of(admin_client, run)) == [*"11231"]


def test_a_failed_attempt_at_a_functions_step_is_a_failure(deploy, work):
    def trial(flow):
        flow.run(Step(functions.act, attempts=2, backoff=0), "pay", fails=True)

    run = deploy(trial).start()
    work()

    assert [each.status for each in run.run.step_runs] == ["failed", "failed"]
    assert Notification.objects.filter(kind="failure").count() == 1


def test_cancelling_a_timer_says_that_it_cancels_the_run(work, admin_client):
    run = patient.start({"seconds": 3600})
    work()

    question = act(admin_client, "futuretask", "cancel", FutureTask.objects.get())

    assert "It cancels the whole run" in question
    assert "and with the timer its workflow run" in confirm(admin_client, question)
    assert run.status == "cancelled"


def test_a_run_shows_its_key_but_no_secret_in_it(work, admin_client):
    run = plain.start({"failures": 2}, key="<i>order 77")
    secret = plain.start({"token": "hunter2!"}, key="for hunter2!")
    work()

    assert "&lt;i&gt;order 77" in admin_client.get("/admin/tasks_app/workflowrun/?q=order").text
    assert "<dt>Key</dt><dd><i>order 77</dd>" in page_of(admin_client, run)
    assert "(key <i>order 77)" in Notification.objects.get(kind="failure").body
    assert secret.run.given_key == "for ********"
    assert plain.get("for hunter2!") == secret


def test_the_key_of_an_encrypted_run_is_not_stored_and_it_starts_again(work, admin_client, settings):
    settings.SCHEDULER_ENCRYPTION_KEYS = [Fernet.generate_key().decode()]
    run = trip.start({"fails": ["pay"]}, key="patient 77", encrypt=True)
    work()

    page = page_of(admin_client, run)
    assert (run.run.given_key, "patient 77" in page, "<h2>Undo hotel</h2>" in page) == (None, False, True)
    act(admin_client, "workflowrun", "start_again", run.run, confirmed="")
    successor = WorkflowHandle.of(restarting.successor_of(run.run))
    assert (successor.options, "pay" in str(successor.run.message)) == ({"fails": ["pay"]}, False)
