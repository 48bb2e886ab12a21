import re
from datetime import timedelta

import pytest
from django.utils import timezone
from django_celery_beat.models import IntervalSchedule, PeriodicTask

from tasks_app import jobs, testing
from tasks_app.celery.periodic import bookmarks
from tasks_app.engine import recurrence
from tasks_app.engine.claiming import rescue
from tasks_app.models import TaskRun, Tenant, Worker, WorkerTask, WorkflowRun
from tasks_app.observability import rollup
from tasks_app.operations.reading import search
from tasks_app.schedules import Once
from tasks_app.workflows import Workflow
from tests.sample.admin_pages import sign_in
from tests.sample.basics import add, echo, fail
from tests.support.jobs import Clock
from tests.support.pages import ROOT, act, confirm, post, read


def found(client, path):
    rows = client.get(ROOT + path).context["cl"].result_list
    return [getattr(row, "task_id", None) or row.pk for row in rows]


def test_a_search_finds_arguments_and_errors_and_takes_no_number_for_an_id(admin_client):
    first = add.enqueue(0)
    number = first.id
    order, _ = echo.enqueue({"order": number}), echo.enqueue({"order": f"9{number}9"})
    broken = fail.enqueue("The card of Zoë was declined")

    assert found(admin_client, f"workertask/?q=order={number}") == [order.id]
    assert found(admin_client, f"workertask/?q=%23{number}") == [first.id]
    assert f"task #{number}</a>" in read(admin_client, f"workertask/all/?q={number}")
    testing.run_due(allow_failures=True)
    assert found(admin_client, "taskrun/?q=valueerror+Zoë") == [broken.id]
    assert 'message="The card of Zoë was declined"' in read(admin_client, "workertask/all/?q=declined")


def test_a_search_matches_no_masked_value(admin_client, monkeypatch):
    monkeypatch.setattr(search, "MOST_FOUND", 2)
    ids = [sign_in.enqueue("ada", "hunter2", extra="once more: hunter2").id for _ in range(3)]

    for path in "workertask/", "workertask/all/":
        right, wrong = (read(admin_client, f"{path}?q={guess}") for guess in ("hunter", "hinter"))
        assert right.count("sign_in") == wrong.count("sign_in") == 0
        assert "further back</a>" not in right
    assert found(admin_client, "workertask/?q=ada") == ids[:0:-1]


def step(flow):
    pass


def test_a_workflow_run_is_found_by_its_key(admin_client):
    shipping = Workflow("shipping", [step])
    wanted, _ = shipping.start({}, key=77), shipping.start({}, key=78)

    assert [run.key for run in admin_client.get(ROOT + "workflowrun/?q=77").context["cl"].result_list] == [
        wanted.id
    ]


def test_lists_keep_their_filters_and_future_tasks_go_by_time(admin_client):
    ids = [add.using(queue="mail", run_after=timedelta(hours=hours)).enqueue(1).id for hours in (2, 1, 3)]

    assert found(admin_client, "futuretask/") == [ids[1], ids[0], ids[2]]
    assert f'href="?queue=mail&type={add.type}"' in read(admin_client, "futuretask/?queue=mail")


def test_failures_are_retried_and_dismissed_by_their_error(admin_client):
    fail.enqueue_many([*({"message": f"Order {n} has no address"} for n in range(3)), {"message": "Timeout"}])
    testing.run_due(allow_failures=True)

    def on_largest_group(action):
        path = re.findall(r'action="[^"]*(taskrun/\?like=\d+)', read(admin_client, "taskrun/failures/"))[0]
        return confirm(
            admin_client,
            post(admin_client, path, {"action": action, "_selected_action": 0, "select_across": 1}).text,
        )

    assert re.findall(r">(\d+) × ", read(admin_client, "taskrun/failures/")) == ["3", "1"]  # noqa: RUF001
    assert "Retried 3 task runs" in on_largest_group("retry")
    assert "No failure is waiting" in on_largest_group("dismiss") + read(admin_client, "taskrun/failures/")
    assert sorted(task.data["message"][:5] for task in WorkerTask.objects.all()) == ["Order"] * 3
    assert "dismissed" in read(admin_client, "taskrun/?q=Timeout")


def test_the_type_that_fails_most_comes_first_and_can_be_paused(admin_client):
    add.enqueue_many([{"a": 1}] * 3), fail.enqueue(), fail.enqueue(until_attempt=1)
    testing.run_due(allow_failures=True)
    rollup.roll_up()

    first = admin_client.get(ROOT + "taskrun/types/").context["rows"][0]
    assert (first.name, first.numbers.failure_rate) == (fail.type, 0.5)
    assert "Peak in 1\xa0d: 50.0%" in read(admin_client, f"taskrun/types/?type={fail.type}&period=month")

    post(admin_client, "taskrun/types/", {"type": add.type, "pause": ""})
    held, _ = add.enqueue(1), echo.enqueue()
    assert [run.type for run in testing.run_due()] == [echo.type]
    assert f"The type “{add.type}” is paused." in read(admin_client, f"workertask/{held.id}/change/")
    assert add.type in read(admin_client, "")
    post(admin_client, "taskrun/types/", {"type": add.type, "resume": ""})
    assert [run.task_id for run in testing.run_due()] == [held.id]


