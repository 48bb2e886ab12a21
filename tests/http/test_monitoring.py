import json
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from urllib.error import HTTPError

import pytest
from django.utils import timezone
from prometheus_client.parser import text_string_to_metric_families

from tasks_app import jobs
from tasks_app.engine import queues
from tasks_app.engine.enqueueing import future
from tasks_app.models import FutureTask, RecurrentTask, TaskRun, Tenant, Worker, WorkerTask
from tasks_app.operations.monitoring import health
from tasks_app.schedules import Cron, Every
from tasks_app.worker import inline
from tests.sample.basics import add, fail, mark
from tests.support import journal
from tests.support.cluster import open_url
from tests.support.waiting import wait_until, wait_while

STEPS = [jobs.Call(add, a=1)]


def ago(**length):
    return timezone.now() - timedelta(**length)


def ask(web, user=None, path="/healthz"):
    try:
        response = open_url(web.url + path, user and f":{user.token}")
    except HTTPError as refusal:
        response = refusal
    with response:
        return response.status, response.read().decode()


def problems(web, user):
    status, body = ask(web, user)
    found = json.loads(body).get("problems", ["No answer in time."])
    assert status == (503 if found else 200)
    return "\n".join(found)


def test_overdue_jobs_are_named_but_not_all_of_them(db):
    tenant = Tenant.objects.create(name="acme")
    definition = {"schedule": Cron("0 3 1 1 *"), "steps": STEPS, "tenant": tenant}
    first, *_ = jobs.define_many({"name": f"job {number}", **definition} for number in range(8))
    RecurrentTask.objects.update(next_execution_time=ago(seconds=5))
    assert health.check() == []

    RecurrentTask.objects.update(next_execution_time=ago(minutes=2))
    RecurrentTask.objects.filter(owner_id=first.pk).update(next_execution_time=ago(hours=1))
    [problem] = health.check()
    assert problem.startswith("Schedules overdue by up to 1:00:")
    assert "(8 in all): 'job 0 (acme)', " in problem
    assert (problem.count("'job "), problem.endswith("No beat is running.")) == (5, True)


def test_a_long_queue_is_healthy_while_it_moves_or_is_paused(db):
    add.enqueue(1)
    inline.run_due()
    add.enqueue(2)
    WorkerTask.objects.update(due_time=ago(hours=1))
    assert health.check() == []

    TaskRun.objects.update(finished_at=ago(minutes=6))
    [problem] = health.check()
    assert problem.startswith("Queue 'default' is not moving")
    assert problem.endswith("No worker serves it.")

    queues.pause("default")
    assert health.check() == []


def test_a_deferred_task_waits_only_from_its_time(db):
    add.using(run_after=timedelta(hours=1)).enqueue(1)
    FutureTask.objects.update(create_time=ago(days=1))
    assert health.check() == []

    FutureTask.objects.update(execution_time=ago(hours=1))
    [problem] = health.check()
    assert problem.endswith("(1 in all). No worker is running.")

    future.move_due()
    [problem] = health.check()
    assert "has waited 1:00:" in problem


def test_a_long_task_is_healthy_while_its_worker_lives(db):
    add.enqueue(1)
    WorkerTask.objects.update(lock_token=1, lock_time=ago(hours=1), worker="one")
    Worker.objects.create(id="one", host="here", pid=1)
    assert health.check() == []

    Worker.objects.update(last_seen=ago(minutes=10))
    assert "gone silent" in health.check()[0]


