"""Retrying a part that failed lets the rest of its canvas finish, once, under each result backend."""

from collections import Counter

import pytest
from celery import chain, chord, current_app, group
from celery.exceptions import ChordError

from tasks_app import Batch, Canvas, TaskHandle, testing
from tasks_app.engine import control
from tasks_app.engine.settling import settle
from tasks_app.engine.tasks import outcomes, task_locks
from tasks_app.exceptions import WrongState
from tasks_app.models import (
    CanvasPart,
    Chord,
    ChordPart,
    CounterShare,
    FutureTask,
    TaskRun,
    WorkerTask,
)
from tests.sample import batched
from tests.sample.canvases import alarm, mend, part, split
from tests.support import journal

pytestmark = pytest.mark.usefixtures("transactional_db")


def sound(label, **kwargs):
    return part.s(label=label, **kwargs)


def fragile(label):
    return part.s(label=label, fragile=True)


def runs():
    return Counter(each.label for each in journal.entries("ran"))


def fresh(result):
    return current_app.AsyncResult(result.id)


def is_all_done():
    tables = WorkerTask, FutureTask, Chord, ChordPart, CounterShare
    return not any(table.objects.exists() for table in tables)


CANVASES = {
    "a link": (lambda: sound("a") | fragile("x") | sound("z"), "z(x(a))"),
    "a member": (lambda: chord([sound("a"), fragile("x"), sound("b")], sound("z")), "z([a,x,b])"),
    "a generated member": (lambda: chord((s for s in [fragile("x"), sound("a")]), sound("z")), "z([x,a])"),
    "a body": (lambda: chord([sound("a"), sound("b")], fragile("x")) | sound("z"), "z(x([a,b]))"),
    "a link of a member": (
        lambda: chord([fragile("x") | sound("a"), sound("b")], sound("y") | sound("z")),
        "z(y([a(x),b]))",
    ),
    "a member of an inner chord": (
        lambda: chord([chord([fragile("x"), sound("a")], sound("y")), sound("b")], sound("z")),
        "z([y([x,a]),b])",
    ),
    "a link before a chord": (
        lambda: fragile("x") | group(sound("a"), sound("b")) | sound("z"),
        "z([a(x),b(x)])",
    ),
    "a member of the first of two chords": (
        lambda: group(fragile("x"), sound("a")) | sound("y") | group(sound("b"), sound("c")) | sound("z"),
        "z([b(y([x,a])),c(y([x,a]))])",
    ),
    "a member of the second of two chords": (
        lambda: group(sound("a"), sound("b")) | sound("y") | group(fragile("x"), sound("c")) | sound("z"),
        "z([x(y([a,b])),c(y([a,b]))])",
    ),
    "a member with a large body": (
        lambda: chord([fragile("x") | sound("a"), sound("b")], sound("z", padding="." * 5000)),
        "z([a(x),b])",
    ),
}


# Celery 5.5 cannot fail a chord whose body is a chain: it stores the error under the id None.
MARKS = {"a link of a member": pytest.mark.needs("celery>=5.7")}


@pytest.mark.parametrize("name", [pytest.param(name, marks=MARKS.get(name, ())) for name in CANVASES])
def test_a_retry_lets_the_rest_finish_once(run_due, results, name):
    make, expected = CANVASES[name]
    result = make().delay()
    run_due()
    canvas = Canvas.of(result)
    assert (canvas.status, "z" in runs()) == ("failed", False)

    mend("x")
    TaskHandle.of(result).retry()
    assert (canvas.status, fresh(result).state) == ("running", "PENDING")
    run_due()

    assert (fresh(result).state, fresh(result).result) == ("SUCCESS", expected)
    assert {label for label, count in runs().items() if count > 1} == {"x"}
    assert (canvas.status, set(canvas.counts)) == ("succeeded", {"succeeded"})
    assert is_all_done()


