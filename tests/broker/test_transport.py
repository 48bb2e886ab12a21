"""`belfry://`, through kombu."""

import asyncio
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from django.db import IntegrityError, connections, transaction
from django.db import connection as database
from kombu import Connection, Consumer, Exchange, Producer, Queue
from kombu.exceptions import OperationalError

from tasks_app.broker import access, store, watcher
from tasks_app.engine.database import db
from tasks_app.models import Queue as QueueRow
from tests.support.waiting import wait_until

WORK = Queue("work", Exchange("work"), routing_key="work")
NEWS = Exchange("news", type="fanout")

CONSUMER = """
import time
import tasks_app
from kombu import Connection, Exchange, Queue
connection = Connection("belfry://")
queues = [Queue("work"), Queue("mine", Exchange("news", type="fanout"), auto_delete=True)]
with connection.Consumer(queues, on_message=lambda message: print("taken", flush=True)):
    connection.drain_events()
    time.sleep(600)
"""


def rows(table):
    return access.run(lambda on: db.script_on(on, [f"SELECT queue FROM {table}"], {}))


@pytest.fixture
def connect(transactional_db):
    opened = []

    def connect():
        opened.append(Connection("belfry://"))
        return opened[-1]

    for table in (access.MESSAGES, access.BINDINGS):
        access.run(
            lambda on, table=table: db.script_on(
                on, [f"DELETE FROM {table} WHERE queue NOT LIKE 'celery'"], {}
            )
        )
    yield connect
    for connection in opened:
        connection.release()


def send(connection, *bodies, to=WORK):
    exchange, routing_key = (to.exchange, to.routing_key) if isinstance(to, Queue) else (to, "")
    for body in bodies:
        Producer(connection).publish(body, exchange=exchange, routing_key=routing_key, declare=[to])


def listen(connection, queue, **options):
    """Return the list to which the queue's messages are added."""
    received = []
    Consumer(connection, [queue], on_message=received.append, **options).consume()
    return received


def drain(connection, timeout=0):
    with suppress(TimeoutError):
        while True:
            connection.drain_events(timeout=timeout)


def drain_until(connection, received, count):
    while len(received) < count:
        connection.drain_events(timeout=60)
    drain(connection)
    return bodies(received)


def bodies(messages):
    return [message.payload for message in messages]


def receive(connection, queue=WORK):
    received = listen(connection, queue, no_ack=True)
    drain(connection)
    connection.release()
    return bodies(received)


def test_concurrent_writers_and_readers_neither_lose_nor_double_a_message(connect):
    received = []

    def read(connection):
        with Consumer(connection, [WORK], on_message=received.append, no_ack=True):
            while len(received) < 300:
                drain(connection, 0.05)
        connections.close_all()

    def write(connection, start):
        send(connection, *range(start, 300, 3))
        connections.close_all()

    with ThreadPoolExecutor(6) as threads:
        done = [threads.submit(read, connect()) for _ in range(3)]
        done += [threads.submit(write, connect(), start) for start in range(3)]

    assert [each.result() for each in done] == [None] * 6
    assert sorted(bodies(received)) == list(range(300))


@pytest.mark.parametrize("name", ["work", "it's 100%(a)s ü"])
def test_messages_wait_in_order_of_priority_in_a_queue_of_any_name(connect, name):
    queue, writer = Queue(name, Exchange(name), routing_key=name), connect()
    send(writer, *range(150), to=queue)
    Producer(writer).publish("urgent\0", routing_key=name, priority=200)

    assert queue(writer).queue_declare(passive=True).message_count == 151
    assert receive(connect(), queue) == ["urgent\0", *range(150)]


def test_a_ring_wakes_a_blocked_reader(connect, monkeypatch):
    monkeypatch.setattr(watcher, "POLL_SECONDS", 3600)
    reader = connect()
    received = listen(reader, WORK)
    for number in range(3):  # The watcher's first look may find one of them.
        send(connect(), number)
        reader.drain_events(timeout=60)
    assert bodies(received) == [0, 1, 2]


def test_fanout_reaches_each_consumer_and_leaves_nothing_when_there_is_none(connect):
    writer, readers = connect(), [connect(), connect()]
    heard = [listen(reader, Queue("same name", NEWS, auto_delete=True), no_ack=True) for reader in readers]
    send(writer, 1, to=NEWS)
    for reader, messages in zip(readers, heard, strict=True):
        assert drain_until(reader, messages, 1) == [1]
        reader.release()
    send(writer, 2, to=NEWS)

    assert (rows(access.MESSAGES), store.bindings("news")) == ([], {})
    wait_until(lambda: "belfry-broker" not in [thread.name for thread in threading.enumerate()])


def test_a_topic_reaches_the_queues_whose_patterns_match(connect):
    topic, writer = Exchange("topic", type="topic"), connect()
    tasks, everything = Queue("tasks", topic, "task.*"), Queue("all", topic, "#")
    for key in ("task.sent", "worker.online"):
        Producer(writer).publish(key, exchange=topic, routing_key=key, declare=[tasks, everything])

    assert receive(connect(), tasks) == ["task.sent"]
    assert everything(writer).purge() == 2


