import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from django.contrib.auth.models import Permission
from django.db import OperationalError, connections
from django.test import Client

from tasks_app import jobs
from tasks_app.models import ApiToken, FutureTask, LoggedAction, TaskRun, Tenant, WorkerTask
from tasks_app.operations.reading import paging
from tasks_app.testing import run_due
from tests.sample import batched, flow_control, flows, functions
from tests.sample.basics import add, echo, fail
from tests.support.jobs import STEPS, work
from tests.support.statements import round_trips

pytestmark = pytest.mark.django_db


class Api:
    def __init__(self, user):
        self.client = Client(headers=user.bearer, enforce_csrf_checks=True)

    def get(self, path, expect=200, **query):
        return self._answer(self.client.get(f"/api/v1/{path}", query), expect)

    def post(self, path, body="", expect=200, key=None):
        headers = {"Idempotency-Key": key} if key else {}
        return self._answer(
            self.client.post(f"/api/v1/{path}", body, "application/json", headers=headers), expect
        )

    def ids(self, path, **query):
        """Of every page."""
        page = self.get(path, **query)
        rest = self.ids(path, **query | {"cursor": page["next"]}) if page["next"] else []
        return [item.get("id") or item["name"] for item in page["items"]] + rest

    def _answer(self, response, expect):
        assert response.status_code == expect, response.content
        return response.json()


@pytest.fixture
def root(account):
    return Api(account("root", is_superuser=True))


def logged():
    messages = LoggedAction.objects.order_by("id").values_list("message", flat=True)
    return [message.removesuffix(" through the JSON API.") for message in messages]


def test_a_task_is_enqueued_followed_retried_and_cancelled(root):
    call = {"type": fail.type, "options": {"attempts": 2, "queue": "mail"}, "name": "n"}
    task = root.post("tasks", call, 201)
    path = f"tasks/{task['id']}"
    assert (task["status"], task["queue"], task["name"]) == ("waiting", "mail", "n")
    assert task["obstacles"] == ["No worker serves the queue “mail”."]
    root.post(f"{path}/retry", expect=409)

    work()

    task = root.get(f"{path}/")
    assert (task["status"], task["error"]) == ("failed", "ValueError: It broke.")
    assert [attempt["attempt"] for attempt in task["attempts"]] == [1, 2]
    root.post(f"{path}/cancel", expect=409)
    again = root.post(f"{path}/retry", expect=201)
    assert root.get(path)["retried_as"] == again["id"]
    root.post(f"{path}/retry", expect=409)
    assert root.post(f"tasks/{again['id']}/cancel")["status"] == "cancelled"
    assert logged() == ["Enqueued", "Retried", "Cancelled"]


@pytest.mark.parametrize("run_after", ["2999-01-01T09:00:00Z", "5m", 300])
def test_a_task_for_later(root, run_after):
    task = root.post("tasks", {"type": add.type, "arguments": {"a": 1}, "run_after": run_after}, 201)
    stored = FutureTask.objects.get(pk=task["id"])
    assert task["status"] == "scheduled"
    assert stored.execution_time - stored.create_time > timedelta(seconds=290)


def test_a_key_enqueues_once_for_each_account(root, account):
    call = {"type": add.type, "arguments": {"a": 1, "b": 2}}
    root.post("tasks", {"type": add.type}, 422, key="k")
    first = root.post("tasks", call, 201, key="k")
    work()

    again = root.post("tasks", {"arguments": {"b": 2, "a": 1}, "type": add.type}, 200, key="k")

    assert (again["id"], again["result"]) == (first["id"], 3)
    assert root.post("tasks", {**call, "name": "x"}, 422, key="k")["errors"][0]["field"] == "Idempotency-Key"
    assert Api(account("other", is_superuser=True)).post("tasks", call, 201, key="k")["id"] != first["id"]
    assert logged() == ["Enqueued", "Enqueued"]


