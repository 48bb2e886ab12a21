"""What `delay()` and `apply_async()` store, what they leave to the broker, and what comes back."""

import asyncio
import math
import pickle
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import partial

import pytest
from celery import Celery, chord, current_app, group, signals
from celery.exceptions import TaskRevokedError
from django.db import DatabaseError, connection, transaction
from kombu import Producer

from tasks_app import InvalidInput, TaskHandle, notifications, testing
from tasks_app.celery import durability, messages
from tasks_app.celery.calling import transactions
from tasks_app.celery.controlling import inspection
from tasks_app.engine.enqueueing.enqueue import enqueue
from tasks_app.engine.tasks.new_tasks import NewTask
from tasks_app.exceptions import WrongState
from tasks_app.models import FutureTask, TaskRun, Worker, WorkerTask
from tests.sample import adopted
from tests.sample.basics import add
from tests.support import journal
from tests.support.cluster import CELERY

pytestmark = pytest.mark.usefixtures("transactional_db")


@pytest.fixture
def broker(monkeypatch):
    """The names of the tasks whose messages went to the broker."""
    sent, publish = [], Producer.publish

    def noting(producer, body, **options):
        if name := options.get("headers", {}).get("task"):
            return sent.append(name)
        return publish(producer, body, **options)

    monkeypatch.setattr(Producer, "publish", noting)
    return sent


@pytest.fixture
def accept_pickle(monkeypatch):
    accepted = [*current_app.conf.accept_content, "pickle"]
    monkeypatch.setitem(current_app.conf.changes, "CELERY_ACCEPT_CONTENT", accepted)
    messages.accepted_content.cache_clear()
    yield
    messages.accepted_content.cache_clear()


def test_a_call_is_a_task_with_its_arguments_by_name(run_due, broker):
    result = adopted.plus.delay(Decimal("1.5"), b=2)

    row = WorkerTask.objects.get()
    assert (row.type, row.external_id, [*row.data]) == (adopted.plus.name, result.id, ["a", "b"])
    assert (TaskHandle.of(result).id, TaskHandle(row.id).async_result) == (row.id, result)
    assert result.state == "PENDING"
    run_due()
    assert (result.get(timeout=0), result.state, broker) == (Decimal("3.5"), "SUCCESS", [])
    assert datetime.now(UTC) - result.date_done < timedelta(minutes=1)
    result.forget()
    assert result.state == "PENDING"


@pytest.mark.once
def test_the_request_is_what_celery_built(run_due):
    def add_header(headers, **_):
        headers["since"] = datetime(2027, 1, 1, tzinfo=UTC).isoformat()

    signals.before_task_publish.connect(add_header)
    try:
        result = adopted.describe_request.apply_async(
            [1, 2], {"args": 3}, task_id="29", headers={"tenant": "x"}
        )
    finally:
        signals.before_task_publish.disconnect(add_header)
    run_due()

    seen = result.get(timeout=0)
    assert (seen["id"], seen["args"], seen["kwargs"]) == ("29", [1, 2], {"args": 3})
    assert seen["headers"] == {"tenant": "x", "since": "2027-01-01T00:00:00+00:00"}


@pytest.mark.once
def test_options_of_a_call():
    eta = datetime(2040, 1, 1, tzinfo=UTC)
    adopted.plus.apply_async((1, 2), eta=eta, queue="gpu", priority=3, time_limit=9, max_running=2)
    current_app.send_task(adopted.plus.name, (1, 2), queue="default")

    row = FutureTask.objects.get()
    assert (row.execution_time, row.queue, abs(row.priority)) == (eta, "gpu", 3)
    assert (row.options["timeout"], row.options["max_running"], row.options["on_crash"]) == (9, 2, "fail")
    assert WorkerTask.objects.get().queue == "celery.default"  # Which is not Celery's default queue.


@pytest.mark.once
def test_an_argument_keeps_its_position_when_its_parameter_is_renamed(run_due):
    result = adopted.divide.delay(6, 3)
    row = WorkerTask.objects.get()
    row.headers["celery"]["places"]["positional"] = ["top", "bottom"]
    WorkerTask.objects.update(data={"bottom": 3, "top": 6}, headers=row.headers)
    run_due()

    assert result.get(timeout=0) == 2


