"""A task that misbehaves hurts no other, not even in its own batch."""

import pytest
from django.contrib.auth.models import Group

from tasks_app import TaskFailed
from tasks_app.models import Notification, TaskRun
from tests.sample.basics import add
from tests.sample.concurrent import share_claims
from tests.sample.unruly import commit, swallow_timeout
from tests.support import journal
from tests.support.waiting import wait_until

FAILING = {
    "exit": "SystemExit: 3",
    "unserialisable": "The result is of type object",
    "huge": "SCHEDULER_MAX_PAYLOAD_BYTES",
    "surrogate result": "lone surrogate",
    "NUL error": "a\ufffdb",
    "surrogate error": "a\\ud800b",
    "huge error": "characters left out",
    "unprintable error": "Unprintable",
    "published bytes": "takes text, not bytes",
    "output of another type": "TypeError",
    "exit code of another type": "Error",
    "open atomic": "left a transaction open",
    "open BEGIN": "left a transaction open",
}
SUCCEEDING = {
    "NUL result": "a\0b",
    "bad output": None,
    "fork and exit": 7,
    "fork and return": 0,
    "autocommit off": None,
    "close": None,
    "close raw": None,
}


def among_good_ones(misdeeds):
    """Run each misdeed between two good tasks. Return the runs of the bad, by misdeed, and of the good."""
    order = ["nothing", *(each for misdeed in misdeeds for each in (misdeed, "nothing"))]
    handles = commit.enqueue_many({"misdeed": misdeed} for misdeed in order)
    wait_until(lambda: not any(handle.status.is_live for handle in handles), timeout=150)
    runs = [handle.run for handle in handles]
    return dict(zip(misdeeds, runs[1::2], strict=True)), runs[::2]


def test_bad_results_errors_and_connections_stay_with_their_task(cluster):
    cluster.worker(concurrency=1)
    share_claims.enqueue().wait(60)

    bad, good = among_good_ones([*SUCCEEDING, *FAILING])

    assert [(run.status, run.error) for run in good] == [("succeeded", "")] * len(good)
    for misdeed, error in FAILING.items():
        assert (bad[misdeed].status, error in bad[misdeed].error) == ("failed", True), bad[misdeed].error
    for misdeed, result in SUCCEEDING.items():
        assert (bad[misdeed].status, bad[misdeed].result) == ("succeeded", result), bad[misdeed].error
    assert bad["bad output"].output == "a\ufffdb\\ud800"
    assert Group.objects.count() == len(good)
    reports = Notification.objects.exclude(kind="recovery")
    wait_until(lambda: sum(reports.values_list("count", flat=True)) == len(FAILING))
    noted = journal.entries("misdeed")
    assert len(noted) == TaskRun.objects.filter(type=commit.type).count() == len(good) + len(bad)
    assert len({entry.pid for entry in noted}) == 1
    assert len({entry.token for entry in noted}) < len(noted), "No two tasks shared a batch."


@pytest.mark.once
def test_a_task_that_takes_its_process_along_is_the_only_one_to_fail(cluster):
    cluster.worker()

    bad, good = among_good_ones(["segfault", "hard exit"])

    assert [run.status for run in good] == ["succeeded"] * 3
    assert [(run.status, "3 times" in run.error) for run in bad.values()] == [("lost", True)] * 2


@pytest.mark.once
def test_a_swallowed_timeout_is_still_a_timeout(cluster):
    cluster.worker(concurrency=1, env={"SCHEDULER_STOP_GRACE": 0.5})
    swallowers = swallow_timeout.enqueue_many([{"and_go_on": False}, {"and_go_on": True}])
    neighbour = add.enqueue(1)

    for handle in swallowers:
        with pytest.raises(TaskFailed, match=r"Timed out after 0\.2 s"):
            handle.wait(60)

    assert neighbour.wait(60) == 1
    assert TaskRun.objects.count() == 3
