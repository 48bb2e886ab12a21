import pytest

from tasks_app import TaskCancelled
from tests.sample import basics
from tests.support import journal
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
