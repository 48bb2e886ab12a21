"""Starting and following work from async code."""

import asyncio
import sys
import threading
from contextlib import nullcontext

import pytest
from asgiref.sync import ThreadSensitiveContext, async_to_sync, sync_to_async
from celery import current_app, exceptions, group
from django.contrib.auth.models import Group
from django.db import ProgrammingError, connection, connections

from tasks_app import Batch, TaskCancelled, TaskFailed, TaskHandle, WaitTimeout
from tasks_app.celery.canvases.handle import Canvas
from tasks_app.core.progress import Progress
from tasks_app.engine import watching
from tasks_app.exceptions import NotFound, WrongState
from tasks_app.models import CeleryResult, TaskBatch, WorkerTask
from tasks_app.testing import run_due
from tasks_app.workflows.handle import WorkflowHandle
from tests.sample import adopted, awaited, basics
from tests.support import journal
from tests.support.servers import PgBouncer
from tests.support.waiting import wait_until, wait_while


def run(test):
    """As Django runs an async test: its synchronous calls are made on this thread."""
    return async_to_sync(test)()


async def work():
    await sync_to_async(run_due)(allow_failures=True)


async def until(condition):
    await asyncio.to_thread(wait_until, condition)


def waiters():
    return sum(map(len, [*watching._watcher._waiters.values()]))


def is_watching():
    return any(thread.name == "belfry-waiters" for thread in threading.enumerate())


async def next_with(updates, **wanted):
    async with asyncio.timeout(60):
        async for update in updates:
            if all(getattr(update, name) == value for name, value in wanted.items()):
                return update
    raise AssertionError(f"No update had {wanted}.")


def test_a_task_ends_in_each_way_while_it_is_awaited(transactional_db):
    async def test():
        good, bad = await basics.add.adelay(1, 2), await basics.fail.aenqueue()
        [dropped] = await basics.add.aenqueue_many([{"a": 1}])
        endings = asyncio.gather(*(each.aresult(60) for each in (good, bad, dropped)), return_exceptions=True)
        await until(lambda: waiters() == 3)
        assert (await good.astatus(), await good.arun(), await good.aprogress()) == ("waiting", None, None)
        with pytest.raises(WaitTimeout, match=f"Task {good.id} is not over after 0.05 s"):
            await good.aresult(0.05)
        assert await dropped.acancel()
        await work()

        result, failure, cancel = await endings
        assert (result, type(failure), type(cancel)) == (3, TaskFailed, TaskCancelled)
        assert await good.aresult(0) == 3
        assert await (await dropped.aretry()).astatus() == "waiting"
        with pytest.raises(WrongState, match="There is no task"):
            await TaskHandle(10**15).aresult()
        with pytest.raises(WrongState, match="There is no task"):
            await anext(TaskHandle(10**15).updates())

    run(test)


def test_each_waiter_gets_a_result_of_its_own_and_an_absorbed_task_its_leaders(transactional_db):
    async def test():
        unique = basics.echo.using(unique=True)
        first, second = await unique.aenqueue([1]), await unique.aenqueue([1])
        results = asyncio.gather(first.aresult(60), first.aresult(60), second.aresult(60))
        await until(lambda: waiters() == 3)
        await work()
        one, other, absorbed = await results
        assert one == other == absorbed == [1]
        assert one is not other

    run(test)


def test_in_a_transaction_it_sees_its_own_work_and_refuses_to_hang(db):
    async def test():
        handle, result = await basics.add.aenqueue(1, 2), await awaited.add.adelay(3, 4)
        for waiting in handle.aresult(), result.aget():
            with pytest.raises(WrongState, match="before the transaction"):
                await waiting
        await work()
        assert (await handle.aresult(), await result.aget()) == (3, 7)
        assert [update.status async for update in handle.updates()] == ["succeeded"]

    run(test)


def test_updates_of_a_task_and_of_a_celery_call(cluster, admin_client):
    cluster.worker()

    async def test():
        updates = (await basics.add.using(run_after="1h").aenqueue(1)).updates()
        assert await anext(updates) == ("scheduled", None, None, False)

        own = (await awaited.in_stages.aenqueue()).updates()
        assert await next_with(own, output="One") == ("running", Progress(1, 2), "One", False)
        handle = await TaskHandle.aof(result := await awaited.export.adelay())
        assert (await handle.aasync_result()).id == result.id
        celerys = handle.updates()
        await next_with(celerys, status="running", progress=Progress(1, 4))
        journal.open_gate("half")
        await next_with(celerys, progress=Progress(2, 4), output="Half")
        page = await sync_to_async(admin_client.get)(
            f"/admin/tasks_app/workertask/{handle.id}/change/", follow=True
        )
        assert "2 of 4 (50%)" in page.text

        journal.open_gate("all")
        assert [update async for update in own][-1] == ("succeeded", Progress(2, 2), "One", True)
        assert [update async for update in celerys] == [("succeeded", Progress(2, 4), "Half", True)]
        assert (await handle.aresult(), await result.aget()) == ("done", "done")

    run(test)


