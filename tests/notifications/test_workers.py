"""Failure mail from real workers."""

import pytest

from tasks_app import jobs
from tasks_app.models import Notification, TaskRun, WorkerTask
from tests.sample.basics import die, mark
from tests.sample.unruly import maybe_fail
from tests.support.waiting import wait_until


def all_is_mailed():
    return not WorkerTask.objects.exists() and not Notification.objects.unsent().exists()


def test_two_workers_mail_a_flood_once_when_the_mail_server_is_back(cluster, smtp):
    smtp.stop()
    for _ in range(2):
        cluster.worker(env={"SCHEDULER_MAIL_RETRY_SECONDS": 0.2})
    maybe_fail.enqueue_many([{"error": "Broken."}] * 50)
    wait_until(lambda: TaskRun.objects.filter(status="failed").count() == 50)
    maybe_fail.enqueue().wait(60)
    wait_until(Notification.objects.filter(delivery_error__contains="ConnectionRefusedError").exists)

    smtp.start()

    wait_until(all_is_mailed)
    headings = ["Run Failed"] * 5 + ["Digest, 45 more alerts", "Run Recovered"]
    assert [message["Subject"] for message in smtp.messages] == [
        f"Scheduler {heading}: {maybe_fail.type}" for heading in headings
    ]


@pytest.mark.quick_on_sqlite
def test_every_kind_of_final_failure_is_mailed_once(cluster, smtp):
    cluster.worker(env={"SCHEDULER_UNKNOWN_TYPE_GRACE": 0.1})
    poison = die.using(maximum_parallel_instances=1)
    poison.enqueue()
    mark.using(timeout=0.1).enqueue(gate="never")
    WorkerTask.objects.create(type="gone.away", data={})
    jobs.run(jobs.define("killed", steps=[jobs.Call(die)], notify=["owner@example.com"]))

    wait_until(lambda: len(smtp.messages) >= 5 and all_is_mailed())

    mails = {message["Subject"].split()[-1]: message for message in smtp.messages}
    assert (len(smtp.messages), len(mails)) == (5, 4)
    assert "3 times with this task" in mails[die.type].get_content()
    assert "Timed out after 0.1 s" in mails[mark.type].get_content()
    assert "No worker knew" in mails["gone.away"].get_content()
    assert "Worker lost" in mails["killed"].get_content()
    assert sorted(message["To"] for message in smtp.messages) == ["ops@example.com"] * 4 + [
        "owner@example.com"
    ]
    assert poison.enqueue(times=0).wait(60) is None
