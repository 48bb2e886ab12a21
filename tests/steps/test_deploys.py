"""A worker neither skips nor fails a step or a callback that only newer code can run."""

import pytest
from django.db.models.functions import Now

from tasks_app import Batch, Concurrency, jobs, task
from tasks_app.core import registry
from tasks_app.models import FutureTask, Job, TaskRun, Worker, WorkerTask
from tasks_app.worker import inline
from tests.sample.basics import add
from tests.sample.step_kinds import visit
from tests.support.waiting import wait_until

pytestmark = pytest.mark.django_db(transaction=True)

AGENT = {"model": "auth.User", "criteria": {"is_staff": True}, "action": "delete"}


@task(type="deploys.fraud_check")
def fraud_check(batch_id=None):
    pass


@task(type="deploys.charge", queue="payments", attempts=3, atomic=True, limits=[Concurrency(1, key="{shop}")])
def charge(shop):
    pass


def look_again():
    FutureTask.objects.update(execution_time=Now())
    inline.run_due()


def ended():
    return list(TaskRun.objects.order_by("id").values_list("type", "status"))


@pytest.mark.parametrize("owner", ["job", "batch"])
def test_a_task_that_an_older_worker_lacks_waits_for_a_newer_one(monkeypatch, owner):
    if owner == "job":
        jobs.run(jobs.define("order", steps=[jobs.Call(add, a=1), jobs.Call(fraud_check)]))
    else:
        with Batch("order", on_success=fraud_check) as batch:
            add.using(batch=batch).enqueue(1)
    with monkeypatch.context() as older:
        older.delitem(registry._types, fraud_check.type)
        inline.run_due()
    assert ended() == [(add.type, "succeeded")]

    look_again()

    assert ended() == [(add.type, "succeeded"), (fraud_check.type, "succeeded")]


@pytest.mark.parametrize(
    ("kind", "data", "cause"),
    [
        ("command", {"command": "rebuild_index"}, "no management command 'rebuild_index'"),
        ("shell", {"command": "true", "nice": 5}, "no field 'nice'"),
        ("generic_agent", AGENT | {"model": "auth.Badge"}, "no model 'auth.Badge'"),
        ("generic_agent", AGENT | {"exclude": {"is_vip": True}}, "no field 'is_vip'"),
        ("generic_agent", AGENT | {"exclude": {"groups__is_vip": True}}, "no field 'is_vip'"),
        ("generic_agent", AGENT | {"action": "call", "task": "shop.greet"}, "'shop.greet'"),
        ("generic_agent", AGENT | {"action": "call", "task": visit.type, "arguments": {"new": 1}}, "'new'"),
    ],
)
def test_a_step_that_names_newer_code_is_left_to_others_and_then_fails(settings, kind, data, cause):
    job = jobs.define("nightly", steps=[jobs.Call(add, a=1)])
    Job.objects.update(steps=[{"type": f"belfry.{kind}", "data": data, "options": {}}])
    run = jobs.run(job)
    inline.run_due()
    assert (jobs.get_run(run).status, ended()) == ("running", [])

    settings.SCHEDULER_UNKNOWN_TYPE_GRACE = 0.001
    look_again()

    assert jobs.get_run(run).status == "failed"
    assert cause in jobs.get_run(run).error


@pytest.mark.parametrize("first_steps", [[], [jobs.Call(add, a=1)]], ids=["first", "later"])
def test_a_step_that_older_code_has_enqueued_keeps_what_its_task_declares(monkeypatch, first_steps):
    job = jobs.define("order", steps=[*first_steps, jobs.Call(charge, shop="north")], options={"priority": 5})
    columns = "name", "queue", "priority", "attempts", "options", "keys", "is_retry"

    def waiting_step():
        inline.run_due(lambda queue: queue == "default")
        return WorkerTask.objects.values(*columns).first()

    jobs.run(job)
    usual = waiting_step()
    inline.run_due()

    with monkeypatch.context() as older:
        older.delitem(registry._types, charge.type)
        run = jobs.run(job)
        waiting_step()
    FutureTask.objects.update(execution_time=Now())

    assert waiting_step() == usual
    assert (usual["queue"], usual["priority"], usual["attempts"]) == ("payments", 5, 3)
    inline.run_due()
    assert jobs.get_run(run).status == "succeeded"


def test_such_a_step_waits_in_a_queue_that_the_newest_worker_serves(cluster, monkeypatch):
    cluster.worker(concurrency=1, queues="mail")
    wait_until(Worker.objects.alive().exists)
    job = jobs.define("sums", steps=[jobs.Call(add, a=1)])
    monkeypatch.delitem(registry._types, add.type)
    jobs.run(job)
    wait_until(WorkerTask.objects.filter(queue="default").exclude(headers__contains="draft").exists)
