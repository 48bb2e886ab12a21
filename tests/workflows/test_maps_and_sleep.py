from datetime import timedelta

import pytest
from django.utils import timezone

from tasks_app import Batch, Concurrency, TaskFailed, signals, testing
from tasks_app.batches import waiting
from tasks_app.models import FutureTask, TaskBatch
from tasks_app.workflows import Step, Workflow
from tests.sample import adopted
from tests.sample.batched import charge, gather, mapping
from tests.support import journal


def charged():
    return sorted(entry.customer for entry in journal.entries("charge"))


def two_steps(name, first):
    return Workflow(name, [Step(first, name="first"), gather]).start()


@pytest.mark.parametrize("celery", [False, True])
@pytest.mark.parametrize("customers", [[3, 1, 2], []])
def test_a_map_gives_its_results_in_order(work, customers, celery):
    run = mapping.start({"customers": customers, "celery": celery})
    work()
    assert run.wait(0) == {"results": [each * 10 for each in customers]}


def test_a_map_does_not_pass_on_a_repr_as_a_result(work):
    run = two_steps("models", lambda flow: flow.map(adopted.give_a_model, [{"name": "staff"}]))
    work()

    with pytest.raises(TaskFailed, match=r"was not stored\. It is not JSON"):
        run.wait(0)


def test_a_map_is_looked_at_only_once_it_is_over(work, monkeypatch):
    """A waiter that looked sooner could miss the end of the map, and sleep on."""
    seen, look = [], waiting._look
    monkeypatch.setattr(waiting, "_look", lambda batch, *how: seen.append(batch.status) or look(batch, *how))
    run = mapping.start({"customers": [1]})

    work(spare=["charges"])
    work()

    assert (run.wait(0), seen) == ({"results": [10]}, ["succeeded"])


def test_a_failed_call_fails_the_step_and_resuming_repeats_only_that(work):
    run = mapping.start({"customers": [-1, 2, 3]})
    work()
    with pytest.raises(TaskFailed, match=r"mapping\.fan_out #\d+ has 3 members: 1 failed.*Declined"):
        run.wait(0)
    run.resume()
    work()
    assert (run.status, run.run.step) == ("failed", "fan_out")
    journal.note("mended")
    run.resume()
    work()
    assert run.wait(0) == {"results": [-10, 20, 30]}
    assert (charged(), len(journal.entries("fan out"))) == ([-1, -1, -1, 2, 3], 1)


def test_cancelling_the_run_cancels_the_calls(work):
    run = mapping.start({"customers": [1, 2]})
    work(spare=["charges"])
    run.cancel()
    work()
    assert (run.status, charged()) == ("cancelled", [])
    run.resume()
    work()
    assert run.wait(0) == {"results": [10, 20]}


def test_a_map_keeps_the_limits_of_its_task(work):
    limited = charge.using(limits=[Concurrency(1, key="{customer}")], unique=True)
    run = two_steps("keyed_map", lambda flow: flow.map(limited, [{"customer": n} for n in (1, 2, 1)]))
    work()
    assert (run.wait(0), charged()) == ({"results": [10, 20, 10]}, [1, 2])


@pytest.mark.parametrize(
    ("words", "step"),
    [
        ("no argument 'client'", lambda flow: flow.map(charge, [{"customer": 1}, {"client": 2}])),
        ("list of mappings", lambda flow: flow.map(charge, {"customer": 1})),
        ("division", lambda flow: (flow.map(charge, [{"customer": 1}]), 1 / 0)),
        ("one of sleep, map", lambda flow: (flow.map(charge, [{"customer": 1}]), flow.sleep(1))),
        ("one of sleep, map", lambda flow: (flow.sleep(1), flow.wait_for("event"))),
        ("too long", lambda flow: flow.sleep(float("inf"))),
        ("no time zone", lambda flow: flow.sleep(timezone.now().replace(tzinfo=None))),
    ],
)
def test_a_step_that_fails_starts_nothing(work, words, step):
    run = two_steps("misfit", step)
    work()
    assert (words in run.run.error, TaskBatch.objects.count(), charged()) == (True, 0, [])


def test_a_step_waits_for_a_batch_of_its_own(work):
    def bill(flow):
        with Batch() as batch:
            charge.using(batch=batch, queue="charges").enqueue(1)
        flow.wait_for(batch)
        return "billed"

    run = two_steps("own_batch", bill)
    work(spare=["charges"])
    assert run.status == "pending"
    work()
    assert run.wait(0) == {"results": "billed"}


@pytest.mark.parametrize(
    "duration", ["3d", 3 * 86400, timedelta(days=3), timezone.now() + timedelta(days=3)], ids=range(4)
)
def test_sleep(db, duration):
    run = two_steps("sleeper", lambda flow: flow.sleep(duration) or "rested")
    testing.run_due()
    testing.run_due(after=timedelta(days=2))
    assert (run.status, FutureTask.objects.get().type) == ("pending", "workflow.sleeper:wait")
    testing.run_due(after=timedelta(days=1))
    assert run.wait(0) == {"results": "rested"}


def test_signals_name_the_workflow(db):
    heard = []

    def hear(sender, error, **facts):
        heard.append((sender, facts.get("status"), error))

    run = two_steps("late", lambda flow: flow.wait_for("payment", deadline=timedelta(0)))
    signals.task_failed.connect(hear)
    signals.workflow_ended.connect(hear)
    testing.run_due(allow_failures=True)
    assert set(heard) == {("late", "failed", run.run.error), ("workflow.late:wait", None, run.run.error)}