@pytest.mark.once
def test_the_serializer_is_kept(run_due, accept_pickle):
    pickled = adopted.reprs.apply_async([{1, 2}, (3,)], serializer="pickle")
    not_json = adopted.reprs.delay(math.inf)
    assert WorkerTask.objects.earliest("id").data == {"args": ["{1, 2}", [3]]}
    run_due()

    assert (pickled.get(timeout=0)[0], not_json.get(timeout=0)[0]) == ("({1, 2}, (3,))", "(inf,)")


@pytest.mark.once
def test_pickle_is_read_only_where_the_project_accepts_it(run_due, monkeypatch):
    result = adopted.reprs.apply_async([1], serializer="pickle")
    monkeypatch.setattr(pickle, "load", lambda *_: pytest.fail("Unpickled."))
    run_due()

    assert "ContentDisallowed" in TaskHandle.of(result).run.error
    assert result.state == "FAILURE"


@pytest.mark.once
def test_what_this_project_cannot_run_goes_to_the_broker(broker, settings, monkeypatch):
    monkeypatch.setattr(adopted.total, "Strategy", "celery_batches:strategy")
    adopted.total.delay([1])
    settings.SCHEDULER_MAX_PAYLOAD_BYTES = 2000
    current_app.send_task("other.project.task")
    current_app.send_task(add.type, (1,))
    adopted.plus.apply_async((1, 2), exchange="media", routing_key="video")
    adopted.plus.delay("a" * 2000, "b")
    adopted.plus.apply_async((1, 2), durable=False)
    other = Celery("other", broker="memory://elsewhere", set_as_current=False)
    other.send_task(adopted.plus.name, (1, 2))
    with other.connection_for_write() as elsewhere:
        adopted.plus.apply_async((1, 2), connection=elsewhere)

    assert len(broker) == 8
    assert not WorkerTask.objects.exists()


@pytest.mark.parametrize("in_group", [False, True])
def test_a_call_that_is_too_large_goes_to_the_broker_only_with_the_commit(broker, settings, in_group):
    settings.SCHEDULER_MAX_PAYLOAD_BYTES = 2000
    call = adopted.plus.s("a" * 2000, "b")
    send = group([call]).delay if in_group else call.delay

    with transaction.atomic():
        send()
        transaction.set_rollback(True)
    with transaction.atomic():
        result = send()
        with pytest.raises(WrongState, match="before the transaction"):
            result.get(timeout=5)
        assert broker == []

    assert broker == [adopted.plus.name]


def test_a_call_that_is_too_large_arrives_as_it_was_made(cluster, settings):
    settings.SCHEDULER_MAX_PAYLOAD_BYTES = 2000
    cluster.worker()
    with transaction.atomic():
        result = adopted.total.delay(numbers := [1] * 2000)
        numbers.clear()

    assert result.get(timeout=60) == 2000


@pytest.mark.once
@pytest.mark.parametrize(
    ("chosen", "stored"), [(False, 0), ("false", 0), ("*.plus, x", 1), (["*"], 2), ("true", 2)]
)
def test_the_setting_chooses_the_tasks(broker, settings, chosen, stored):
    settings.SCHEDULER_DURABLE_CELERY = chosen
    adopted.plus.delay(1, 2)
    adopted.divide.delay(1, 2)

    assert (WorkerTask.objects.count(), len(broker)) == (stored, 2 - stored)