@pytest.mark.django_db(transaction=True)
def test_a_key_enqueues_once_when_requests_race(account):
    headers = {**account("root", is_superuser=True).bearer, "Idempotency-Key": "k"}

    def post(_):
        try:
            return Client().post("/api/v1/tasks", {"type": echo.type}, "application/json", headers=headers)
        finally:
            connections.close_all()

    with ThreadPoolExecutor(6) as threads:
        answers = list(threads.map(post, range(6)))

    assert sorted(answer.status_code for answer in answers) == [200] * 5 + [201]
    assert {answer.json()["id"] for answer in answers} == {WorkerTask.objects.get().pk}


@pytest.mark.quick_on_postgres
@pytest.mark.parametrize(
    ("change", "field", "words"),
    [
        ({"type": "ad"}, "type", "There is no task type"),
        ({"type": None}, "type", "string"),
        ({"arguments": {"c": 1}}, "arguments", "has no argument 'c'"),
        ({"arguments": {"a": float("nan")}}, "arguments", "nan"),
        ({"args": [1]}, "args", "not permitted"),
        ({"options": {"attempts": 0}}, "options.attempts", ">= 1"),
        ({"options": {"self": 0}}, "options.self", "no task option"),
        ({"options": {"fair": "{c}"}}, "options", "c"),
        ({"name": "a\0"}, "name", "pattern"),
        ({"run_after": "2030-01-01T09:00"}, "run_after", "no time zone"),
        ({"run_after": 1_900_000_000}, "run_after", "too long"),
    ],
)
def test_bad_input_is_refused_by_its_field(root, change, field, words):
    [fault] = root.post("tasks", {"type": add.type, "arguments": {"a": 1}, **change}, 422)["errors"]
    assert fault["field"] == field
    assert words in fault["message"]
    assert not WorkerTask.objects.exists()


@pytest.mark.quick_on_sqlite
def test_other_refusals(root, settings, monkeypatch):
    assert root.get("tasks", 422, state="failed")["errors"][0]["field"] == "state"
    assert root.get("tasks/1x", 422)["errors"][0]["field"] == "id"
    assert root.post("tasks", "{", 400)["errors"][0]["field"] == "body"
    assert root.post("tasks", "", 422)["errors"][0]["field"] == "body"
    root.get("tasks/1/2/3", 404)
    alone = {"type": echo.type, "options": {"maximum_parallel_instances": 1}}
    root.post("tasks", alone, 201)
    root.post("tasks", alone, 429)
    settings.DATA_UPLOAD_MAX_MEMORY_SIZE = 10
    root.post("tasks", alone, 413)

    def outage(secret):
        raise OperationalError("Down.")

    monkeypatch.setattr(ApiToken.objects, "owner_of", outage)
    root.get("tasks", 503)
    monkeypatch.setitem(sys.modules, "ninja", None)
    assert "django-belfry[api]" in root.get("tasks", 501)["detail"]


def test_pages_hold_each_task_once_whatever_its_table(root, monkeypatch):
    monkeypatch.setattr(paging, "SCAN_ROWS", 2)
    ids = {"failed": [], "succeeded": [], "scheduled": [], "waiting": []}
    for _ in range(4):
        ids["failed"].append(fail.using(attempts=2).enqueue().id)
        ids["succeeded"] += [handle.id for handle in echo.enqueue_many([{}] * 3)]
        ids["scheduled"].append(echo.using(run_after=timedelta(days=1)).enqueue().id)
        ids["waiting"].append(echo.using(queue="paused").enqueue().id)
    root.post("queues/paused/pause")
    work()

    for limit in 1, 3, 50:
        assert root.ids("tasks", limit=limit) == sorted(
            (n for each in ids.values() for n in each), reverse=True
        )
        for status, expected in ids.items():
            assert root.ids("tasks", status=status, limit=limit) == expected[::-1]
    assert root.ids("tasks", type=fail.type) == ids["failed"][::-1]
    assert root.ids("tasks", status="running") == root.ids("tasks", queue="none") == []


