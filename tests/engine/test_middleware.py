"""One chain wraps enqueueing, and one each attempt."""

import os
from datetime import timedelta

import pytest

from tasks_app import jobs
from tasks_app.conf import InvalidSetting
from tests.sample.basics import add, echo_later, fail
from tests.sample.concurrent import threaded
from tests.support import journal

STAMP = "tests.sample.concurrent.Stamp"


@pytest.mark.once
def test_headers_reach_every_kind_of_attempt(cluster, settings):
    settings.SCHEDULER_MIDDLEWARE = [STAMP]
    cluster.worker(concurrency=1, env={"SCHEDULER_MIDDLEWARE": STAMP})
    handles = [
        add.enqueue(1),
        add.using(run_after=timedelta(milliseconds=1), atomic=True).enqueue(1),
        *threaded.enqueue_many([{}] * 2),
        echo_later.enqueue(),
        fail.using(attempts=2).enqueue(until_attempt=2),
    ]
    jobs.define("stamped", steps=[jobs.Call(add, a=1)])
    jobs.run("stamped")

    wrapped = journal.wait_for("wrapped", len(handles) + 1)

    assert {entry.stamp for entry in wrapped} == {os.getpid()}
    assert {handle.id for handle in handles} < {entry.id for entry in wrapped if entry.id == entry.current}
    assert [entry.error for entry in journal.entries("raised")] == ["It broke."]


@pytest.mark.parametrize(
    ("path", "cause"), [("no.such.Thing", "No module named"), ("os.sep", "is no tasks_app")]
)
def test_a_wrong_path_is_named(settings, path, cause):
    with pytest.raises(InvalidSetting, match=cause):
        settings.SCHEDULER_MIDDLEWARE = [path]
