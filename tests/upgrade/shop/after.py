"""What is done with the present code, through its documented interfaces alone."""

from datetime import timedelta
from itertools import pairwise

from django.db import transaction
from django.test import Client
from django.utils import timezone
from django_celery_beat.models import IntervalSchedule, PeriodicTask

from tasks_app import TaskHandle, jobs
from tasks_app.models import FutureTask, JobVersion, PendingEnding, WorkerTask, WorkflowRun
from tests.support import journal
from tests.support.waiting import wait_until
from tests.upgrade.shop.tasks import SALES, checkout, fail, note, total

PATIENCE = 60


def finish(tasks, runs):
    """Wait for all that is due, and return how each task and run stands."""
    handles = {label: TaskHandle(number) for label, number in tasks.items()}
    due = [handle for label, handle in handles.items() if label != "next year"]
    wait_until(lambda: not [each for each in due if each.status in ("scheduled", "waiting", "running")])
    return {
        "statuses": {label: handle.status for label, handle in handles.items()}
        | {name: jobs.wait(run, timeout=PATIENCE).status for name, run in runs.items()},
        "results": {
            label: handle.wait(0) for label, handle in handles.items() if handle.status == "succeeded"
        },
        "errors": {label: handle.run.error for label, handle in handles.items() if handle.status == "failed"},
        "django": {
            label: [(result := total.get_result(str(number))).args, result.kwargs, result.return_value]
            for label, number in tasks.items()
            if label.endswith("django")
        },
    }


def go_on(failed_task, failed_run, token):
    """Use what the release has left for later."""
    began = timezone.now()
    retry = TaskHandle(failed_task).retry()
    retry.wait(PATIENCE)
    jobs.resume(failed_run)
    resumed = jobs.wait(failed_run, timeout=PATIENCE)
    versions = JobVersion.objects.filter(name="failed job").order_by("version")
    jobs.restore("failed job", 1)
    wait_until(PeriodicTask.objects.filter(name="often", last_run_at__gt=began).exists)
    wait_until(jobs.get("often").runs.filter(slot__gt=began, status="succeeded").exists)
    metrics = Client(SERVER_NAME="localhost").get("/metrics", headers={"Authorization": f"Bearer {token}"})
    return {
        "retry": retry.status,
        "resumed": [resumed.status, resumed.version],
        "steps in each version": [len(version.steps) for version in versions],
        "order": pay(42),
        "metrics": metrics.status_code,
    }


def close_shop():
    """Stop the job that fires each second, and wait for all sales. Return what the job has on record."""
    job = jobs.deactivate("often")
    live = [model.objects.filter(queue=SALES) for model in (FutureTask, WorkerTask)]
    live += [job.runs.unfinished(), WorkflowRun.objects.unfinished()]
    wait_until(lambda: not any(rows.exists() for rows in live), PATIENCE)
    runs = [*job.runs.order_by("slot")]
    return {
        "seconds between slots": sorted(
            {(later.slot - (run.last_slot or run.slot)).total_seconds() for run, later in pairwise(runs)}
        ),
        "succeeded": sum(run.status == "succeeded" for run in runs),
    }


def pay(key):
    checkout.get(key).send_event("payment", {"cents": 2500})
    return checkout.get(key).wait(PATIENCE)


def offer_work():
    """Work of the present code's making, for whichever worker takes it."""
    tasks = {
        "new task": note.enqueue("new task", [1]),
        "new failure": fail.enqueue("new failure"),
        "new unrepeatable": note.using(on_crash="fail").enqueue("new unrepeatable"),
        "new django": total.enqueue("new django", 1, 2, tax=4),
    }
    run = jobs.run(
        jobs.define("new job", steps=[jobs.Call(note, label=f"new job {step}") for step in (1, 2)])
    )
    checkout.start({"order": "new order"}, key=43)
    return {label: int(handle.id) for label, handle in tasks.items()}, {"new job": run.pk}


def add_row():
    PeriodicTask.objects.create(
        name="daily",
        task="shop.invoice",
        args='["daily", 7]',
        headers='{"region": "north"}',
        interval=IntervalSchedule.objects.create(every=1, period="days"),
        last_run_at=timezone.now() - timedelta(hours=25),
    )


def wait_for_row():
    wait_until(PeriodicTask.objects.filter(name="daily", total_run_count=1).exists)


def wait_for_a_pending_ending():
    wait_until(PendingEnding.objects.exists)


def offer_ordered():
    in_order = note.using(ordered="{label}")
    return [each.enqueue("ordered").id for each in (in_order, in_order.using(run_after=timedelta(0)))]


def statuses(ids):
    return [TaskHandle(number).status for number in ids]


def hold_job(name):
    with transaction.atomic():
        jobs.update(name, description="Held.")
        journal.note("holding")
        journal.wait_at("commit")