@pytest.mark.quick_on_sqlite
def test_secrets_are_masked(root):
    task = echo.enqueue({"password": "hunter2", "note": "it is hunter2"})
    job = jobs.define("load", steps=[jobs.Shell("false --password=hunter2")])
    run, flow = jobs.run(job), flows.plain.start({"token": "hunter2", "result": "hunter2"})
    flow.send_event("go", {"secret": "hunter2"})
    work()
    # As 0.2.0 has stored it, with the real arguments.
    whole = {"data": {"value": {"password": "hunter2", "note": "it is hunter2"}}, "headers": None}
    TaskRun.objects.filter(task_id=task.id).update(output="Saw hunter2", result=["hunter2"], **whole)
    paths = [f"tasks/{task.id}", f"jobs/{job.pk}", f"job-runs/{run.pk}", f"workflow-runs/{flow.id}"]

    answers = [str(root.get(path)) for path in [*paths, "tasks", f"workflow-runs/{flow.id}/events"]]

    assert [answer for answer in answers if "hunter2" in answer] == []
    assert root.get(paths[0])["arguments"] == {"value": {"password": "********", "note": "it is ********"}}


def test_a_job_is_switched_run_cancelled_and_resumed(root):
    job = jobs.define("load", schedule="0 3 * * *", steps=STEPS)
    path = f"jobs/{job.pk}"
    assert (
        root.post(f"{path}/deactivate")["status"] == root.post(f"{path}/deactivate")["status"] == "inactive"
    )
    root.post(f"{path}/run", expect=409)
    assert root.post(f"{path}/activate")["next_run_at"]
    run = root.post(f"{path}/run", expect=201, key="k")
    assert (run["status"], run["triggered_by"]) == ("due", "root")
    assert root.post(f"{path}/run", key="k")["id"] == run["id"]
    assert root.ids("job-runs", status="unfinished", job=job.pk) == [run["id"]]
    assert root.post(f"job-runs/{run['id']}/cancel")["status"] == "cancelled"
    root.post(f"job-runs/{run['id']}/cancel", expect=409)
    root.post(f"job-runs/{run['id']}/resume")

    work()

    assert root.get(f"job-runs/{run['id']}")["attempts"][-1]["result"] == 1
    assert root.ids("job-runs", status="succeeded") == [run["id"]]
    assert root.ids("jobs", name="load", status="active") == [job.pk]
    assert logged() == ["Deactivated", "Activated", "Queued to run", "Cancelled", "Resumed"]


def test_a_backfill_is_previewed_started_and_cancelled(root):
    job = jobs.define("load", schedule="0 3 * * *", steps=STEPS)
    request = {"job": job.pk, "start": "2020-03-01", "end": "2020-03-03"}
    assert root.post("backfills", {**request, "start": "soon"}, 422)["errors"][0]["field"] == "start"
    assert len(root.post("backfills", {**request, "dry_run": True})["slots"]) == 3
    assert root.ids("backfills") == []

    backfill = root.post("backfills", request, 201)["id"]

    assert root.post("backfills", request)["slots"] == []
    assert root.ids("backfills", job=job.pk) == [backfill]
    assert len(root.ids("job-runs", backfill=backfill)) == 3
    assert root.post(f"backfills/{backfill}/cancel")["runs"] == {"cancelled": 3}
    root.post(f"backfills/{backfill}/cancel", expect=409)


def test_a_function_is_started_and_shows_its_steps_and_children(root):
    root.post("workflow-runs", {"workflow": functions.parent.name, "options": {"clients": []}}, 422)
    run = root.post("workflow-runs", {"workflow": functions.parent.name, "options": {"customers": [0]}}, 201)
    run_due()

    call, mapped = root.get(f"workflow-runs/{run['id']}")["recorded_steps"]

    assert (call["status"], call["result"], mapped["status"]) == ("succeeded", "bill 1", "waiting")
    assert root.get(f"workflow-runs/{mapped['child_runs'][0]}")["recorded_steps"][0]["result"] == "greet 0"


