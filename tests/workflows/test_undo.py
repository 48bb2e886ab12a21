from contextlib import contextmanager

import pytest
from django.db import OperationalError, connection

from tasks_app import TaskCancelled, TaskFailed
from tasks_app.api import context
from tasks_app.exceptions import WrongState
from tasks_app.models import Notification, TaskBatch
from tasks_app.workflows import Step, Workflow
from tests.sample.batched import trip, undone_mapping
from tests.support import journal
from tests.support.waiting import wait_until


def did():
    return [entry.what.removesuffix(" result") for entry in journal.entries("did")]


def test_a_run_that_succeeds_undoes_nothing(work):
    run = trip.start()
    work()
    assert (run.status, did()) == ("done", ["plan", "flight", "hotel", "mail", "pay"])


def test_finished_steps_are_undone_in_reverse_and_resuming_does_them_again(work, admin_client):
    run = trip.start({"fails": ["mail"]})
    work()
    with pytest.raises(TaskFailed, match="No mail"):
        run.wait(0)
    assert (did()[4:], run.run.meta["undone"]) == (["undo hotel", "undo flight"], ["hotel", "flight"])
    assert "Undo hotel" in admin_client.get(f"/admin/tasks_app/workflowrun/{run.run.pk}/change/").text
    journal.note("mended")
    run.resume()
    work()
    assert (run.status, did()[6:]) == ("done", ["flight", "hotel", "mail", "pay"])
    assert run.options["done"] == ["plan", "flight", "hotel", "mail", "pay"]


def test_resuming_never_repeats_a_step_that_was_not_undone(work):
    run = trip.start({"fails": ["pay"]})
    work()
    assert did()[5:] == ["undo hotel", "undo flight"]
    with pytest.raises(WrongState, match="repeat the step 'mail'"):
        run.resume()
    assert run.status == "failed"


def test_a_run_with_nothing_to_undo_resumes_at_its_step(work):
    run = trip.start({"fails": ["flight"]})
    work()
    assert run.status == "failed"
    journal.note("mended")
    run.resume()
    work()
    assert did() == ["plan", "flight", "flight", "hotel", "mail", "pay"]


def test_an_undo_that_fails_is_reported_and_can_be_resumed(work):
    run = trip.start({"fails": ["mail", "undo flight result"]})
    work()
    assert did()[4:] == ["undo hotel", "undo flight", "undo flight"]
    assert run.run.error == "The undo of the step 'flight' did not succeed: ValueError: Stuck."
    first, second = Notification.objects.filter(kind="failure").order_by("id")
    assert f"step mail of run {run.id}" in first.body
    assert f"the undo of step flight of run {run.id}" in second.body
    journal.note("mended")
    run.resume()
    assert run.status == "undoing"
    work()
    assert (run.status, run.run.error, did()[7:]) == ("failed", "ValueError: No mail.", ["undo flight"])


@pytest.mark.parametrize("options", [{"waits": "hotel"}, {"waits": "hotel", "then": "go"}])
def test_a_cancelled_run_is_undone(work, options):
    run = trip.start(options)
    work()
    if "then" in options:
        run.send_event("go")  # Its next step is queued.
    assert (run.cancel(), run.status, run.cancel()) == (True, "undoing", False)
    run.send_event("go", "again")
    work()
    assert (run.status, did()[3:]) == ("cancelled", ["undo hotel", "undo flight"])


def test_a_step_whose_map_failed_is_undone(work):
    run = undone_mapping.start({"customers": [1, -2]})
    work()
    assert (run.status, did()) == ("failed", ["undo None"])


def test_an_undo_waits_for_the_calls_of_a_map_to_stop(work):
    run = undone_mapping.start({"customers": [1]})
    work(spare=["charges"])
    run.cancel()
    work()
    work(hurry=True)
    assert (run.status, did()) == ("cancelled", ["undo None"])
    assert TaskBatch.objects.get().finished_at <= run.run.finished_at


@contextmanager
def outage_in_each_task():
    """The first query that each task makes fails. Yield the types of those tasks."""
    struck = {}

    def fail_once(execute, *arguments):
        if (task := context.running.get()) and task.id not in struck:
            struck[task.id] = task.type
            raise OperationalError("The server closed the connection.")
        return execute(*arguments)

    with connection.execute_wrapper(fail_once):
        yield struck.values()


def test_an_outage_in_belfry_s_own_queries_fails_no_undo(transactional_db, work):
    run = trip.start({"fails": ["mail"]})

    with outage_in_each_task() as struck:
        work()

    assert [*struck] == ["workflow.trip.hotel:undo", "workflow.trip.flight:undo"]
    assert (run.run.error, did()[4:]) == ("ValueError: No mail.", ["undo hotel", "undo flight"])


def test_an_outage_as_a_sleep_ends_fails_no_run(transactional_db, work):
    run = Workflow("napping", [Step(lambda flow: flow.sleep(0.001), name="nap")]).start({})

    with outage_in_each_task() as struck:
        wait_until(lambda: work() or run.status != "pending")

    assert (run.status, [*struck]) == ("done", ["workflow.napping:wait"])


def test_a_running_step_is_stopped_before_anything_is_undone(cluster):
    cluster.worker()
    run = trip.start({"gate": "hotel"})
    journal.wait_for("did", 3)
    run.cancel()
    with pytest.raises(TaskCancelled):
        run.wait(30)
    assert did() == ["plan", "flight", "hotel", "undo flight"]
    assert [each.status for each in run.run.step_runs][-2:] == ["cancelled", "succeeded"]
