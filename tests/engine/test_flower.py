import pytest

from tasks_app import TaskCancelled
from tasks_app.celery.periodic.calls import publish
from tasks_app.models import TaskRun
from tests.sample import admin_pages, adopted, basics
from tests.support import journal
from tests.support.cluster import CELERY
from tests.support.waiting import wait_until


def test_flower_shows_each_task_under_its_own_type_and_can_revoke_it(cluster):
    flower = cluster.flower()
    cluster.worker(concurrency=1, args=["--task-events"])
    wait_until(lambda: basics.echo.enqueue().wait(30) is None and flower.api.tasks())

    sums = basics.add.enqueue_many({"a": number, "b": 1} for number in range(50))
    secret = basics.echo.enqueue({"password": "hunter2"})
    failure = basics.fail.enqueue("No luck with token=hunter2")
    slow = basics.mark.enqueue(gate="never")

    def shown(handle):
        return flower.api.tasks().get(f"belfry-{handle.id}", {})

    wait_until(lambda: len(flower.api.tasks(taskname=basics.add.type, state="SUCCESS")) == 50)
    assert (shown(sums[7])["kwargs"], shown(sums[7])["result"]) == ('{"a":7,"b":1}', "8")
    wait_until(lambda: shown(failure).get("state") == "FAILURE")
    assert shown(failure)["exception"] == "ValueError: No luck with token=********"
    wait_until(lambda: shown(secret).get("state") == "SUCCESS")
    assert "hunter2" not in str(shown(secret))
    assert all(task["name"].startswith("tests.sample.") for task in flower.api.tasks().values())

    journal.wait_for("start")
    wait_until(lambda: shown(slow).get("state") == "STARTED")
    flower.api.revoke(f"belfry-{slow.id}", terminate=True)
    with pytest.raises(TaskCancelled):
        slow.wait(30)
    wait_until(lambda: shown(slow)["state"] == "REVOKED")


def test_flower_shows_no_task_as_started_that_has_gone_to_the_broker(cluster):
    flower = cluster.flower()
    cluster.worker(concurrency=1, queues=["default", "celery"], args=["--task-events"])
    wait_until(lambda: basics.echo.enqueue().wait(30) is None and flower.api.tasks())

    sender = publish.enqueue("other.project.task", [], {}, {"queue": "theirs"})
    leaver = admin_pages.retry_through_the_broker.delay()

    def state(task_id):
        return flower.api.tasks().get(task_id, {}).get("state")

    wait_until(lambda: TaskRun.objects.filter(status="forwarded").count() == 2)
    wait_until(lambda: state(f"belfry-{sender.id}") == "SUCCESS")
    wait_until(lambda: state(leaver.id) == "RETRY")


@pytest.mark.postgres
def test_flower_shows_a_call_as_pending_that_waits_at_the_broker(cluster, tmp_path):
    (tmp_path / "theirs.py").write_text(
        "import celery, os\napp = celery.Celery(broker=os.environ['CELERY_BROKER_URL'])\n"
    )
    flower = cluster.flower()
    command = [*CELERY[:3], "-A", "theirs", "worker", "-Q", "old", "-P", "solo", "--without-mingle"]
    # It says nothing to Flower, not even that it discards the call.
    quiet = {"DJANGO_SETTINGS_MODULE": None, "CELERY_CONFIG_MODULE": "quiet"}
    (tmp_path / "quiet.py").write_text("event_exchange = 'unheard'\n")
    cluster.start("theirs", command, quiet, cwd=tmp_path)
    cluster.worker(concurrency=1, queues=["default", "celery"], args=["--task-events"])
    wait_until(lambda: basics.echo.enqueue().wait(30) is None and flower.api.tasks())

    call = adopted.note.apply_async(["theirs"], queue="old")

    wait_until(lambda: flower.api.tasks().get(call.id, {}).get("sent"))
    shown = flower.api.tasks()[call.id]
    assert (shown["state"], shown["started"]) == ("PENDING", None)