def test_a_workflow_is_started_found_by_its_key_and_sent_an_event(root):
    start = {"workflow": flows.patient.name, "key": 42}
    run = root.post("workflow-runs", start, 201)
    path = f"workflow-runs/{run['id']}"
    assert run["id"] == flows.patient.get(42).id
    assert root.post("workflow-runs", {"workflow": "none"}, 422)["errors"][0]["field"] == "workflow"
    work()
    assert root.ids("workflow-runs", status="waiting", **start) == [run["id"]]
    assert root.post(f"{path}/cancel")["status"] == "cancelled"
    root.post(f"{path}/resume")

    event = {"name": "go", "data": {"paid": True}}
    assert [root.post(f"{path}/events", event)["delivered"] for _ in range(2)] == [True, False]
    work()

    assert root.get(path)["result"] == {"event": {"paid": True}}
    assert [(each["name"], each["used"]) for each in root.get(f"{path}/events")["items"]] == [("go", True)]


def test_a_batch_is_started_whole_retried_and_cancelled(root):
    calls = [{"type": echo.type}, {"type": fail.type}]
    [fault] = root.post("batches", {"tasks": [*calls, {"type": add.type}]}, 422)["errors"]
    assert fault["field"] == "tasks.2.arguments"
    assert (
        root.post("batches", {"tasks": [], "on_finish": add.type}, 422)["errors"][0]["field"] == "on_finish"
    )
    batch = root.post("batches", {"name": "billing", "tasks": calls}, 201, key="k")["id"]
    echo.enqueue()

    work()

    assert root.get(f"batches/{batch}")["counts"] == {
        "pending": 0,
        "succeeded": 1,
        "failed": 1,
        "cancelled": 0,
    }
    assert root.ids("batches", name="billing", status="failed") == [batch]
    assert len(root.ids("tasks", batch=batch)) == 2
    assert root.post(f"batches/{batch}/retry")["counts"]["pending"] == 1
    assert root.post(f"batches/{batch}/cancel")["is_cancelled"]


def test_a_batch_takes_no_round_trip_for_each_member_and_still_admits_them(root):
    with round_trips(at_most=30):
        root.post("batches", {"tasks": [{"type": echo.type}, {"type": fail.type, "run_after": 60}] * 20}, 201)
    limited = {"type": add.type, "arguments": {"a": 1, "b": 2}, "options": {"maximum_parallel_instances": 1}}
    root.post("batches", {"tasks": [limited, {"type": echo.type}, limited]}, 429)

    assert (WorkerTask.objects.count(), FutureTask.objects.count()) == (20, 20)


def test_a_batch_has_its_callbacks(root):
    callbacks = {"on_finish": batched.finished.type, "on_success": batched.succeeded.name}
    batch = root.post("batches", {"tasks": [{"type": fail.type}], **callbacks}, 201)["id"]

    work()

    called, uncalled = root.get(f"batches/{batch}")["callbacks"]
    assert root.get(f"tasks/{called['task_id']}")["type"] == called["type"] == batched.finished.type
    assert uncalled == {"when": "on_success", "type": batched.succeeded.name, "task_id": None}


def test_a_run_that_cannot_resume_is_started_again(root):
    run = batched.trip.start({"fails": ["pay"]}, key=77)
    path = f"workflow-runs/{run.id}"
    root.post(f"{path}/start-again", expect=409)
    work()
    assert (root.get(path)["key"], root.get(path)["undo"]) == ("77", "complete")

    successor = root.post(f"{path}/start-again")

    assert (successor["status"], successor["options"], successor["key"]) == (
        "pending",
        {"fails": ["pay"]},
        None,
    )
    root.post(f"{path}/start-again", expect=409)