@pytest.mark.once
def test_a_project_s_tests_store_nothing_unless_they_ask(broker, settings, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(current_app.conf.changes, "CELERY_TASK_ALWAYS_EAGER", True)
        assert adopted.plus.delay(1, 2).get() == 3
        with pytest.warns(match="task_always_eager"):
            current_app.send_task(adopted.plus.name, (1, 2))
    monkeypatch.setattr(durability, "_has_memory_broker", lambda app: True)
    adopted.plus.delay(1, 2)
    with pytest.raises(InvalidInput, match="SCHEDULER_DURABLE_CELERY"):
        testing.assert_not_enqueued(adopted.plus)
    assert (WorkerTask.objects.count(), len(broker)) == (0, 2)

    settings.SCHEDULER_DURABLE_CELERY = True
    with transaction.atomic():
        result = (adopted.plus.s(1, 2) | adopted.plus.s(4)).delay()
        testing.assert_enqueued(adopted.plus, 1, b=2)
        assert [run.result for run in testing.run_due()] == [3, 7]
        assert result.get() == 7


def test_a_rollback_drops_the_call_and_says_so(caplog):
    with transaction.atomic():
        kept = adopted.plus.delay(1, 2)
        with transaction.atomic():
            dropped = adopted.divide.delay(1, 2)
            transaction.set_rollback(True)

    assert WorkerTask.objects.get().external_id == kept.id
    assert caplog.messages == [f"A rollback dropped the call of {adopted.divide.name}[{dropped.id}]."]


def test_waiting_in_the_transaction_of_the_call_is_refused(run_due, monkeypatch):
    monkeypatch.setattr(transactions, "SECONDS_BEFORE_REFUSAL", 0)
    earlier = adopted.plus.delay(1, 2)
    run_due()
    with transaction.atomic():
        last_link = current_app.AsyncResult((adopted.plus.s(1, 2) | adopted.plus.s(3)).delay().id)
        members = adopted.plus.chunks([(1, 2)], 1).delay()
        for wait in (last_link.get, members.get, lambda: [last_link.ready() for _ in range(9)]):
            with pytest.raises(WrongState, match="before the transaction that made the call commits"):
                wait()
        assert earlier.get() == 3


def test_a_call_from_an_error_handler_goes_to_the_broker(broker):
    with transaction.atomic():
        transaction.set_rollback(True)
        adopted.plus.delay(1, 2)
    if connection.vendor == "postgresql":
        with transaction.atomic():
            connection.cursor().execute("SET TRANSACTION READ ONLY")
            adopted.plus.delay(1, 2)
            assert not WorkerTask.objects.exists()  # The transaction is unharmed.
            with pytest.raises(DatabaseError):
                connection.cursor().execute("SELECT 1 / 0")
            adopted.plus.delay(1, 2)
            transaction.set_rollback(True)

    assert len(broker) == (3 if connection.vendor == "postgresql" else 1)


def test_a_call_before_the_tables_exist_goes_to_the_broker(broker):
    with transaction.atomic():
        connection.cursor().execute("ALTER TABLE tasks_app_workertask RENAME TO not_yet")
        adopted.plus.delay(1, 2)
        connection.cursor().execute("ALTER TABLE not_yet RENAME TO tasks_app_workertask")

    assert (len(broker), WorkerTask.objects.count()) == (1, 0)


@pytest.mark.postgres
def test_a_call_outlives_a_dead_connection_and_a_database_that_is_away(broker, backend):
    adopted.plus.delay(1, 2)
    backend.postgres.cut_connections()
    adopted.plus.delay(1, 2)
    assert (len(broker), WorkerTask.objects.count()) == (0, 2)

    connection.close()
    backend.postgres.stop()
    try:
        adopted.plus.delay(1, 2)
    finally:
        backend.start()
    assert len(broker) == 1


def test_a_coroutine_can_call_and_ask(run_due):
    async def view():
        result = adopted.plus.delay(1, 2)
        return result, result.state

    result, state = asyncio.run(view())
    run_due()

    assert (state, result.get(timeout=0)) == ("PENDING", 3)


def test_a_retry_keeps_its_row_and_may_move(run_due):
    result = adopted.move_on.delay()
    run_due()

    assert result.get(timeout=0) == "slow"
    assert [*TaskRun.objects.order_by("id").values_list("task_id", "queue", "status")] == [
        (TaskHandle.of(result).id, "default", "postponed"),
        (TaskHandle.of(result).id, "slow", "succeeded"),
    ]


@pytest.mark.once
def test_a_row_of_the_first_release_runs_and_retries(run_due):
    stored = '{"quietly": false, "__celery__": {"args": [1], "headers": {"periodic_task_name": "old"}}}'
    handle = TaskHandle(enqueue(NewTask(adopted.count_down.name, stored)))
    run_due()

    assert handle.wait(0) == "lift-off"
    assert handle.run.data == {"left": 0, "quietly": False}
    assert handle.run.headers["celery"]["headers"]["periodic_task_name"] == "old"


@pytest.mark.once
def test_belfry_s_options_work_on_a_shared_task(run_due):
    booked = adopted.book.apply_async(["a"], link_error=adopted.note_error.s())
    edits = [(adopted.reindex.s("a", version) | adopted.plus.s(10)).delay() for version in (1, 2, 3)]
    run_due()

    assert (booked.get(timeout=0), len(journal.entries("book")), journal.entries("errback")) == ("a", 2, [])
    assert [each.version for each in journal.entries("reindex")] == [3]
    assert [(edit.parent.get(timeout=0), edit.get(timeout=0)) for edit in edits] == [(3, 13)] * 3


@pytest.mark.once
def test_a_result_that_nobody_asked_for_fails_no_task(run_due, settings):
    settings.SCHEDULER_MAX_PAYLOAD_BYTES = 5000
    model = adopted.give_a_model.delay("staff")
    large = adopted.reprs.delay("\\" * 1500)
    run_due()

    assert model.state == large.state == "SUCCESS"
    with pytest.raises(WrongState, match="cannot encode this Group"):
        model.get(timeout=0)
    for wait in (large.get, TaskHandle.of(large).wait, current_app.GroupResult("both", [large]).get):
        with pytest.raises(WrongState, match="SCHEDULER_MAX_PAYLOAD_BYTES"):
            wait(timeout=0)
    assert isinstance(large.get(timeout=0, propagate=False), WrongState)


def test_an_expired_or_revoked_call_is_revoked_in_celery_too(run_due):
    late = adopted.plus.apply_async((1, 2), expires=-1)
    waiting = adopted.plus.apply_async((1, 2), countdown=3600)
    chained = (adopted.plus.s(1, 2) | adopted.plus.s(3)).delay()
    stamped = adopted.plus.s(1, 2)
    stamped.stamp(order="7")
    stamped = stamped.delay()
    own = add.enqueue(1)
    current_app.control.revoke([waiting.id, chained.id, str(own.id)])
    current_app.control.revoke_by_stamped_headers({"order": "7"})
    assert TaskHandle.of(waiting).status == TaskHandle.of(stamped).status == "cancelled"
    run_due()

    for result, reason in (late, "expired"), (waiting, "revoked"), (chained, "revoked"), (stamped, "revoked"):
        with pytest.raises(TaskRevokedError, match=reason):
            result.get(timeout=0)
    assert (chained.parent.result, own.status) == (3, "succeeded")


@pytest.mark.once
@pytest.mark.needs("celery>=5.7")  # Before, it purges every queue that this process has sent to.
def test_purge_cancels_the_waiting_calls_and_no_other_task(cluster):
    calls = [adopted.plus.delay(1, 2), adopted.plus.apply_async((1, 2), countdown=60), adopted.render.delay()]
    own = add.enqueue(1)
    assert current_app.control.purge() == 2
    assert [TaskHandle.of(call).status for call in calls] == ["cancelled", "cancelled", "waiting"]

    purged = cluster.run([*CELERY, "purge", "-f", "-Q", "gpu"])
    assert "Cancelled 1 stored call." in purged.stdout
    assert (TaskHandle.of(calls[2]).status, own.status) == ("cancelled", "waiting")


@pytest.mark.once
def test_pages_and_mail_honour_argsrepr(run_due, admin_client, settings, smtp):
    settings.SCHEDULER_JOB_FAILURE_EMAIL_TO = ["ops@example.com"]
    hidden = adopted.divide.apply_async(["4111-1111"], {"b": 7}, argsrepr="(<card>,)")
    masked = adopted.sign_in.delay("ada", "hunter2")
    run_due()
    notifications.send_pending()

    pages = [
        admin_client.get(f"/admin/tasks_app/taskrun/{TaskHandle.of(each).run.pk}/change/", follow=True)
        for each in (hidden, masked)
    ]
    for text in "".join(page.text for page in pages), "".join(map(str, smtp.messages)):
        assert "card" in text
        assert "4111" not in text
        assert "hunter2" not in text


@pytest.mark.once
def test_the_admin_finds_a_call_by_celery_s_id(admin_client):
    wanted, _ = adopted.plus.delay(1, 2), adopted.divide.delay(1, 2)
    page = admin_client.get("/admin/tasks_app/workertask/", {"q": wanted.id})

    assert [row.external_id for row in page.context["cl"].result_list] == [wanted.id]


@pytest.mark.parametrize("serializer", ["json", "pickle"])
def test_a_unique_call_runs_with_the_newest_arguments(run_due, accept_pickle, serializer):
    results = [adopted.plus.apply_async((1, b), unique="{a}", serializer=serializer) for b in (10, 20, 30)]
    run_due()

    assert [result.get(timeout=10) for result in results] == [31, 31, 31]


def test_an_absorbed_call_does_not_go_on_with_a_result_that_was_not_stored(run_due):
    first = adopted.delegate.s("stand-in").set(unique="all")
    ran, absorbed = ((first.clone() | adopted.reprs.s()).delay() for _ in range(2))
    run_due()

    assert ran.get(timeout=10) == ["(None,)", "{}"]
    with pytest.raises(WrongState, match="replaced itself"):
        absorbed.get(timeout=10)


@pytest.mark.once
def test_a_unique_call_takes_the_newest_headers_and_hides_what_the_newest_hid(run_due):
    call = partial(adopted.describe_request.apply_async, unique="all")
    first = call(["old"], headers={"tenant": "a", "user": 7})
    call(["secret"], headers={"tenant": "b"}, argsrepr="(hidden)")
    run_due()

    seen = first.get(timeout=10)
    assert (seen["id"], seen["args"], seen["headers"]) == (first.id, ["secret"], {"tenant": "b"})
    assert TaskHandle.of(first).run.data == {"args": "(hidden)"}


@pytest.mark.once
@pytest.mark.parametrize("in_chain", [False, True])
def test_a_chord_s_body_keeps_its_serializer(run_due, accept_pickle, in_chain):
    member, body = (adopted.reprs.s(*args).set(serializer="pickle") for args in ([], [{1}]))
    result = chord([member])(body | adopted.reprs.s() if in_chain else body)
    run_due()

    assert "{1}" in result.get(timeout=10)[0]


@pytest.mark.once
def test_other_tasks_for_later_hide_no_call_from_inspect(monkeypatch):
    monkeypatch.setattr(inspection, "MOST_LISTED", 1)
    add.using(run_after="1h").enqueue(1)
    later = adopted.plus.apply_async((1, 2), countdown=7200)

    [listed] = inspection.scheduled(Worker(id="only", celery_queues=["default"]))

    assert (listed["request"]["id"], listed["request"]["args"]) == (later.id, [1, 2])


def test_protocol_1_carries_chains_retries_and_chords(run_due, broker, monkeypatch):
    monkeypatch.setattr(current_app.amqp, "create_task_message", current_app.amqp.as_task_v1)
    monkeypatch.setitem(current_app.conf.changes, "task_protocol", 1)
    chained = (adopted.count_down.s(1) | adopted.plus.si(1, b=2) | adopted.plus.s(3)).delay()
    body = chord([adopted.plus.s(1, 1), adopted.plus.s(2, 2)])(adopted.total.s())
    run_due()

    assert (chained.get(timeout=10), body.get(timeout=10), broker) == (6, 6, [])


@pytest.mark.once
def test_calls_are_not_eager_even_in_the_first_test_that_uses_celery(monkeypatch):
    app = Celery(set_as_current=False, fixups=[])
    app.config_from_object({"task_always_eager": True})
    monkeypatch.setattr(testing, "project_app", lambda: app)

    with testing.storing_celery_calls():
        assert not app.conf.task_always_eager
    assert app.conf.task_always_eager
