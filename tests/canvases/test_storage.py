"""A canvas is stored once, and its tasks still get the request that Celery would give them."""

import json
import tracemalloc
from datetime import UTC, datetime, timedelta
from io import StringIO

import pytest
from celery import chain, chord, current_app, group
from django.core.management import call_command
from django.db import transaction
from django.utils import timezone

from tasks_app import Canvas, TaskHandle
from tasks_app.celery.messages import Message
from tasks_app.exceptions import WrongState
from tasks_app.models import CanvasPart, SharedSignatures, TaskCanvas, TaskRun, WorkerTask
from tests.sample.adopted import reprs
from tests.sample.canvases import alarm, look_ahead, mend, part, redirect, stumble
from tests.support import journal

pytestmark = pytest.mark.usefixtures("transactional_db")

PADDING = "." * 20_000


def links(count):
    return [part.si(label=str(number)) for number in range(count)]


def stored_characters():
    headers = sum(len(json.dumps(each)) for each in TaskRun.objects.values_list("headers", flat=True))
    return headers + sum(map(len, SharedSignatures.objects.values_list("content", flat=True)))


def large():
    return part.si(label="large", padding=PADDING)


SHAPES = {
    "a chain": lambda n: chain(links(n)),
    "two chords": lambda n: group(links(n)) | part.si(label="y") | group(links(n)) | part.si(label="z"),
    "many chords": lambda n: chain([chord(links(2), part.si(label="y")) for _ in range(n // 4)]),
    "a large body": lambda n: chord(links(n), large()),
    "chains before a large body": lambda n: chord([chain(links(2)) for _ in range(n)], large()),
    "chords before a large body": lambda n: chord([chord(links(2), links(1)[0]) for _ in range(n)], large()),
    "a large errback": lambda n: group([each.on_error(large()) for each in links(n)]),
}


# Celery 5.5 by itself takes four times as long to send a chain for each further chord in it.
MARKS = {"many chords": pytest.mark.needs("celery>=5.7")}


@pytest.mark.once
@pytest.mark.parametrize("shape", [pytest.param(shape, marks=MARKS.get(shape, ())) for shape in SHAPES])
def test_what_is_stored_grows_with_the_canvas(run_due, shape):
    result = SHAPES[shape](80).delay()
    run_due()

    canvas = Canvas.of(result)
    assert (canvas.status, canvas.counts.total()) == ("succeeded", len(journal.entries("ran")))
    assert stored_characters() < 2000 * canvas.counts.total() + 2 * len(PADDING)


@pytest.mark.once
def test_the_caller_holds_one_copy_of_a_large_body():
    members, body = links(200), part.si(label="z", padding="." * 200_000)
    chord(links(2))(body.clone())  # So that all is imported.
    tracemalloc.start()
    try:
        chord(members)(body)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()

    assert peak < 5_000_000  # A copy for each member would be 40 MB.


def test_a_task_sees_all_that_follows_it(run_due):
    chain(part.si(label="first"), look_ahead.s(), stumble.s(), look_ahead.s(), *links(30)).delay()
    run_due()
    chord([look_ahead.s(), stumble.s() | look_ahead.s()])(large())
    run_due()

    rest = [str(number) for number in reversed(range(30))]
    seen = [(each.chain, each.body) for each in journal.entries("ahead")]
    assert seen == [([*rest, None, None], None), (rest, None), *[([], large().kwargs)] * 2]
    assert SharedSignatures.objects.count() == 2


@pytest.mark.once
def test_a_task_may_change_its_chain(run_due):
    result = chain(redirect.s(), *links(30)).delay()
    run_due()

    assert result.get(timeout=0) == "changed"


@pytest.mark.once
@pytest.mark.parametrize("serializer", ["json", "pickle"])
def test_rich_arguments_survive_in_any_serializer(run_due, monkeypatch, serializer):
    monkeypatch.setattr("tasks_app.celery.serialized.accepted_content", lambda app: None)
    monkeypatch.setattr("tasks_app.celery.messages.accepted_content", lambda app: None)
    monkeypatch.setattr("kombu.serialization.registry._disabled_content_types", set())
    moment = datetime(2027, 3, 1, tzinfo=UTC)
    result = chain(reprs.si(moment).set(serializer=serializer) for _ in range(20)).delay()
    run_due()

    assert (result.get(timeout=0)[0], SharedSignatures.objects.count()) == (repr((moment,)), 1)


@pytest.mark.once
def test_the_broker_gets_the_whole_canvas():
    chain(links(30)).delay()
    *_, canvas = json.loads(Message.of_row(WorkerTask.objects.get()).whole_body(current_app))

    assert [link["kwargs"]["label"] for link in canvas["chain"]] == [str(n) for n in range(29, 0, -1)]


def test_a_canvas_is_part_of_its_caller_s_transaction():
    with transaction.atomic():
        result = chain(links(30)).delay()
        with pytest.raises(WrongState, match="would never end"):
            current_app.AsyncResult(result.id).get(timeout=5)
        transaction.set_rollback(True)

    assert [model.objects.count() for model in (TaskCanvas, CanvasPart, SharedSignatures)] == [0, 0, 0]


@pytest.mark.once
def test_a_call_with_only_an_errback_is_no_canvas(run_due):
    part.si(label="x", fragile=True).on_error(alarm.s()).delay()
    run_due()

    assert (len(journal.entries("alarm")), TaskCanvas.objects.count()) == (1, 0)


def test_a_canvas_is_purged_with_its_last_task_and_not_while_it_may_be_repaired(run_due):
    def purge():
        long_ago = timezone.now() - timedelta(days=30)
        TaskCanvas.objects.update(created_at=long_ago)
        TaskRun.objects.update(finished_at=long_ago)
        call_command("purgelogs", stdout=StringIO())

    chain(links(30)).delay()
    result = chord([part.s(label="x", fragile=True), part.s(label="a")])(part.s(label="z"))
    run_due()
    purge()
    assert (TaskCanvas.objects.get().pk, SharedSignatures.objects.count()) == (Canvas.of(result).id, 0)

    mend("x")
    TaskHandle.of(result).retry()
    run_due()
    assert current_app.AsyncResult(result.id).result == "z([x,a])"
