"""What is refused, what inherits, and the edges of what is stored."""

import asyncio
import sys
from importlib import import_module

import pytest
from celery import chord
from celery.backends.cache import CacheBackend
from django.core.management import CommandError, call_command
from django.db import transaction

from tasks_app import InvalidInput, MissingKey, TaskFailed, checks, conf, testing
from tasks_app.celery.running import forwarding
from tasks_app.core import encryption
from tasks_app.engine import control
from tasks_app.engine.claiming import marks
from tasks_app.engine.settling import pending_endings
from tasks_app.engine.tasks import task_locks
from tasks_app.models import ApiToken, PendingEnding, TaskRun, WorkerTask
from tasks_app.operations.maintenance import uninstalling
from tasks_app.worker import execute
from tasks_app.worker.board import ProcessRows
from tasks_app.worker.execute import Runner
from tasks_app.worker.inline import InlineWorker
from tasks_app.workflows import Step, Workflow
from tests.sample import django_api
from tests.sample import encrypted as work
from tests.sample.basics import echo
from tests.support.dump import places_that_hold
from tests.support.pages import read

pytestmark = pytest.mark.django_db

MARK = "patient-7f3a91"


@pytest.mark.parametrize(
    "call",
    [
        lambda: work.echo.enqueue(MARK),
        lambda: work.echo.enqueue_many([{"value": MARK}]),
        lambda: work.call.delay(MARK),
        lambda: (work.link.s() | work.call.si(MARK)).delay(),
        lambda: chord([work.link.s()], work.call.si(MARK)).delay(),
        lambda: work.function.start({"value": MARK}),
    ],
)
def test_a_call_without_a_key_raises(use_keys, call):
    use_keys()
    with pytest.raises(MissingKey, match="needs a key in SCHEDULER_ENCRYPTION_KEYS"):
        call()
    assert not WorkerTask.objects.exists()
    assert places_that_hold(MARK) == set()


@pytest.mark.parametrize(
    "call",
    [
        lambda: work.call.apply_async((MARK,), durable=False),
        lambda: work.call.apply_async((MARK,), exchange="fanout", routing_key="all"),
        lambda: work.call.delay("x" * 2_000_000),
        lambda: work.call.app.send_task("of.another.project", (MARK,), encrypt=True),
        lambda: (work.link.s().set(durable=False) | work.call.si(MARK)).delay(),
    ],
)
def test_a_call_for_the_broker_raises(call):
    with pytest.raises(InvalidInput, match="cannot go to the broker"):
        call()


def test_a_call_in_a_broken_transaction_raises():
    with transaction.atomic():
        transaction.set_rollback(True)
        with pytest.raises(InvalidInput, match="cannot go to the broker"):
            work.call.delay(MARK)


def test_a_stored_call_is_never_handed_to_the_broker():
    work.call.delay(MARK)
    work.link.delay()
    plain = WorkerTask.objects.get(type=work.link.name)

    assert forwarding._calls(plain.queue) == [plain.pk]
    assert [row.pk for rows in uninstalling._waiting_calls() for row in rows] == [plain.pk]


def test_another_result_backend_may_get_no_result(monkeypatch):
    monkeypatch.setattr(
        type(work.call.app.tasks[work.call.name]), "backend", CacheBackend(work.call.app, backend="memory")
    )
    with pytest.raises(InvalidInput, match="the result backend would store its result"):
        work.call.delay(MARK)
    work.call.apply_async((MARK,), ignore_result=True)
    assert WorkerTask.objects.count() == 1


def test_a_body_that_is_not_json_and_arguments_that_do_not_bind_are_encrypted():
    work.link.apply_async((MARK,), encrypt=True, serializer="pickle", countdown=60)
    work.call.app.send_task(work.call_unbound.name, (MARK, "surplus"))
    assert places_that_hold(MARK) == set()

    [run] = testing.run_due(allow_failures=True)
    assert "2 were given" in run.decrypted().error


def test_a_child_can_opt_out():
    with testing.as_task(work.parent):
        handles = [echo.enqueue(1), echo.using(encrypt=False).enqueue(2)]
    handles.append(echo.enqueue(3))
    assert [control.live_task(each.id).is_encrypted for each in handles] == [True, False, False]
    assert [each.arguments for each in testing.enqueued(echo)] == [{"value": n} for n in (1, 2, 3)]


def test_a_workflow_that_is_not_encrypted_cannot_call_a_task_that_is():
    run = work.careless.start({"value": 1})
    testing.run_due(allow_failures=True)
    with pytest.raises(TaskFailed, match="Give the workflow encrypt=True"):
        run.wait(0)


def test_one_encrypted_step_encrypts_its_workflow():
    flow = Workflow("one encrypted step", [work._wait, Step(work._note, encrypt=True)])
    assert flow.start({"value": MARK}).options == {"value": MARK}
    assert places_that_hold(MARK) == set()


def test_an_encrypted_workflow_has_no_hooks():
    with pytest.raises(InvalidInput, match="is a message to a hook"):
        Workflow("encrypted hook", [Step("resize", queue="images")], encrypt=True)


def test_a_task_that_is_not_encrypted_decrypts_nothing():
    stolen = encryption.encrypt_value(MARK)
    handle = echo.enqueue(stolen)
    testing.run_due()
    assert handle.wait(0) == stolen


def test_the_largest_arguments_and_the_longest_output_come_back():
    value = "x" * (conf.MAX_PAYLOAD_BYTES.value - 100)
    handle = work.spread.enqueue(value, fails=True)
    testing.run_due(allow_failures=True)

    output = handle.run.decrypted().output
    assert output.startswith("At xxx")
    assert "characters left out" in output
    assert control.live_task(handle.retry().id).decrypted().data["value"] == value