def test_celerys_results(transactional_db):
    async def test():
        members = await group(awaited.add.s(n, 1) for n in range(3)).adelay()
        broken = await (adopted.divide.s(1, 0) | awaited.add.s(1)).aapply_async()
        revoked = await awaited.add.aapply_async((1, 2), countdown=3600)
        with pytest.raises(exceptions.TimeoutError):
            await members.aget(0.05)
        endings = asyncio.gather(members.aget(60), broken.aget(60), revoked.aget(60), return_exceptions=True)
        await until(lambda: waiters() == 3)
        assert not await members.aready()
        await revoked.arevoke()
        await work()

        sums, error, revocation = await endings
        assert (sums, type(error), type(revocation)) == (
            [1, 2, 3],
            ZeroDivisionError,
            exceptions.TaskRevokedError,
        )

    run(test)


@pytest.mark.once
def test_a_result_that_cannot_be_read_fails_only_its_own_waiter(transactional_db):
    async def test():
        good, bad = await current_app.asend_task(awaited.add.name, (1, 2)), current_app.AsyncResult("bad")
        waiting, failing = (asyncio.ensure_future(each.aget(60)) for each in (good, bad))
        await until(lambda: waiters() == 2)
        await CeleryResult.objects.acreate(key="task:bad", state="SUCCESS", meta=" {")
        await asyncio.wait([failing])
        assert (bool(failing.exception()), await good.astate()) == (True, "PENDING")
        await work()
        assert (await waiting, await good.ainfo()) == (3, 3)
        assert await current_app.GroupResult("both", [good, good]).acompleted_count() == 2

    run(test)


def test_a_canvas(transactional_db):
    async def test():
        chain = awaited.add.s(1, 1) | adopted.divide.s(0) | awaited.add.s(1)
        canvas = await Canvas.aof(await chain.adelay())
        updates, ending = canvas.updates(), asyncio.ensure_future(canvas.aresult(60))
        assert await anext(updates) == ("running", Progress(0, 3), None, False)
        await work()

        assert await ending == await canvas.astatus() == "failed"
        assert [update async for update in updates] == [("failed", Progress(1, 3), None, True)]
        assert (len(await canvas.aparts()), len(await canvas.afailures())) == (3, 1)
        assert await canvas.aresume() == 1
        assert await canvas.acancel()
        with pytest.raises(WrongState, match="There is no canvas"):
            await Canvas(10**15).aresult()

    run(test)


def test_a_batch(transactional_db):
    async def test():
        async with Batch("sums") as batch:
            await basics.add.using(batch=batch).aenqueue(1)
            await basics.fail.using(batch=batch).aenqueue()
            await awaited.add.aapply_async((1, 2), batch=batch)
        batch = await Batch.aget(batch.id)
        updates, ending = batch.updates(), asyncio.ensure_future(batch.aresult(60))
        assert await anext(updates) == ("running", Progress(0, 3), None, False)
        await work()

        assert await ending == await batch.acounts() == (3, 2, 1, 0)
        assert [update async for update in updates] == [("failed", Progress(3, 3), "1 failed", True)]
        assert await batch.aretry_failed() == 1
        assert (await batch.aname(), await batch.astatus()) == ("sums", "running")
        assert await batch.acancel()
        await TaskBatch.objects.all().adelete()
        with pytest.raises(NotFound):
            await batch.aresult()

    run(test)


def test_a_plain_call_is_refused_while_it_would_miss_the_transaction_of_a_batch(transactional_db):
    async def call_after(block_has_ended):
        await block_has_ended.wait()
        awaited.add.delay(3, 4)

    async def test():
        async with Batch() as batch:
            for options in ({}, {"batch": batch}):
                with pytest.raises(WrongState, match="Await adelay"):
                    awaited.add.apply_async((1, 2), **options)
            later = asyncio.create_task(call_after(has_ended := asyncio.Event()))
        has_ended.set()
        await later

    run(test)
    assert WorkerTask.objects.count() == 1


@pytest.mark.parametrize(("is_awaited", "error"), [(True, "ValueError"), (False, "Await adelay")])
def test_no_call_outlasts_the_rollback_of_an_atomic_coroutine(transactional_db, is_awaited, error):
    awaited.call_then_fail.delay(is_awaited)

    [only] = run_due(allow_failures=True)

    assert error in only.error


@pytest.mark.postgres  # On SQLite, the bystander would wait for the batch's write lock.
def test_a_cancelled_batch_block_stores_nothing_and_takes_no_other_write_with_it(transactional_db):
    async def fill(is_filling):
        async with Batch() as batch:
            await basics.add.using(batch=batch).aenqueue(1)
            is_filling.set()
            await asyncio.Future()

    async def test():
        filling = asyncio.create_task(fill(is_filling := asyncio.Event()))
        await is_filling.wait()
        await Group.objects.acreate(name="bystander")
        filling.cancel()
        await asyncio.wait([filling])
        await sync_to_async(connections.close_all)()

    asyncio.run(test())
    assert (TaskBatch.objects.count(), WorkerTask.objects.count(), Group.objects.count()) == (0, 0, 1)