def test_a_member_is_retried_while_another_has_yet_to_end(run_due, results):
    late = sound("late").set(countdown=3600)
    result = chord([fragile("x"), late])(sound("z").on_error(alarm.s()))
    run_due()
    mend("x")
    TaskHandle.of(result.parent[0]).retry()
    run_due()
    assert (fresh(result).state, runs()) == ("PENDING", {"x": 2})

    control.hasten([TaskHandle.of(result.parent[1]).id])
    run_due()
    control.hasten(FutureTask.objects.values_list("id", flat=True))  # The chord's next look.
    run_due()

    assert fresh(result).result == "z([x,late])"
    assert (runs(), journal.entries("alarm")) == ({"x": 2, "late": 1, "z": 1}, [])


def test_the_body_fails_again_until_every_member_is_mended_and_its_errback_runs_once(run_due, results):
    result = chord([fragile("x"), fragile("y"), sound("a")])(sound("z").on_error(alarm.s()))
    run_due()
    canvas = Canvas.of(result)

    for label, failures in ("x", 1), ("nothing", 1):
        mend(label)
        canvas.failures[0].retry()
        run_due()
        assert (canvas.status, len(canvas.failures)) == ("failed", failures)
        assert isinstance(fresh(result).result, ChordError)

    mend("y")
    assert canvas.resume() == 1
    run_due()
    assert fresh(result).result == "z([x,y,a])"
    assert [each.id for each in journal.entries("alarm")] == [result.id]
    assert [each.type for each in canvas.parts if each.is_errback] == [alarm.name]
    assert is_all_done()


def test_a_chord_that_replaced_a_member_is_repaired(run_due, results):
    result = chord([split.s(), sound("a")])(sound("z"))
    run_due()
    mend("right")
    TaskHandle.of(result).retry()
    run_due()

    assert fresh(result).result == "z([merged([left,right]),a])"
    assert runs() == {"left": 1, "right": 2, "merged": 1, "a": 1, "z": 1}


def test_a_lost_member_is_repaired(run_due, results):
    result = chord([sound("x"), sound("a")])(sound("z"))
    first = TaskHandle.of(result.parent[0])
    WorkerTask.objects.filter(pk=first.id).update(lock_token=1)
    settle.settle([outcomes.crashed(task_locks.read_claimed([first.id], 1)[0], "its process died", own=True)])
    run_due()
    assert fresh(result).state == "FAILURE"

    first.retry()
    run_due()
    assert fresh(result).result == "z([x,a])"


def test_a_cancelled_canvas_is_resumed(run_due, results):
    result = (sound("a") | group(sound("b").set(countdown=3600), sound("c")) | sound("z")).delay()
    run_due()
    canvas = Canvas.of(result)

    assert canvas.cancel()
    run_due()
    assert (canvas.status, canvas.cancel(), runs()) == ("cancelled", False, {"a": 1, "c": 1})

    assert canvas.resume() == 1
    run_due()
    assert (canvas.wait(0), fresh(result).result) == ("succeeded", "z([b(a),c(a)])")


def test_a_body_that_is_a_group_runs_though_celery_revoked_it(run_due, results):
    result = chord([fragile("x"), sound("a")], group(sound("y"), sound("z"))).delay()
    run_due()
    mend("x")
    Canvas.of(result).resume()
    run_due()

    assert [fresh(each).result for each in result] == ["y([x,a])", "z([x,a])"]


def test_a_result_that_is_gone_refuses_the_retry(run_due, results):
    result = chord([fragile("x"), sound("a")])(sound("z"))
    run_due()
    result.parent[1].forget()

    for repair in TaskHandle.of(result).retry, Canvas.of(result).resume:
        with pytest.raises(WrongState, match=rf"needs the result of .*{result.parent[1].id}"):
            repair()
    assert (is_all_done(), fresh(result).state) == (True, "FAILURE")


def test_an_immutable_body_needs_no_result(run_due, results):
    result = chord([fragile("x"), sound("a")])(part.si(label="z"))
    run_due()
    result.parent[1].forget()
    mend("x")
    Canvas.of(result).resume()
    run_due()

    assert fresh(result).result == "z"