@pytest.mark.once
def test_only_an_operator_learns_the_details(client, ada, account):
    member = account("bob", "view_job", tenant=Tenant.objects.create(name="acme"))
    outsider, in_no_tenant = account("eve", "access_all_tenants"), account("sam", "view_job")
    assert client.get("/healthz").json() == {"healthy": True}
    jobs.define("payroll", schedule=Cron("0 3 1 1 *"), steps=STEPS)
    RecurrentTask.objects.update(next_execution_time=ago(hours=1))

    for headers, refusal in (None, 401), *((each.bearer, 403) for each in (member, outsider, in_no_tenant)):
        response = client.get("/healthz", headers=headers)
        assert (response.status_code, response.json()) == (503, {"healthy": False})
        assert client.get("/metrics", headers=headers).status_code == refusal
    assert "payroll" in client.get("/healthz", headers=ada.bearer).json()["problems"][0]
    client.force_login(ada)
    assert "payroll" in client.get("/healthz").json()["problems"][0]
    assert client.get("/metrics").status_code == 401


def test_metrics_describe_queues_runs_and_jobs(client, ada):
    jobs.run(jobs.define("broken", steps=[jobs.Call(fail)]))
    add.enqueue(1)
    inline.run_due()
    add.using(queue="mail").enqueue_many([{"a": 1}, {"a": 2}])
    add.using(run_after=timedelta(hours=1)).enqueue(1)
    WorkerTask.objects.filter(queue="mail").update(due_time=ago(hours=1))
    queues.pause("slow")

    families = text_string_to_metric_families(client.get("/metrics", headers=ada.bearer).text)
    values = {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}

    assert values["belfry_queue_wait_seconds", "mail"] >= 3599
    assert (
        values.items()
        >= {
            ("belfry_healthy",): 0,
            ("belfry_workers",): 0,
            ("belfry_tasks", "mail", "ready"): 2,
            ("belfry_tasks", "default", "deferred"): 1,
            ("belfry_tasks", "default", "ready"): 0,
            ("belfry_tasks", "mail", "running"): 0,
            ("belfry_tasks", "slow", "limited"): 0,
            ("belfry_queue_wait_seconds", "default"): 0,
            ("belfry_queue_paused", "slow"): 1,
            ("belfry_runs_last_minute", "default", "succeeded"): 1,
            ("belfry_runs_last_minute", "default", "failed"): 1,
            ("belfry_jobs_failing",): 1,
        }.items()
    )


@pytest.mark.postgres
def test_another_process_sees_a_frozen_beat_and_a_stuck_worker(cluster, ada):
    web = cluster.web(env={"SCHEDULER_HEALTH_MAX_SCHEDULE_DELAY": 1, "SCHEDULER_HEALTH_MAX_QUEUE_WAIT": 1})
    worker, beat = cluster.worker(concurrency=1), cluster.beat()
    job = jobs.define("pulse", schedule=Every(timedelta(seconds=1)), steps=[jobs.Call(mark)])
    journal.wait_for("end")
    wait_while(lambda: problems(web, ada))

    beat.freeze()
    wait_until(lambda: "'pulse'" in problems(web, ada))
    beat.thaw()
    wait_while(lambda: problems(web, ada))
    jobs.deactivate(job)
    beat.kill()

    worker.freeze()
    add.using(queue="mail").enqueue(1)
    wait_until(lambda: "Queue 'mail' is not moving" in problems(web, ada))
    worker.thaw()
    wait_while(lambda: problems(web, ada))


@pytest.mark.postgres
def test_another_process_sees_outages_and_their_end(cluster, ada):
    web = cluster.web(env={"SCHEDULER_HEALTH_TIMEOUT": 2})
    wait_while(lambda: problems(web, ada))

    cluster.redis.stop()
    wait_until(lambda: "The broker cannot be reached" in problems(web, ada))
    cluster.redis.start()

    cluster.postgres.freeze()
    try:
        with ThreadPoolExecutor() as pool:
            assert list(pool.map(lambda path: ask(web, ada, path)[0], ("/healthz", "/metrics"))) == [503, 503]
    finally:
        cluster.postgres.thaw()
    wait_while(lambda: problems(web, ada))

    cluster.postgres.stop()
    assert ask(web, ada) == (503, '{"healthy": false}')
    assert [ask(web, ada, path)[0] for path in ("/metrics", "/.Node/?do=875&action=resume")] == [503, 503]
    cluster.postgres.start()
    wait_while(lambda: problems(web, ada))