def test_a_workflow_run(transactional_db):
    async def test():
        handle = await awaited.approval.astart(key=7)
        [other] = await awaited.approval.astart_many([{}])
        assert await awaited.approval.aget(7) == handle
        endings = asyncio.gather(handle.aresult(60), other.aresult(60), return_exceptions=True)
        await work()
        updates = handle.updates()
        assert await anext(updates) == (await handle.astatus(), Progress(1, 2), None, False)
        assert await handle.asend_event("answer", {"by": "Ann"})
        assert await other.acancel()
        await work()

        result, cancel = await endings
        assert (result, type(cancel)) == ({"by": "Ann"}, TaskCancelled)
        assert [update async for update in updates] == [("done", await handle.aprogress(), None, True)]
        await other.aresume()
        assert (await other.arun()).finished_at is None
        for absent in "0" * 32, "not\0an id":
            with pytest.raises(NotFound):
                await WorkflowHandle(absent).aresult()

    run(test)


def test_waiters_take_no_thread_each_and_a_cancel_frees_them(transactional_db):
    handles = basics.add.enqueue_many([{"a": 1}] * 300)

    async def test():
        before = threading.active_count()
        waiting = [asyncio.create_task(handle.aresult()) for handle in handles]
        await until(lambda: waiters() == 300)
        assert threading.active_count() - before <= 3  # With that of `until`, and the connections' watchdog.
        for each in waiting:
            each.cancel()
        await asyncio.wait(waiting)
        assert waiters() == 0

    run(test)
    wait_while(is_watching)


@pytest.mark.postgres
def test_requests_that_wait_share_one_connection_unless_the_project_has_used_theirs(transactional_db):
    def sessions():
        with connection.cursor() as cursor:
            cursor.execute("SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()")
            return cursor.fetchone()[0]

    async def request(uses_the_orm):
        async with ThreadSensitiveContext():  # As under ASGI.
            try:
                handle = await basics.add.aenqueue(1)
                await handle.astatus()
                if uses_the_orm:
                    await Group.objects.acount()
                await handle.aresult()
            finally:
                kept.append(await sync_to_async(lambda: connection.connection is not None)())
                await sync_to_async(connections.close_all)()

    async def test():
        requests = [asyncio.create_task(request(number == 0)) for number in range(20)]
        await until(lambda: waiters() == 20)
        await sync_to_async(wait_until)(
            lambda: sessions() <= before + 4
        )  # That one, ours, and two for rings.
        await sync_to_async(connections.close_all)()
        for each in requests:
            each.cancel()
        await asyncio.wait(requests)

    before, kept = sessions(), []
    asyncio.run(test())
    assert sorted(kept) == [False] * 19 + [True]


WAITER = """
import asyncio, logging, scheduler_project.setup
from tests.sample import basics
logging.basicConfig()

async def main():
    handle = await basics.add.aenqueue(1, 2)
    async for update in handle.updates():
        print("It is", update.status)
    print("Got", await handle.aresult())

asyncio.run(main())
"""


@pytest.mark.postgres
@pytest.mark.parametrize("through_pgbouncer", [False, True])
def test_a_waiter_outlasts_an_outage(cluster, through_pgbouncer):
    with PgBouncer(cluster.postgres) if through_pgbouncer else nullcontext() as pooler:
        waiter = cluster.start(
            "waiter", [sys.executable, "-c", WAITER], pooler and {"DATABASE_URL": pooler.url}
        )
        waiter.wait_for_log("It is waiting")
        (pooler or cluster.postgres).stop()
        waiter.wait_for_log("Those who wait go on waiting")
        (pooler or cluster.postgres).start()
        connections.close_all()
        run_due()
        waiter.wait_for_log("Got 3")


@pytest.mark.once
@pytest.mark.parametrize(
    ("joined_at", "rest", "pause"),
    [(100.001, 0, 0.002), (99.99, 0, 0.004), (90, 0, 0.02), (100.001, 0.5, 0.5)],
    ids=["a new waiter", "a recent one", "an old one", "after slow looks"],
)
def test_the_pause_between_looks_grows_with_the_wait(joined_at, rest, pause):
    pace = watching._Pace(joined_at, looked_at=100, rest=rest)

    assert pace.due(watching.Watch(dict)) - 100 == pytest.approx(pause)


@pytest.mark.once
def test_a_permanent_error_reaches_the_waiters(transactional_db):
    def look(keys):
        raise ProgrammingError("Not allowed.")

    async def test():
        with watching.Waiter(watching.Watch(look), 1) as waiter:
            assert await waiter.wait(60)
            with pytest.raises(ProgrammingError):
                waiter.answer.result()

    run(test)
