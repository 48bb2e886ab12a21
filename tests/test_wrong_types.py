"""Whatever is given as an argument, a call raises no error but Belfry's own, and it refuses a wrong type."""

from datetime import timedelta
from types import NoneType
from typing import NamedTuple

import pytest
from django.db import transaction

from tasks_app import jobs, summaries, testing
from tasks_app import scheduler_db as db
from tasks_app.exceptions import BelfryError, InvalidInput, NotFound, WaitTimeout, WrongState
from tasks_app.workflows import Flow, JobQueue, Step, Workflow, WorkflowHandle, steps
from tests.sample.flows import first, patient

pytestmark = [pytest.mark.once, pytest.mark.django_db]

WRONG_TYPES = (object(), 1j)
ODD_VALUES = (None, True, -1.5, 10**30, "\0", b"x", [[]], {"meta": 1, 2: 3})
CRON, TIME = "0 3 * * *", "2040-01-01 09:00:00"


class Anything(NamedTuple):
    """An argument that is ignored, or gives the empty answer, when its type is wrong."""

    usual: object


def scheduler_db_calls():
    by_id = (
        "task_get",
        "future_task_get",
        "future_task_delete",
        "recurrent_task_get",
        "recurrent_task_delete",
    )
    by_type = ("task_list", "future_task_list", "recurrent_task_list", "recurrent_task_unlock_expired")
    by_holder = ("future_task_to_execute", "cron_task_to_execute", "generic_agent_task_to_execute")
    return [
        *((getattr(db, name), 1) for name in by_id),
        *((getattr(db, name), "T") for name in by_type),
        *((getattr(db, name), 1, 1) for name in by_holder),
        (db.schedule_task, "T", {}, "n", 1, Anything(1), TIME),
        (db.task_lock, 1, 1, 1),
        (db.task_lock_update, [1], 1, 1),
        (db.task_delete, 1, 1, 1),
        (db.recurrent_task_execute, 1, 1, "n", "T", TIME, {}, Anything(1)),
        (db.recurrent_task_summary, "T", "shown", {"n": CRON}),
        (db.recurrent_task_worker_info_set, 1, Anything(1), 1),
        (db.next_event_get, CRON, TIME),
        (db.next_event_list, CRON, TIME, TIME),
        (summaries.future, 1),
        (lambda queue, after: testing.run_due(queue, after=after), "q", timedelta(0)),
        (testing.assert_not_enqueued, "tasks_app.hello"),
    ]


def workflow_calls():
    handle, flow = patient.start(key=1), Flow({"meta": {}, "data": {}})
    return [
        (Workflow, "junk", [first]),
        (lambda action, name: Step(action, name=name), first, "n"),
        (lambda options, key, rank: patient.start(options, key=key, priority=rank, user=rank), {}, 1, "low"),
        (patient.start_many, [{}]),
        (patient.get, 1),
        (lambda *names: WorkflowHandle(*names).cancel(), handle.id, "jobqueue"),
        (lambda name, data, event_id: handle.send_event(name, data, event_id=event_id), "go", {}, 1),
        (handle.wait, 0),
        (lambda name, when, key: flow.wait_for(name, deadline=when, on_deadline=key), "go", None, "fail"),
    ]


def jobqueue_calls():
    client, message = JobQueue("junk"), {"data": {"command": "c"}}
    client.create_job(message)
    tag = client.queue("elsewhere", message)
    return [
        (JobQueue, "name"),
        (client.create_job, Anything({})),
        (client.get_job, Anything("id")),
        (client.update_job, Anything(message), "new"),
        (client.lock_job, Anything(message), "lock"),
        (client.find_job, "by_order", 1),
        (client.rebuild_view, "by_order"),
        (client.remove_items, {}, Anything("a")),
        (lambda listed: client.remove_items({"domains": listed}, "a"), Anything([])),
        (client.queue, "elsewhere", message, "back", "exchange"),
        (client.start_job, "patient", {}, Anything("low")),
        (lambda log: client.log_worker({"meta": {"id": 1, "log": log}}), []),
        (lambda seconds: client.create_job({"meta": {"wait_seconds": seconds}}), 1),
        (lambda given: client.dequeue(given, 0), tag),
    ]


def job_calls():
    steps, record = [jobs.Shell("a")], {"job_name": "r", "schedule_expression": CRON, "command": "SELECT 1"}
    run = jobs.run(jobs.define("a", steps=steps))
    jobs.cancel(run)
    return [
        (lambda name, steps, when: jobs.define(name, steps=steps, schedule=when), "b", steps, CRON),
        (lambda job, tenant: jobs.get(job, tenant=tenant), "a", None),
        (lambda job, by, version: jobs.deactivate(job, by=by, expected_version=version), "a", None, 1),
        (jobs.restore, "a", 1),
        (jobs.delete, "a"),
        (jobs.wait, run, 0),
        (jobs.records.get, "a"),
        (jobs.records.version, "a", 1),
        (jobs.records.write, record),
        (jobs.Shell, "a", "/", {}, "", ""),
    ]


def error_of(function, arguments):
    with transaction.atomic():
        try:
            function(*arguments)
        except Exception as error:
            return error
        finally:
            transaction.set_rollback(True)


@pytest.mark.parametrize("calls", [scheduler_db_calls, workflow_calls, jobqueue_calls, job_calls])
def test_a_wrong_type_is_refused_and_no_other_error_escapes(calls, monkeypatch):
    monkeypatch.setattr(steps, "plans", dict(steps.plans))
    faults = []
    for function, *given in calls():
        usual = [each.usual if isinstance(each, Anything) else each for each in given]
        # The usual arguments must pass, or a refusal would say nothing about the one that was replaced.
        trials = [(usual, WaitTimeout | WrongState | None)]
        for position, argument in enumerate(given):
            refusal = NoneType if isinstance(argument, Anything) else InvalidInput | NotFound
            for values, expected in (WRONG_TYPES, refusal), (ODD_VALUES, BelfryError | None):
                trials += [([*usual[:position], value, *usual[position + 1 :]], expected) for value in values]
        for arguments, expected in trials:
            if not isinstance(error := error_of(function, arguments), expected):
                faults.append(f"{function.__name__}{arguments}: {error!r}")

    assert not faults, "\n".join(faults)
