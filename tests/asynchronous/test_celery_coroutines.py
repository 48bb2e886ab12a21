"""`async def` under `@shared_task`."""

import asyncio

import pytest
from asgiref.sync import async_to_sync, sync_to_async
from celery import chord, current_app
from celery.exceptions import SoftTimeLimitExceeded
from django.contrib.auth.models import Group

from tasks_app import TaskHandle
from tasks_app.core.progress import Progress
from tasks_app.models import TaskRun, WorkerTask
from tasks_app.testing import run_due
from tests.sample import awaited
from tests.support import journal
from tests.support.waiting import wait_until

HOOKED = {"before a", "body a A fr", "success a True", "before b", "body b B fr", "failure b True"}


def groups():
    return set(Group.objects.values_list("name", flat=True))


def test_twenty_run_at_once_each_with_its_own_request_and_retry(cluster):
    results = [awaited.meet.delay(label) for label in range(25)]
    cluster.worker(concurrency=1)
    assert {entry.thread for entry in journal.wait_for("met", 20)} == {"belfry-event-loop"}
    assert WorkerTask.objects.filter(lock_token__isnull=False).count() == 20
    journal.open_gate("all")

    for label, result in enumerate(results):
        assert result.get(timeout=60) == [[result.id, label, result.id]] * 3
    tries = sorted((entry.label, entry.retries) for entry in journal.entries("met"))
    assert tries == [(label, retries) for label in range(25) for retries in (0, 1)]


def test_per_process_lets_more_run_and_they_take_no_thread_each(cluster):
    results = [awaited.crowd.delay() for _ in range(60)]
    cluster.worker(concurrency=1)
    assert max(entry.threads for entry in journal.wait_for("crowd", 60)) < 25
    journal.open_gate("all")
    assert [result.get(timeout=60) for result in results] == [None] * 60


@pytest.mark.parametrize("options", [{}, {"per_process": 1}, {"durable": False}], ids=str)
def test_on_a_worker_it_has_hooks_signals_retries_and_a_soft_limit(cluster, options):
    def call(task, *args):
        return task.apply_async(args, **options)

    cluster.worker(concurrency=1)
    results = [call(awaited.hooked, "a"), call(awaited.hooked, "b", True), call(awaited.flaky, 2)]
    cleaned_up, overrun = call(awaited.dawdle, True), call(awaited.dawdle, False)

    assert [str(result.get(timeout=60, propagate=False)) for result in results] == ["None", "b", "2"]
    assert cleaned_up.get(timeout=60) == "cleaned up"
    assert type(overrun.get(timeout=60, propagate=False)) is SoftTimeLimitExceeded
    assert len(journal.entries("child ended")) == 2
    assert sorted(entry.state for entry in journal.wait_for("postrun", 2)) == ["FAILURE", "SUCCESS"]
    assert groups() == HOOKED
    assert TaskRun.objects.exists() == ("durable" not in options)


@pytest.mark.parametrize("pool", ["solo", "threads"])
def test_other_pools_await_it_too(cluster, pool):
    cluster.worker(args=[f"--pool={pool}"])
    results = [awaited.flaky.apply_async([1], durable=durable) for durable in (True, False)]
    assert [result.get(timeout=60) for result in results] == [1, 1]


def test_a_time_limit_and_a_revocation_stop_one_and_leave_the_others(cluster):
    bystander = awaited.crowd.delay()
    limited, revoked = awaited.hang.apply_async(time_limit=1), awaited.hang.delay()
    cluster.worker(concurrency=1)
    journal.wait_for("hanging", 2)
    revoked.revoke(terminate=True)

    wait_until(lambda: (limited.state, revoked.state) == ("FAILURE", "REVOKED"))
    journal.open_gate("all")
    assert bystander.get(timeout=60) is None
    assert len(journal.entries("stopped")) == 2
    assert len({entry.pid for entry in journal.entries()}) == len(journal.entries("crowd")) == 1


