"""A repair, a cancel or a purge that meets something else."""

from datetime import timedelta
from io import StringIO

import pytest
from celery import chain, chord, group
from django.core.management import call_command
from django.utils import timezone

from tasks_app import Batch, Canvas, TaskHandle
from tasks_app.celery.controlling import revocations
from tasks_app.celery.running.endings import tell_celery
from tasks_app.engine import control
from tasks_app.exceptions import WrongState
from tasks_app.models import FutureTask, TaskCanvas, TaskRun, WorkerTask
from tasks_app.worker import inline
from tests.canvases.test_repair import fragile, fresh, runs, sound
from tests.sample.adopted import reindex
from tests.sample.canvases import alarm, mend, part
from tests.support import journal

pytestmark = pytest.mark.usefixtures("transactional_db")


def age_history():
    long_ago = timezone.now() - timedelta(days=30)
    TaskCanvas.objects.update(created_at=long_ago)
    TaskRun.objects.update(finished_at=long_ago)


def purge():
    call_command("purgelogs", stdout=StringIO())


def test_a_resume_overtakes_the_news_of_the_cancel(run_due, results):
    result = chord([sound("a"), sound("b")])(sound("z").on_error(alarm.s()))
    canvas = Canvas.of(result)
    canvas.cancel()
    assert canvas.resume() == 2
    news = WorkerTask.objects.get(type=tell_celery.type)
    WorkerTask.objects.exclude(pk=news.pk).update(lock_token=1)  # Other workers have them.
    run_due()
    assert {fresh(each).state for each in (*result.parent, result)} == {"PENDING"}

    WorkerTask.objects.update(lock_token=None)
    run_due()
    assert (fresh(result).result, journal.entries("alarm")) == ("z([a,b])", [])


def test_a_resume_that_is_refused_leaves_every_failure_on_view(run_due, results):
    result = (sound("a") | group(fragile("x"), chord([fragile("y"), sound("b")], sound("z")))).delay()
    run_due()
    canvas = Canvas.of(result)
    fresh(next(each for each in canvas.parts if each.chord and each.state == "succeeded")).forget()

    with pytest.raises(WrongState, match="needs the result"):
        canvas.resume()
    assert [each.async_result.state for each in canvas.failures] == ["FAILURE"] * 2


@pytest.mark.once
def test_a_cancel_stops_a_part_that_is_retried_meanwhile(run_due, monkeypatch):
    canvas = Canvas.of(chord([fragile("x"), sound("late").set(countdown=3600)])(sound("z")))
    run_due()
    revoke = revocations.revoke

    def revoke_after_a_resume(*args, **kwargs):
        monkeypatch.undo()
        canvas.resume()
        return revoke(*args, **kwargs)

    monkeypatch.setattr(revocations, "revoke", revoke_after_a_resume)
    assert canvas.cancel()
    run_due()
    assert (canvas.status, runs()) == ("cancelled", {"x": 1})


@pytest.mark.once
@pytest.mark.parametrize("later", [sound("b").set(durable=False), part.app.signature("of.another.service")])
def test_a_member_that_would_go_to_the_broker_refuses_the_retry(run_due, later):
    result = chord([fragile("x") | later.clone(), sound("a")])(sound("z"))
    run_due()

    with pytest.raises(WrongState, match="would go to the broker"):
        TaskHandle.of(result).retry()


@pytest.mark.once
def test_canvases_that_end_in_the_same_id_are_told_apart(run_due):
    def send(first):
        return Canvas.of(chord([first, sound("a")], sound("z").set(task_id="nightly")).delay())

    broken = send(fragile("x"))
    run_due()
    whole = send(sound("b"))
    run_due()
    assert (broken.counts["unsent"], whole.status) == (1, "succeeded")

    mend("x")
    broken.resume()
    run_due()
    assert (broken.status, runs()["z"]) == ("succeeded", 2)

    age_history()
    latest = send(sound("c"))
    run_due()
    purge()
    # A failure is kept for longer, and its canvas with it.
    assert {*TaskCanvas.objects.values_list("pk", flat=True)} == {broken.id, latest.id}


@pytest.mark.once
def test_a_purge_leaves_what_a_canvas_in_a_batch_needs(run_due):
    with Batch() as batch:
        result = (sound("first").set(batch=batch.id) | group(fragile("x"), sound("a")) | sound("z")).delay()
    run_due()
    age_history()
    purge()
    mend("x")
    batch.retry_failed()
    run_due()
    control.hasten(FutureTask.objects.values_list("id", flat=True))  # The chord's next look.
    run_due()

    assert fresh(result).result == "z([x(first),a(first)])"
    age_history()
    purge()
    assert [*TaskRun.objects.values_list("status", flat=True)] == ["failed"]


@pytest.mark.once
def test_a_canvas_whose_part_was_absorbed_is_running_until_it_has_gone_on(run_due, monkeypatch):
    reindex.delay(1, 1)
    canvas = Canvas.of(chain(reindex.si(1, 2), sound("z")).delay())
    with monkeypatch.context() as patch:
        patch.setattr("tasks_app.celery.running.endings.served_queue", lambda *_: "slow")
        inline.run_due(lambda queue: queue != "slow")
    assert (canvas.counts, canvas.status) == ({"succeeded": 1, "unsent": 1}, "running")

    run_due()
    assert canvas.status == "succeeded"


@pytest.mark.once
def test_a_process_that_has_done_nothing_else_repairs_too(cluster, run_due):
    result = chord([fragile("x"), sound("a")])(sound("z"))
    run_due()
    mend("x")
    retry = f"tasks_app.TaskHandle({TaskHandle.of(result).id}).retry()"
    assert cluster.python(f"import scheduler_project.setup, tasks_app; {retry}").returncode == 0
    run_due()

    assert fresh(result).result == "z([x,a])"
