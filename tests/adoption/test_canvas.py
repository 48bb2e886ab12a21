"""Chains, groups and chords, under Belfry's result backend and under the project's own."""

import pytest
from celery import chord, current_app, group
from celery.backends.cache import CacheBackend
from celery.exceptions import ChordError
from celery.result import GroupResult
from celery.signals import task_prerun

from tasks_app import TaskHandle, testing
from tasks_app.batches import counters
from tasks_app.celery.calling import groups
from tasks_app.celery.running import endings
from tasks_app.engine.settling import settle
from tasks_app.engine.tasks import outcomes, task_locks
from tasks_app.models import ArmedCounter, Chord, ChordPart, CounterShare, TaskRun, WorkerTask
from tests.sample import adopted
from tests.sample.adopted import divide, plus, total
from tests.support import journal

pytestmark = pytest.mark.usefixtures("transactional_db")


@pytest.mark.parametrize(
    ("canvas", "expected"),
    [
        (lambda: plus.s(1, 2) | plus.s(3) | plus.s(4), 10),
        (lambda: group([plus.s(number, 1) for number in range(7)]), [1, 2, 3, 4, 5, 6, 7]),
        (lambda: chord([plus.s(number, 1) for number in range(7)], total.s()), 28),
        (lambda: chord((plus.s(number, 1) for number in range(7)), total.s()) | plus.s(2), 30),
        (lambda: chord([plus.s(1, 1) | plus.s(1), chord([plus.s(2, 2)], total.s())], total.s()), 7),
        (lambda: chord([plus.s(1, 1).set(ignore_result=True), adopted.recruit.s()], total.s()), 44),
        (lambda: chord([adopted.fan_out.s(3), adopted.count_down.si(1) | plus.si(1, 1)], total.s()), 8),
        (lambda: plus.s(1, 1) | group(plus.s(number) for number in range(3)), [2, 3, 4]),
        (lambda: plus.s(1, 1) | chord((plus.s(number) for number in range(3)), total.s()), 9),
        (lambda: chord([plus.s(1, 1)], total.s() | group(plus.s(number) for number in range(2))), [2, 3]),
        (lambda: plus.starmap([(1, 2), (3, 4)]), [3, 7]),
        (lambda: plus.chunks([(1, 2), (3, 4), (5, 6)], 2), [[3, 7], [11]]),
    ],
)
def test_a_canvas_runs_from_the_database_and_leaves_nothing_behind(run_due, monkeypatch, canvas, expected):
    monkeypatch.setattr(groups, "GROUP_ROWS", 2)
    result = canvas().delay()
    run_due()

    assert result.get(timeout=0) == expected
    assert [model.objects.count() for model in (Chord, ChordPart, CounterShare, ArmedCounter)] == [0] * 4


@pytest.mark.once
def test_a_failure_reaches_the_errbacks_and_the_rest_of_the_canvas(run_due):
    errbacks = [adopted.note_error.s(), adopted.note_failed_id.s()]
    chained = (divide.s(1, 0).set(link_error=errbacks) | plus.s(1)).delay()
    body = chord([plus.s(1, 1), divide.s(1, 0)])(total.s().on_error(adopted.note_error.s()))
    run_due()

    with pytest.raises(ZeroDivisionError):
        chained.get(timeout=0, follow_parents=False)
    with pytest.raises(ChordError, match="raised ZeroDivisionError"):
        body.get(timeout=0, follow_parents=False)
    assert [(each.id, each.error) for each in journal.entries("errback")] == [
        (chained.parent.id, "ZeroDivisionError"),
        (body.id, "ChordError"),
    ]
    assert [each.id for each in journal.entries("errback task")] == [chained.parent.id]


@pytest.mark.once
def test_the_errback_of_a_lost_call_is_sent_once_though_celery_is_told_twice(monkeypatch):
    class Crash(BaseException):
        pass

    def tell_and_crash(run):
        tell(run)
        raise Crash

    tell = endings._tell
    lost = plus.s(1, 1).on_error(adopted.note_failed_id.s()).delay()
    WorkerTask.objects.update(lock_token=1)
    [held] = task_locks.read_claimed([WorkerTask.objects.get().pk], 1)
    settle.settle([outcomes.crashed(held, "its process died", own=True)])
    with monkeypatch.context() as patch:
        patch.setattr(endings, "_tell", tell_and_crash)
        with pytest.raises(Crash):
            endings.tell_celery([TaskRun.objects.get().pk])

    testing.run_due()

    assert [each.id for each in journal.entries("errback task")] == [lost.id]


