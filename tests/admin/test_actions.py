import pytest
from django.contrib.admin.models import LogEntry
from django.db.models import Model

from tasks_app import jobs, testing
from tasks_app.engine import control
from tasks_app.models import JobRun, TaskRun, WorkerTask
from tasks_app.operations.acting import action_log, bulk_action
from tasks_app.workflows import Workflow
from tests.sample.basics import add, fail
from tests.support.pages import act
from tests.support.statements import round_trips


def logged():
    return {int(pk) for pk in LogEntry.objects.values_list("object_id", flat=True)}


def cut_short(monkeypatch, module, name):
    """Let the function work once, and end the request at its second call."""
    real, calls = getattr(module, name), []

    def dying(*arguments):
        if calls:
            raise TimeoutError
        calls.append(arguments)
        return real(*arguments)

    monkeypatch.setattr(module, name, dying)


@pytest.mark.parametrize(
    "place", [(control, "owned_ids"), (action_log, "record")], ids=["midway", "before the log"]
)
def test_an_action_that_is_cut_short_leaves_whole_rows_and_logs_those(admin_client, monkeypatch, place):
    *untouched, newest = [jobs.run(jobs.define(name, steps=[jobs.Call(add, a=1)])) for name in "abc"]
    cut_short(monkeypatch, *place)
    monkeypatch.setattr(bulk_action, "ROWS_TOGETHER", 1)

    with pytest.raises(TimeoutError):
        act(admin_client, "jobrun", "cancel", *untouched, newest, confirmed="")

    assert (logged(), jobs.get_run(newest).status) == ({newest.pk}, "cancelled")
    assert set(JobRun.objects.unfinished().filter(cancel_requested=False)) == set(untouched)
    assert WorkerTask.objects.count() == 2


@pytest.mark.once
def test_retrying_more_runs_takes_no_more_statements(admin_client):
    def statements_for(count):
        fail.enqueue_many([{}] * count)
        runs = testing.run_due(allow_failures=True)
        with round_trips() as queries:
            assert f"Retried {count} task runs" in act(admin_client, "taskrun", "retry", *runs)
        WorkerTask.objects.all().delete()
        return len(queries)

    few = statements_for(2)
    assert statements_for(20) <= few


def stand_still(flow):
    pass


@pytest.mark.once
def test_no_action_reads_its_rows_one_by_one(admin_client, monkeypatch):
    """It would, for a field that `action_fields` lacks."""
    job = jobs.define("a", steps=[jobs.Call(add, a=1)])
    flow = Workflow("acted on", [stand_still]).start({}).run
    rows = {"jobrun": jobs.run(job), "workflowrun": flow, "job": job}
    monkeypatch.setattr(Model, "refresh_from_db", lambda row, **given: pytest.fail(f"{type(row)}: {given}"))

    for page, actions in {
        "jobrun": ["cancel", "resume", "cancel", "run_again"],
        "workflowrun": ["cancel", "resume"],
        "job": ["run_now", "deactivate", "activate", "delete"],
    }.items():
        for action in actions:
            assert 'class="success"' in act(admin_client, page, action, rows[page], confirmed=""), action


@pytest.mark.once
def test_a_retry_that_a_limit_refuses_is_reported_and_not_logged(admin_client):
    for _ in range(2):
        fail.using(maximum_parallel_instances=1).enqueue()
        testing.run_due(allow_failures=True)
    first, second = TaskRun.objects.order_by("id")

    page = act(admin_client, "taskrun", "retry", first, second)

    assert f"”: {fail.type} is limited to 1" in page
    assert (logged(), WorkerTask.objects.count()) == ({first.pk}, 1)