def test_prefetch_is_kept_and_only_unacknowledged_messages_come_back(connect):
    send(connect(), 1, 2, 3, 4)
    reader = connect()
    received = listen(reader, WORK, prefetch_count=2)
    assert drain_until(reader, received, 2) == [1, 2]

    received[0].ack()
    assert drain_until(reader, received, 3) == [1, 2, 3]

    received[1].requeue()
    assert drain_until(reader, received, 4) == [1, 2, 3, 2]
    assert [message.delivery_info["redelivered"] for message in received] == [False, False, False, True]
    reader.release()
    assert receive(connect()) == [2, 3, 4]


def test_a_consumer_keeps_its_leases_while_it_lives_and_loses_them_when_it_is_killed(connect, cluster):
    writer = connect()
    send(writer, 1)
    consumer = cluster.start("consumer", [sys.executable, "-c", CONSUMER], env={"SCHEDULER_LOCK_TIMEOUT": 3})
    consumer.wait_for_log("taken")
    until = time.monotonic() + 4
    wait_until(lambda: store.size("work") or time.monotonic() > until)
    assert (store.size("work"), len(store.bindings("news"))) == (0, 1)

    consumer.kill()
    reader = connect()
    assert drain_until(reader, listen(reader, WORK, no_ack=True), 1) == [1]
    wait_until(lambda: not store.bindings("news"))
    store.sweep()
    assert not [queue for (queue,) in rows(access.BINDINGS) if queue.startswith("mine")]


def end_leases():
    ending = f"UPDATE {access.MESSAGES} SET leased_until = '2000-01-01' WHERE leased_until IS NOT NULL"
    access.run(lambda on: db.script_on(on, [ending], {}))


def test_a_consumer_whose_lease_ran_out_does_not_get_the_message_twice(connect):
    send(writer := connect(), 1)
    received = listen(reader := connect(), WORK)
    drain_until(reader, received, 1)
    end_leases()

    send(writer, 2)

    assert drain_until(reader, received, 2) == [1, 2]
    reader.transport.dispatcher.renew_leases()
    drain(reader)
    for message in received:
        message.ack()
    assert ("work",) not in rows(access.MESSAGES)


def test_a_consumer_loses_its_connection_if_another_has_taken_its_message(connect):
    send(connect(), 1)
    cut_off, other = connect(), connect()
    drain_until(cut_off, listen(cut_off, WORK, prefetch_count=1), 1)
    end_leases()
    drain_until(other, listen(other, WORK), 1)

    cut_off.transport.dispatcher.renew_leases()

    with pytest.raises(cut_off.connection_errors, match="other consumers have taken them"):
        drain(cut_off)
    cut_off.release()
    assert store.size("work") == 0


def test_what_a_temporary_queue_does_not_take_in_time_is_swept(connect, monkeypatch):
    monkeypatch.setattr("tasks_app.broker.channel.TEMPORARY_SECONDS", -1)
    listen(connect(), Queue("slow", NEWS, auto_delete=True), no_ack=True)
    send(connect(), 1, to=NEWS)
    send(connect(), 2)
    assert len(rows(access.MESSAGES)) == 2
    store.sweep()
    assert rows(access.MESSAGES) == [("work",)]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_that_closes_the_connection_leaves_the_parents_queue_alone(connect):
    reader = connect()
    heard = listen(reader, Queue("mine", NEWS, auto_delete=True), no_ack=True)
    if (child := os.fork()) == 0:
        try:
            reader.release()
        finally:
            os._exit(0)
    os.waitpid(child, 0)

    send(connect(), 1, to=NEWS)
    assert drain_until(reader, heard, 1) == [1]


def test_a_message_leaves_at_once_even_from_a_broken_transaction(connect):
    with transaction.atomic():
        QueueRow.objects.create(name="once")
        send(connect(), 1)
        with pytest.raises(IntegrityError):
            QueueRow.objects.create(name="once")
        send(connect(), 2)
    assert not QueueRow.objects.exists()
    assert receive(connect()) == [1, 2]


def test_a_coroutine_can_send(connect):
    async def main():
        send(connect(), 1)

    asyncio.run(main())
    assert receive(connect()) == [1]


@pytest.mark.postgres
def test_a_sender_uses_its_own_connection_and_keeps_no_other(connect):
    def sessions():
        return db.query("SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'client backend'")[0][0]

    before, writer = sessions(), connect()
    send(writer, 1)
    with transaction.atomic():
        send(writer, 2)
    db.query("SET default_transaction_read_only = on")
    send(writer, 3)
    database.close()
    wait_until(lambda: sessions() <= before)
    assert receive(connect()) == [1, 2, 3]


@pytest.mark.postgres
def test_consumers_and_senders_outlast_a_restart_and_a_sender_raises_meanwhile(connect, backend):
    writer, reader = connect(), connect()
    heard = listen(reader, Queue("mine", NEWS, auto_delete=True), no_ack=True)
    send(writer, 1, to=NEWS)
    drain_until(reader, heard, 1)
    backend.postgres.stop()
    try:
        with pytest.raises(OperationalError):
            Producer(writer).publish(2, exchange=NEWS, retry=True, retry_policy={"max_retries": 0})
    finally:
        backend.postgres.start()
        database.close()
    send(writer, 3, to=NEWS)
    assert drain_until(reader, heard, 2) == [1, 3]