@pytest.mark.once
def test_a_cancelled_member_fails_its_chord(run_due):
    body = chord([plus.s(1, 1), plus.s(2, 2)])(total.s())
    TaskHandle.of(body.parent[1]).cancel()
    run_due()

    with pytest.raises(ChordError, match="TaskRevokedError"):
        body.get(timeout=0, follow_parents=False)


@pytest.mark.once
def test_a_member_that_is_retried_by_hand_counts_once(run_due):
    body = chord([divide.s(1, 0), plus.s(1, 1).set(countdown=3600)])(total.s())
    run_due()
    TaskHandle.of(body.parent[0]).retry()
    run_due()

    assert (body.state, counters.counts([f"chord:{body.parent.id}"])[0].pending) == ("PENDING", 1)


@pytest.mark.once
def test_a_group_can_be_saved_and_restored(run_due):
    members = group(plus.s(1, 1), plus.s(2, 2)).delay()
    members.save()
    run_due()

    assert GroupResult.restore(members.id).get(timeout=0) == [2, 4]
    members.delete()
    assert GroupResult.restore(members.id) is None


@pytest.fixture
def waiting_at_settlement(monkeypatch):
    """How many tasks there were each time that some were about to be settled."""
    counts, record = [], settle.record_and_remove
    monkeypatch.setattr(
        settle, "record_and_remove", lambda *args: counts.append(WorkerTask.objects.count()) or record(*args)
    )
    return counts


@pytest.mark.once
def test_a_link_is_stored_with_the_ending_and_a_call_in_the_body_at_once(run_due, waiting_at_settlement):
    (plus.s(1, 2) | plus.s(3)).delay()
    run_due()
    assert waiting_at_settlement == [1, 1]

    result = adopted.call_and_look.delay()
    run_due()
    assert result.get(timeout=0) == "waiting"


@pytest.mark.once
def test_another_backend_hears_of_a_success_after_its_link_is_stored_once(run_due, monkeypatch):
    seen = []

    class Noting(CacheBackend):
        def _store_result(self, task_id, *args, **kwargs):
            seen.append(WorkerTask.objects.count())
            return super()._store_result(task_id, *args, **kwargs)

    backend = Noting(current_app._get_current_object(), backend="memory")
    monkeypatch.setattr(plus, "_backend", backend)
    result = (plus.s(1, 2) | plus.s(3)).delay()
    run_due()
    assert (seen, result.get(timeout=1)) == ([2, 1], 6)

    TaskRun.objects.filter(external_id=result.parent.id).update(status="lost")
    TaskHandle.of(result.parent).retry()
    run_due()
    assert TaskRun.objects.filter(external_id=result.id).count() == 1


def test_another_backend_hears_of_no_success_from_a_task_that_was_rescued(monkeypatch):
    def rescue(**_):
        row = WorkerTask.objects.get()
        [task] = task_locks.read_claimed([row.pk], row.lock_token)
        settle.settle([outcomes.crashed(task, "its worker fell silent", own=False)])

    backend = CacheBackend(current_app._get_current_object(), backend="memory")
    monkeypatch.setattr(plus, "_backend", backend)
    first = (plus.s(1, 2) | plus.s(3)).delay().parent
    task_prerun.connect(rescue, sender=plus._get_current_object())
    try:
        testing.run_due(allow_failures=True)
    finally:
        task_prerun.disconnect(rescue, sender=plus._get_current_object())

    assert backend.get_state(first.id) == "FAILURE"
    assert TaskRun.objects.get(type=plus.name).status == "lost"


@pytest.mark.once
@pytest.mark.needs("celery>=5.7")  # Before, Celery gave the body the parent of the chord.
def test_a_chord_s_body_descends_from_its_last_member(run_due):
    first = plus.s(1, 1)
    body = (first | chord([plus.s(1), plus.s(2)], total.s())).delay()
    run_due()

    headers = TaskHandle.of(body).run.headers["celery"]["headers"]
    assert (headers["root_id"], headers["parent_id"]) == (body.parent.parent.id, body.parent[1].id)