def test_queues_and_limits(root):
    root.post("queues/a/b/pause")
    assert root.ids("queues", limit=1) == ["a/b", "default"]
    assert root.get("queues")["items"][0]["paused"]
    root.post("queues/a/b/resume")
    assert root.post("queues/a,b/pause", expect=422)["errors"][0]["field"] == "name"
    [name] = [name for name in root.ids("limits", limit=2) if flow_control.sync.type in name]

    root.post("limits/override", {"name": name, "size": 0})
    held = flow_control.sync.enqueue("a")
    work()

    assert root.ids("tasks", status="held") == [held.id]
    assert root.post("limits/override", {"name": "none", "size": 1}, 422)["errors"][0]["field"] == "name"
    assert {" through the JSON API." in entry.message for entry in LoggedAction.objects.all()} == {True}


def operations(client):
    described = client.get("/api/v1/openapi.json").json()["paths"]
    bodies = {"tasks": {"type": echo.type}, "workflow-runs": {"workflow": "plain"}, "events": {"name": "go"}}
    bodies |= {"batches": {"tasks": []}}
    bodies |= {"override": {"name": "any", "size": 1}, "backfills": {"job": 1, "start": "a", "end": "b"}}
    for path, methods in described.items():
        for method in methods:
            yield method, path, bodies.get(path.rpartition("/")[2], {})


@pytest.mark.quick_on_sqlite
def test_every_operation_takes_a_token_and_a_permission(client, account):
    views = Permission.objects.filter(codename__startswith="view_").values_list("codename", flat=True)
    nobody, viewer = account("nobody", "operate", "use_control_api"), account("viewer", *views)
    client.force_login(account("root", is_superuser=True))
    task = echo.enqueue()
    for method, path, body in operations(client):
        url = path.format(id=task.id, name="default")
        given = [body, "application/json"] if method == "post" else []
        answers = [
            getattr(client, method)(url, *given, headers=headers).status_code
            for headers in ({}, nobody.bearer, viewer.bearer)
        ]
        assert answers[:2] == [401, 403], (method, path)
        assert (answers[2] == 403) == (method == "post"), (method, path)
    assert logged() == []


def test_a_member_reaches_only_the_jobs_of_its_tenant(account):
    acme, _ = Tenant.objects.create(name="acme"), Tenant.objects.create(name="other")
    own, foreign = (jobs.define("load", steps=STEPS, tenant=name) for name in ("acme", "other"))
    own_run, foreign_run = jobs.run(own), jobs.run(foreign)
    permissions = ("operate", "view_job", "view_jobrun", "view_workertask", "view_queue", "view_workflowrun")
    member = Api(account("member", *permissions, tenant=acme))

    assert (member.ids("jobs"), member.ids("job-runs")) == ([own.pk], [own_run.pk])
    assert member.ids("jobs", tenant="other") == member.ids("job-runs", job=foreign.pk) == []
    member.get(f"jobs/{foreign.pk}", 404)
    member.post(f"jobs/{foreign.pk}/run", expect=404)
    member.post(f"job-runs/{foreign_run.pk}/cancel", expect=404)
    for path in "tasks", f"tasks/{WorkerTask.objects.first().pk}", "queues", "workflow-runs":
        member.get(path, 403)
    member.post("tasks", {"type": echo.type}, 403)


@pytest.mark.quick_on_sqlite
def test_a_shell_command_takes_a_further_permission(account):
    operator = Api(account("operator", "operate", "view_workertask", "view_taskbatch"))
    operator.post("batches", {"tasks": [{"type": "belfry.shell", "arguments": {"command": "true"}}]}, 403)
    operator.post("tasks", {"type": "belfry.shell", "arguments": {"command": "true"}}, 403)
    operator.post("tasks", {"type": echo.type}, 201)