@pytest.mark.once
def test_an_asyncio_task_that_outlives_its_call_does_not_see_the_next_one_s_request(cluster):
    cluster.worker(concurrency=1)
    seen = [awaited.leave_behind.apply_async(durable=False).get(timeout=60) for _ in range(2)]
    assert seen == [None, [None]]


def test_a_canvas_of_coroutines(cluster):
    cluster.worker(concurrency=1)
    canvas = chord([awaited.add.s(n, 1) for n in range(30)], awaited.total.s()) | awaited.hand_over.s(100)
    assert canvas.delay().get(timeout=60) == 565


@pytest.mark.once
def test_an_eager_call_is_awaited(db):
    assert awaited.flaky.apply([2]).get() == 2
    assert isinstance(awaited.flaky.apply([3]).result, KeyError)
    assert awaited.countdown.apply([3]).get() == [3, 2, 1]
    awaited.hooked.apply(["a"])
    awaited.hooked.apply(["b", True])
    assert groups() == HOOKED


@pytest.mark.once
def test_an_eager_call_is_awaited_in_async_code_and_a_direct_one_is_a_coroutine(monkeypatch):
    async def calls():
        return (
            awaited.add.delay(1, 2).get(),
            await (await awaited.add.adelay(3, 4)).aget(),
            await awaited.add(5, 6),
        )

    current_app.conf.get("task_always_eager")
    for name in "task_always_eager", "CELERY_TASK_ALWAYS_EAGER":
        monkeypatch.setitem(current_app.conf.changes, name, True)
    assert asyncio.run(calls()) == (3, 7, 11)


@pytest.mark.once
def test_an_eager_call_needs_no_worker_code(cluster):
    code = """import scheduler_project.setup
from tasks_app.celery.running import coroutines
from tests.sample import awaited
coroutines.await_on_event_loop = None
print(awaited.flaky.apply([1]).get())"""
    ran = cluster.python(code)
    assert ran.stdout == "1\n", ran.stderr


@pytest.mark.once
@pytest.mark.parametrize("name", awaited.WRAPPED)
def test_a_base_class_or_a_decorator_may_run_it_or_pass_it_on(db, name):
    task = awaited.WRAPPED[name]
    result = task.delay()
    assert [run.status for run in run_due()] == ["failed", "succeeded"]
    assert result.get(timeout=1) == "lucky"

    journal.clear()
    assert task.apply().get() == "lucky"


@pytest.mark.once
def test_belfrys_own_options_and_errors_hold(db):
    results = [awaited.flaky.delay(0, True), awaited.write_then_fail.delay("lost"), awaited.generator.delay()]
    run_due(allow_failures=True)
    errors = [TaskHandle.of(result).run.error for result in results]

    assert [result.state for result in results] == ["FAILURE"] * 3
    assert [words in error for words, error in zip(["No use", "lost", "yields"], errors, strict=True)] == [
        True
    ] * 3
    assert groups() == set()


@pytest.mark.once
def test_an_async_test_can_run_it(db):
    async def test():
        result = await awaited.hooked.adelay("a")
        await sync_to_async(run_due)()
        return await result.asuccessful()

    assert async_to_sync(test)()
    assert "body a A fr" in groups()


@pytest.mark.once
@pytest.mark.parametrize(
    ("state", "meta", "progress", "output"),
    [
        ("PROGRESS", {"current": 3, "total": 10}, Progress(3, 10), None),
        ("PROGRESS", {"done": 3, "status": "Reading"}, Progress(3), "Reading"),
        ("PROGRESS", {"percent": 12.5}, Progress(12.5, 100), None),
        ("PROGRESS", {"current": -1, "total": "many"}, None, None),
        ("UPLOADING", None, None, "UPLOADING"),
        ("PROGRESS", "Nearly there", None, "Nearly there"),
    ],
)
def test_update_state_is_progress(db, state, meta, progress, output):
    handle = TaskHandle.of(awaited.report.delay(state, meta))
    run_due()
    assert (handle.progress, handle.run.output) == (progress, output)