def test_a_start_mark_holds_nothing_readable_and_loses_nothing():
    (work.call.s(MARK) | work.link.s()).delay()
    [running] = task_locks.lock([WorkerTask.objects.get().pk], task_locks.new_token(), 0, "test")
    outcome = Runner(ProcessRows().new_row()).execute(running, None)

    mark = marks._Ended.of(outcome)
    assert mark.sends
    assert MARK not in marks._encode(mark).decode()
    restored = mark.outcome(running).task
    assert MARK in encryption.decrypt(restored.logged.text())
    assert encryption.decrypt(restored.stored_output()) == f"At {MARK}"


def test_a_checkpoint_under_a_newer_key_is_left_to_others(use_keys, key, new_key):
    handle = work.again.enqueue(MARK, is_second=True)
    use_keys(new_key, key)
    [running] = task_locks.lock([handle.id], task_locks.new_token(), 0, "test")
    running.checkpoint("newer")
    task_locks.unlock([handle.id], running.token)

    use_keys(key)
    with pytest.raises(TaskFailed, match="cannot start: It was encrypted with a key"):
        testing.run_due()
    assert handle.status == "scheduled"
    use_keys(key, new_key)
    testing.run_due(after="1m")
    assert handle.wait(0) == [MARK, "newer"]


def test_a_process_without_the_key_ends_absorbed_calls(use_keys):
    leader, absorbed = work.limited.enqueue(MARK), work.limited.enqueue(MARK)
    InlineWorker().run_claim("default")
    assert (leader.status, absorbed.status) == ("succeeded", "waiting")

    use_keys()
    testing.run_due()
    assert absorbed.status == "succeeded"


def test_a_worker_without_the_key_records_an_error_of_its_own(use_keys, monkeypatch):
    handle = work.echo.enqueue(MARK)
    [running] = task_locks.lock([handle.id], task_locks.new_token(), 0, "test")
    use_keys()
    monkeypatch.setattr(execute, "_type_to_run", lambda task: import_module("no_such_module"))
    assert "no_such_module" in Runner(ProcessRows().new_row()).execute(running, None).error


def test_the_api_and_search_show_none_of_it(admin_client, admin_user):
    handles = [work.spread.enqueue(MARK, fails=fails) for fails in (False, True)]
    run = work.function.start({"value": MARK})
    testing.run_due(allow_failures=True)
    bearer = {"Authorization": f"Bearer {ApiToken(user=admin_user, name='test').issue()}"}

    for path in "tasks", *(f"tasks/{each.id}" for each in handles), f"workflow-runs/{run.id}":
        response = admin_client.get(f"/api/v1/{path}", headers=bearer, follow=True)
        assert response.status_code == 200, path
        assert MARK not in response.text
        assert "gAAAAA" not in response.text
    assert work.spread.type in read(admin_client, "taskrun/?q=spread")
    assert f"taskrun/{handles[1].run.pk}/" not in read(admin_client, f"taskrun/?q={MARK}")


def test_a_task_of_djangos_api_inherits_it():
    with testing.as_task(work.parent):
        result = django_api.total.enqueue(MARK, "!")
    assert places_that_hold(MARK) == set()
    testing.run_due()
    result.refresh()
    assert result.return_value == {"total": [f"{MARK}!", "units"]}
    assert places_that_hold(MARK) == set()


def test_an_ending_waits_for_a_process_that_has_the_key(use_keys, key):
    run = work.plain_function.start({"value": MARK}, encrypt=True)
    use_keys()
    control.cancel([run.run.task_id])
    pending_endings.redeliver()
    assert run.status == "pending"
    assert not PendingEnding.objects.filter(reported=True).exists()

    use_keys(key)
    PendingEnding.objects.update(retry_at=run.run.created_at)
    pending_endings.redeliver()
    assert run.status == "cancelled"


@pytest.mark.django_db(transaction=True)
def test_the_async_forms_decrypt():
    done, failed = work.spread.enqueue(MARK), work.spread.enqueue(MARK, fails=True)
    testing.run_due(allow_failures=True)

    async def read():
        with pytest.raises(TaskFailed, match=MARK):
            await failed.aresult(30)
        return await done.aresult(30), [update.output async for update in done.updates()]

    assert asyncio.run(read()) == ({"seen": MARK}, [f"At {MARK}"])


def test_a_result_without_its_key_raises(use_keys, new_key):
    handle = work.echo.enqueue(MARK)
    testing.run_due()
    use_keys(new_key)
    with pytest.raises(MissingKey, match="a key that is not in"):
        handle.wait(0)
    with pytest.raises(CommandError, match=f"1 in {TaskRun._meta.db_table}"):
        call_command("scheduler", "reencrypt")


def test_a_bad_key_is_named_by_its_place_alone(use_keys, key):
    assert not list(checks.registry.run_checks(tags=["belfry"]))
    use_keys(key, "hunter2")
    [error] = checks.registry.run_checks(tags=["belfry"])
    assert (error.id, "Key 2 in" in error.msg, "hunter2" in str(error)) == ("belfry.E010", True, False)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "cryptography.fernet", None)
    [error] = checks.registry.run_checks(tags=["belfry"])
    assert "django-belfry[encryption]" in error.msg


@pytest.mark.once
def test_only_who_encrypts_imports_cryptography(cluster):
    script = """
import sys, scheduler_project.setup
from tasks_app import testing
from tests.sample.basics import add
add.enqueue(1, 2)
print(len(testing.run_due()), "cryptography.fernet" in sys.modules)
"""
    assert cluster.python(script, fresh=True).stdout.split() == ["1", "False"]
