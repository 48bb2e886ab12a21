"""Whatever is given as an argument, a call either takes it or refuses it with Belfry's own error."""

from contextlib import suppress
from datetime import timedelta

import pytest
from django.db import transaction

from tasks_app import scheduler_db as db
from tasks_app import summaries, testing
from tasks_app.exceptions import BelfryError
from tasks_app.workflows import Flow, JobQueue, Step, Workflow, WorkflowHandle, steps
from tests.sample.flows import first, patient

pytestmark = [pytest.mark.once, pytest.mark.django_db]

JUNK = (None, True, -1.5, 10**30, "\0", b"x", [[]], {"meta": 1, 2: 3}, object())
CRON, TIME = "0 3 * * *", "2040-01-01 09:00:00"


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
        (db.schedule_task, "T", {}, "n", 1, 1, TIME),
        (db.task_lock, 1, 1, 1),
        (db.task_lock_update, [1], 1, 1),
        (db.task_delete, 1, 1, 1),
        (db.recurrent_task_execute, 1, 1, "n", "T", TIME, {}, 1),
        (db.recurrent_task_summary, "T", "shown", {"n": CRON}),
        (db.recurrent_task_worker_info_set, 1, 1, 1),
        (db.next_event_get, CRON, TIME),
        (db.next_event_list, CRON, TIME, TIME),
        (summaries.future, 1),
        (lambda queue, after: testing.run_due(queue, after=after), "q", timedelta(0)),
        (testing.assert_not_enqueued, "tasks_app.hello"),
    ]


def workflow_calls():
    handle, flow = patient.start(), Flow({"meta": {}, "data": {}})
    return [
        (Workflow, "junk", [first]),
        (lambda action, name: Step(action, name=name), first, "n"),
        (lambda options, key, rank: patient.start(options, key=key, priority=rank, user=rank), {}, 1, "low"),
        (patient.start_many, [{}]),
        (patient.get, 1),
        (lambda *names: WorkflowHandle(*names).cancel(), "0" * 32, "jobqueue"),
        (lambda name, data, event_id: handle.send_event(name, data, event_id=event_id), "go", {}, 1),
        (handle.wait, 0),
        (lambda name, when, key: flow.wait_for(name, deadline=when, on_deadline=key), "go", None, "fail"),
    ]


def jobqueue_calls():
    jobs, message = JobQueue("junk"), {"data": {"command": "c"}}
    jobs.create_job(message)
    tag = jobs.queue("elsewhere", message)
    return [
        (JobQueue, "name"),
        (jobs.create_job, {}),
        (jobs.get_job, "id"),
        (jobs.update_job, message, "new"),
        (jobs.lock_job, message, "lock"),
        (jobs.find_job, "by_order", 1),
        (jobs.rebuild_view, "by_order"),
        (jobs.remove_items, {}, "a"),
        (lambda listed: jobs.remove_items({"domains": listed}, "a"), []),
        (jobs.queue, "elsewhere", message, "back", "exchange"),
        (jobs.start_job, "patient", {}, "low"),
        (lambda log: jobs.log_worker({"meta": {"id": 1, "log": log}}), []),
        (lambda seconds: jobs.create_job({"meta": {"wait_seconds": seconds}}), 1),
        (lambda given: jobs.dequeue(given, 0), tag),
    ]


@pytest.mark.parametrize("calls", [scheduler_db_calls, workflow_calls, jobqueue_calls])
def test_no_other_error_escapes(calls, monkeypatch):
    monkeypatch.setattr(steps, "plans", dict(steps.plans))
    escaped = []
    for function, *usual in calls():
        for position in range(len(usual)):
            for junk in JUNK:
                arguments = [*usual[:position], junk, *usual[position + 1 :]]
                try:
                    with suppress(BelfryError), transaction.atomic():
                        function(*arguments)
                except Exception as error:
                    escaped.append(f"{function.__name__}{arguments}: {error!r}")

    assert "\n".join(escaped) == ""