def test_periodic_tasks_stand_among_the_jobs(admin_client):
    jobs.define(
        "yearly", schedule="@yearly", steps=[jobs.Call(add, a=1)], tenant=Tenant.objects.create(name="acme")
    )
    every_day = IntervalSchedule.objects.create(every=1, period="days")
    PeriodicTask.objects.create(name="report", task=echo.type, interval=every_day)
    assert "No beat has seen 1 of the periodic tasks" in read(admin_client, "recurrenttask/")

    bookmarks.review_all()
    recurrence.fire_all_due()

    rows = admin_client.get(ROOT + "recurrenttask/").context["cl"].result_list
    assert {(row.entry.name, row.entry.status) for row in rows} == {
        ("report", "waiting"),
        ("yearly (acme)", "waiting"),
    }
    assert ">report</a>" in read(admin_client, "").partition("What runs next")[2]
    assert ">yearly (acme)</a>" in read(admin_client, "recurrenttask/?q=year")


@pytest.mark.once
def test_nothing_is_called_healthy_or_waiting_that_cannot_run(admin_client):
    steps = [jobs.Call(add, a=1)]
    jobs.define("by hand", steps=steps)
    jobs.define("past", schedule=Once(timezone.now() - timedelta(days=1)), steps=steps)
    assert re.findall(r'class="badge (\w+)', read(admin_client, "job/")) == ["manual", "expired"]
    assert "Not healthy.</strong> No worker is running" in read(admin_client, "")

    Worker.objects.create(id="busy", host="here", pid=1)
    assert "<strong>Healthy." in read(admin_client, "")
    hog, run = add.enqueue(1), jobs.run("by hand")
    WorkerTask.objects.filter(pk=hog.id).update(lock_token=1, worker="busy")
    WorkerTask.objects.update(due_time=timezone.now() - timedelta(minutes=1))
    assert "waits for a free slot" in read(admin_client, f"job/{run.job_id}/change/")


def test_slots_that_pass_while_a_job_is_inactive_go_on_record(admin_client, monkeypatch):
    clock = Clock(monkeypatch)
    job = jobs.define("hourly", schedule="@hourly", steps=[jobs.Call(add, a=1)], is_active=False)
    clock.advance(hours=3)

    act(admin_client, "job", "activate", job)

    skipped = job.runs.get()
    page = read(admin_client, f"jobrun/?job={job.pk}")
    assert "The job was inactive (3 slots)" in page
    assert f"{skipped.slot:%Y-%m-%d %H}:00:00" in page
    assert ">hourly</a></li>" in page


def test_a_run_that_was_killed_lasted_until_then(admin_client):
    run = jobs.run(jobs.define("long", steps=[jobs.Shell("sleep 600")]))
    WorkerTask.objects.update(lock_token=1, worker="gone", lock_time=timezone.now() - timedelta(hours=2))

    rescue.rescue_from_silent_workers(judge=Worker.objects.create(id="here", pid=1).id)

    assert "2\xa0h" in read(admin_client, f"jobrun/{run.pk}/change/")


@pytest.mark.quick_on_sqlite
def test_the_page_of_a_cancelled_run_follows_until_its_step_has_stopped(admin_client):
    handle = Workflow("stopping", [step]).start({})
    WorkerTask.objects.update(lock_token=1, worker="busy")
    WorkflowRun.objects.update(status="cancelled", finished_at=timezone.now())
    WorkerTask.objects.update(cancelled=True)

    page = read(admin_client, f"workflowrun/{handle.run.pk}/change/")

    assert ("cancelling" in page, "data-refresh" in page, 'value="resume"' in page) == (True, True, False)


@pytest.mark.once
def test_pages_use_plain_words(admin_client):
    job = jobs.define("a", steps=[jobs.Call(fail)], queue="mail", priority=3, timeout=90, on_crash="rerun")
    jobs.run(job)
    [attempt] = testing.run_due(allow_failures=True)
    TaskRun.objects.update(status="cancelled")

    facts = dict(re.findall(r"<dt>(.*?)</dt><dd>(.*?)</dd>", read(admin_client, f"job/{job.pk}/change/")))

    assert [facts[label] for label in ("Queue", "Priority", "Timeout", "If its worker dies")] == [
        *("mail", "3", "1 minute 30 seconds", "run it again")
    ]
    assert "Traceback" not in read(admin_client, f"taskrun/{attempt.pk}/change/")
    assert "2020-01-01 09:00:00 UTC" in read(admin_client, "taskrun/?since=2020-01-01T09:00Z")


@pytest.mark.quick_on_sqlite
def test_a_tasks_page_names_its_list_as_that_does_and_its_options_in_words(admin_client):
    task = add.using(run_after="1h", attempts=2, max_backoff="10m").enqueue(1)

    page = read(admin_client, f"futuretask/{task.id}/change/")

    assert ">Tasks for later</a>" in page
    assert "<dt>Longest wait before a retry</dt><dd>10 minutes</dd>" in page
