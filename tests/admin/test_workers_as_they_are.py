"""Pages, health and commands say of workers what their claims would do."""

import json
import signal
from datetime import timedelta
from io import StringIO

import pytest
from django.core.management import call_command
from django.utils import timezone

from tasks_app import TaskHandle
from tasks_app.models import Worker, WorkerTask
from tasks_app.observability import rollup
from tasks_app.operations.monitoring import counts, health
from tests.sample import adopted
from tests.sample.basics import add, mark
from tests.support import journal
from tests.support.pages import ROOT, post, read
from tests.support.waiting import wait_until


def page_of(client, handle):
    return read(client, f"workertask/{handle.id}/change/")


def shown_by_command(handle):
    call_command("tasks", "show", str(handle.id), "--json", stdout=(output := StringIO()))
    return json.loads(output.getvalue())


def workers_by_queue():
    return {queue.name: queue.workers for queue in counts.queue_states(timezone.now())}


def test_a_celery_call_that_no_worker_takes_waits_for_no_slot(cluster, admin_client):
    cluster.worker(concurrency=1)
    call = TaskHandle.of(adopted.plus.apply_async((1, 2), queue="scans"))
    behind = add.using(queue="scans").enqueue(1)
    assert add.using(queue="sums").enqueue(1).wait(60) == 1
    WorkerTask.objects.update(due_time=timezone.now() - timedelta(hours=1))

    no_taker = "No worker takes Celery's calls from the queue “scans”."
    assert no_taker in page_of(admin_client, call)
    assert no_taker in shown_by_command(call)["obstacles"][0]
    assert f"It waits behind task {call.id}, a Celery call" in page_of(admin_client, behind)
    assert "free slot" not in page_of(admin_client, call) + page_of(admin_client, behind)
    assert (workers_by_queue(), health.unserved_queues()) == ({"default": 1, "scans": 0}, {"scans"})
    assert "that no worker serves: scans" in read(admin_client, "")
    [problem] = health.database_problems()
    assert "no worker takes those from this queue" in problem
    assert 'field-celery_calls">default<' in read(admin_client, "worker/")

    call.cancel()
    assert behind.wait(60) == 1


def test_a_worker_that_is_stopping_serves_no_queue(cluster, admin_client):
    worker = cluster.worker(concurrency=1)
    running = mark.enqueue(gate="go")
    journal.wait_for("start")
    assert "<strong>Healthy." in read(admin_client, "")

    worker.signal(signal.SIGTERM)
    wait_until(Worker.objects.filter(is_stopping=True).exists)
    waiting = add.enqueue(1)

    assert "Not healthy.</strong> Every worker is stopping" in read(admin_client, "")
    assert ">stopping</span>" in read(admin_client, "worker/")
    assert "No worker serves the queue “default”." in page_of(admin_client, waiting)
    assert workers_by_queue() == {"default": 0}
    assert "silent" not in page_of(admin_client, running)


def test_the_task_of_a_silent_worker_is_not_plainly_running(cluster, admin_client, settings):
    worker = cluster.worker(concurrency=1)
    handle = mark.enqueue(gate="never")
    journal.wait_for("start")
    paths = "workertask/", "workertask/all/", f"workertask/{handle.id}/change/"
    assert not any("worker silent" in read(admin_client, path) for path in paths)

    cluster.freeze_between_writes(worker)
    worker.kill()
    settings.SCHEDULER_LOCK_TIMEOUT = 1
    wait_until(lambda: not Worker.objects.alive().exists() and shown_by_command(handle)["obstacles"])

    assert all("worker silent" in read(admin_client, path) for path in paths)
    call_command("tasks", "list", stdout=(listed := StringIO()))
    assert "running, worker silent" in listed.getvalue()
    assert "Its worker has gone silent" in shown_by_command(handle)["obstacles"][0]


@pytest.mark.once
def test_a_pause_says_that_tasks_may_expire(admin_client):
    hurried = add.using(expires="10m").enqueue(1)

    for path, fields in {
        "taskrun/types/": {"type": add.type, "pause": ""},
        "queue/": {"queue": "default", "switch": "pause"},
    }.items():
        assert "A pause does not stop the clock" in read(admin_client, path)
        assert "may expire meanwhile" in post(admin_client, path, fields).text
    assert "It expires unless it starts within 10 minutes of being due." in page_of(admin_client, hurried)


def test_attempts_that_celery_retries_after_an_error_count_as_failed(cluster, admin_client):
    cluster.worker(concurrency=1)
    assert adopted.flaky.delay(1).get(timeout=60) == adopted.flaky.delay(1).get(timeout=60) == "at last"
    adopted.move_on.delay()  # It asks for a retry with no error, in a queue that nobody takes it from.

    def numbers():
        rollup.roll_up()
        rows = admin_client.get(ROOT + "taskrun/types/").context["rows"]
        return {row.name: (row.numbers.failures, row.numbers.runs) for row in rows if row.numbers.runs}

    wait_until(lambda: sum(runs for _, runs in numbers().values()) == 4)
    assert numbers() == {adopted.flaky.name: (1, 3), adopted.move_on.name: (0, 1)}
    assert "ConnectionError: no luck" in read(admin_client, "taskrun/?outcome=failures")
    assert "No failure is waiting" in read(admin_client, "taskrun/failures/")
