"""The embedded broker, through kombu."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from kombu import Connection, Consumer, Exchange, Producer, Queue

from tests.sample import plain_celery
from tests.support.cluster import ROOT
from tests.support.processes import Process
from tests.support.waiting import wait_until

TRANSPORT = "scheduler_project.broker:Transport"
WORK = Queue("work", Exchange("work"), routing_key="work")
NEWS = Exchange("news", type="fanout")

LISTENER = f"""
import sys, time
from kombu import Connection, Exchange, Queue
connection = Connection(transport="{TRANSPORT}", transport_options={{"folder": sys.argv[1]}})
Queue("mine", Exchange("news", type="fanout"), auto_delete=True)(connection).declare()
with connection.Consumer(Queue("work"), on_message=lambda message: print("taken", flush=True)):
    connection.drain_events()
    time.sleep(600)
"""


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "broker"


@pytest.fixture
def connect(folder):
    opened = []

    def connect():
        opened.append(Connection(transport=TRANSPORT, transport_options={"folder": str(folder)}))
        return opened[-1]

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


def drain(connection):
    with suppress(TimeoutError):
        while True:
            connection.drain_events(timeout=0)


def bodies(messages):
    return [message.payload for message in messages]


def receive(connection, queue=WORK):
    received = listen(connection, queue, no_ack=True)
    drain(connection)
    return bodies(received)


def files_in(folder):
    return [path for path in folder.rglob("*") if not path.is_dir()]


def test_concurrent_writers_and_readers_neither_lose_nor_double_a_message(connect):
    def read(connection, writers):
        received = listen(connection, WORK, no_ack=True)
        while not all(writer.done() for writer in writers):
            drain(connection)
        drain(connection)
        return bodies(received)

    with ThreadPoolExecutor(6) as threads:
        writers = [threads.submit(send, connect(), *range(start, 300, 3)) for start in range(3)]
        readers = [threads.submit(read, connect(), writers) for _ in range(3)]

    assert sorted(body for reader in readers for body in reader.result()) == list(range(300))


@pytest.mark.parametrize("name", ["work", "..", "../a b/ü"])
def test_messages_wait_in_order_in_a_queue_of_any_name(connect, folder, name):
    queue = Queue(name, Exchange(name), routing_key=name)
    send(connect(), *range(20), to=queue)

    assert len(files_in(folder / "shared" / "queues")) == 20
    assert receive(connect(), queue) == list(range(20))
    assert [path for path in folder.rglob("*") if path.stat().st_mode & 0o077] == []


def test_a_message_wakes_a_blocked_reader(connect):
    reader = connect()
    received = listen(reader, WORK)
    drain(reader)
    with ThreadPoolExecutor(1) as threads:
        threads.submit(send, connect(), 1)
        reader.drain_events(timeout=60)
    assert bodies(received) == [1]


def test_fanout_reaches_each_listener_and_leaves_nothing_when_there_is_none(connect, folder):
    writer, readers = connect(), [connect(), connect()]
    heard = [
        listen(reader, Queue(f"queue{number}", NEWS, auto_delete=True), no_ack=True)
        for number, reader in enumerate(readers)
    ]
    send(writer, 1, to=NEWS)
    for reader in readers:
        drain(reader)
        reader.release()
    send(writer, 2, to=NEWS)

    assert [bodies(messages) for messages in heard] == [[1], [1]]
    assert files_in(folder) == []


def test_prefetch_is_kept_and_only_unacknowledged_messages_come_back(connect):
    send(connect(), 1, 2, 3, 4)
    reader = connect()
    received = listen(reader, WORK, prefetch_count=2)
    drain(reader)
    assert bodies(received) == [1, 2]

    received[0].ack()
    drain(reader)
    assert bodies(received) == [1, 2, 3]

    received[1].requeue()
    reader.release()
    assert receive(connect()) == [3, 4, 2]


def test_a_killed_listener_loses_its_queue_and_gives_back_what_it_took(connect, folder, tmp_path):
    writer = connect()
    send(writer, 1)
    listener = Process([sys.executable, "-c", LISTENER, folder], tmp_path / "log", cwd=ROOT)
    try:
        listener.wait_for_log("taken")
        send(writer, 2, to=NEWS)
        assert len(list(folder.glob("inboxes/*/queues/*/*"))) == 1
    finally:
        listener.kill()

    send(writer, 3, to=NEWS)

    assert files_in(folder / "inboxes") == []
    assert receive(connect()) == [1]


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
    drain(reader)
    assert bodies(heard) == [1]


def test_a_damaged_message_does_not_block_the_next(connect, folder):
    send(connect(), 1, 2)
    min(folder.glob("shared/queues/*/*")).write_bytes(b"")
    assert receive(connect()) == [2]


@pytest.mark.once
def test_a_late_acknowledged_celery_task_outlives_its_worker(cluster, tmp_path):
    log, gate = tmp_path / "log", tmp_path / "gate"
    first = cluster.worker(concurrency=1)
    plain_celery.note_start_then_wait.delay(str(log), str(gate))
    wait_until(lambda: log.exists() and log.read_text())
    first.kill()
    gate.touch()

    cluster.worker(concurrency=1)

    assert wait_until(lambda: log.read_text() == "started\nstarted\n")