@pytest.mark.once
def test_results_that_are_ignored_or_nested_reach_the_body(run_due):
    def send(first):
        members = [sound("a").set(ignore_result=first.kwargs["label"] == "x"), first]
        if first.kwargs["label"] != "x":
            members.append(sound("b") | group(sound("c"), sound("d")))
        return chord(members)(sound("z"))

    ignoring, nested, unbroken = send(fragile("x")), send(fragile("y")), send(sound("y"))
    run_due()
    for result, label in (ignoring, "x"), (nested, "y"):
        mend(label)
        Canvas.of(result).resume()
    run_due()

    assert fresh(ignoring).result == "z([a,x])"
    assert fresh(nested).result == fresh(unbroken).result == "z([a,y,[c(b),d(b)]])"


@pytest.mark.once
def test_a_member_that_went_to_the_broker_refuses_the_retry(run_due, backend):
    result = chord([fragile("x"), sound("a").set(durable=False)])(sound("z"))
    run_due()
    backend.empty_broker()

    with pytest.raises(WrongState, match=f"{result.parent[1].id}. went to the broker"):
        TaskHandle.of(result.parent[0]).retry()
    assert not WorkerTask.objects.exists()


@pytest.mark.once
def test_a_chord_that_is_not_wholly_on_record_refuses_the_retry(run_due):
    result = chord([fragile("x"), sound("a")])(sound("z"))
    run_due()
    CanvasPart.objects.filter(external_id=result.parent.id).delete()  # As if its caller had died midway.

    with pytest.raises(WrongState, match="not all its members are on record"):
        TaskHandle.of(result).retry()


@pytest.mark.once
def test_many_members_are_retried_together(run_due):
    result = chord([fragile("x") for _ in range(30)])(part.si(label="z"))
    run_due()
    mend("x")

    answers = control.retry_many(TaskRun.objects.filter(status="failed").values_list("id", flat=True))
    assert (len(answers), FutureTask.objects.count()) == (30, 1)
    run_due()
    assert (fresh(result).result, runs()) == ("z", {"x": 60, "z": 1})


@pytest.mark.once
def test_a_canvas_in_a_batch_is_repaired_through_the_batch(run_due):
    with Batch() as batch:
        result = chain(fragile("x").set(batch=batch.id), sound("z")).delay()
    run_due()
    mend("x")
    batch.retry_failed()
    run_due()

    assert (batch.status, Canvas.of(result).status, fresh(result).result) == (
        "succeeded",
        "succeeded",
        "z(x)",
    )


@pytest.mark.parametrize("is_given_to_all", [False, True])
def test_a_batch_waits_for_the_body_of_a_chord(run_due, results, is_given_to_all):
    with Batch(on_finish=batched.finished) as batch:
        if is_given_to_all:
            chord([sound("a"), sound("b")], fragile("z")).apply_async(batch=batch)
        else:
            chord([sound(label).set(batch=batch.id) for label in "ab"], fragile("z")).delay()
    run_due()

    assert [entry.counts for entry in journal.entries("finished")] == [[3, 2, 1, 0]]


@pytest.mark.once
def test_a_batch_ends_with_a_chord_that_has_failed_and_waits_for_its_repair(run_due):
    with Batch(on_success=batched.succeeded) as batch:
        chord([fragile("x"), sound("a")], fragile("z")).apply_async(batch=batch)
    run_due()
    assert batch.status == "failed"

    mend("x")
    batch.retry_failed()
    testing.advance("1m", allow_failures=True)

    assert (batch.counts, journal.entries("succeeded")) == ((3, 2, 1, 0), [])


@pytest.mark.once
def test_a_frozen_canvas_that_is_sent_again_is_another_canvas(run_due):
    signature = chord([fragile("x"), sound("a")], sound("z"))
    signature.freeze()
    mend("x")
    first = Canvas.of(signature.delay())
    run_due()
    journal.clear()
    result = signature.delay()
    run_due()
    mend("x")
    Canvas.of(result).resume()
    run_due()

    assert Canvas.of(result) != first
    assert runs() == {"x": 2, "a": 1, "z": 1}
