"""One chain wraps enqueueing, and one each attempt."""

import os
from datetime import timedelta

import pytest

from tasks_app import jobs
from tasks_app.conf import InvalidSetting
from tasks_app.models import TaskRun
from tasks_app.worker import inline
from tests.sample.basics import add, echo_later, fail
from tests.sample.concurrent import threaded
from tests.support import journal

STAMP = "tests.sample.concurrent.Stamp"


@pytest.mark.quick_on_sqlite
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


@pytest.mark.postgres
@pytest.mark.parametrize("atomic", [False, True])
def test_a_step_is_on_record_while_middleware_holds_up_the_next(cluster, atomic):
    cluster.worker(concurrency=1, env={"SCHEDULER_MIDDLEWARE": "tests.sample.concurrent.SlowForSecondSteps"})
    steps = [jobs.Call(add, a=1), jobs.Call(add, a=2)]
    run = jobs.run(jobs.define("two", steps=steps, options={"atomic": atomic}))
    journal.wait_for("enqueueing")

    assert [each.status for each in TaskRun.objects.all()] == ["succeeded"]
    if not atomic:  # That waits on its own thread.
        assert add.enqueue(1).wait(60) is not None
    journal.open_gate("middleware")
    assert jobs.wait(run, timeout=60).status == "succeeded"


@pytest.mark.django_db
def test_runs_go_on_through_middleware_in_a_test_s_transaction(settings):
    settings.SCHEDULER_MIDDLEWARE = [STAMP]
    run = jobs.run(jobs.define("two", steps=[jobs.Call(add, a=1), jobs.Call(add, a=2)]))
    inline.run_due()
    assert (jobs.get_run(run).status, len(journal.entries("wrapped"))) == ("succeeded", 2)


@pytest.mark.parametrize(
    ("path", "cause"), [("no.such.Thing", "No module named"), ("os.sep", "is no tasks_app")]
)
def test_a_wrong_path_is_named(settings, path, cause):
    with pytest.raises(InvalidSetting, match=cause):
        settings.SCHEDULER_MIDDLEWARE = [path]
