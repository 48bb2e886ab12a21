"""What is done with the release. That never changes, so this may look into its tables."""

from contextlib import suppress
from datetime import timedelta
from decimal import Decimal

from django.contrib.auth.models import User
from django.db import DatabaseError, connection, transaction
from django.utils import timezone
from django_celery_beat.models import IntervalSchedule, PeriodicTask

from tasks_app import Task, jobs, models, scheduler_db
from tasks_app.models import ApiToken, FutureTask, Notification, WorkerTask
from tests.support import journal
from tests.support.waiting import wait_until
from tests.upgrade.shop import IS_0_1
from tests.upgrade.shop.tasks import checkout, count_on, hold, mended, note, total

if not IS_0_1:
    from tests.upgrade.shop import since_0_2

# A release can fail to find such a task once its thread for rings has begun to import modules.
Task.named(total.module_path)

VALUE = {"text": "Größe\0", "numbers": [1, 1.0, 2**60], "nothing": None}


def leave_work():
    """Leave work in every state, while workers serve `default` and `doomed`, and nobody serves `later`."""
    _add_schedules()
    tasks, runs = _make_history()
    tasks |= _start_tasks()
    runs["half-way"] = _run(
        "half-way", _step("half-way 1"), _step("half-way 2", "later"), _step("half-way 3")
    )
    order = checkout.start({"order": "order"}, key=42)
    wait_until(lambda: order.run.waits_for and runs["half-way"].step_runs.exists())
    wait_until(WorkerTask.objects.filter(name="daily", data__contains="__celery__" if IS_0_1 else "").exists)
    _leave_a_chain_half_way()
    newer = None if IS_0_1 else since_0_2.leave_work()
    runs["held"] = _run("held", jobs.Call(hold, label="held 1", gate="step"), _step("held 2"))
    tasks |= _start_celery_tasks()
    _stop_workers_with_an_ending_stored()

    tasks |= enqueue("waiting")
    tasks["next year"] = note.using(run_after=timedelta(days=365)).enqueue("next year").id
    assert WorkerTask.objects.filter(data__contains="__django__").exists() == IS_0_1
    assert FutureTask.objects.filter(type="shop.note").count() == 2
    Notification.objects.filter(delivery="pending").update(send_after=timezone.now())
    assert Notification.objects.filter(delivery="pending", kind="failure").count() == 2
    token = ApiToken(user=User.objects.create_superuser("ada"), name="deploys").issue()
    runs = {name: run.pk for name, run in runs.items()}
    journal.note("left", tasks=tasks, runs=runs, token=token, since_0_2=newer)

    journal.wait_at("migrated")
    journal.note("enqueued", tasks=enqueue("meanwhile"))


def enqueue(when):
    """Enqueue in every way that a web process would, and return the ids by label."""
    calls = {
        "task": lambda label: note.enqueue(label, VALUE),
        "bulk": lambda label: note.enqueue_many([{"label": label}])[0],
        "future": lambda label: note.using(run_after=timedelta(seconds=1)).enqueue(label),
        "single": lambda label: note.using(name=label, maximum_parallel_instances=1).enqueue(label),
        "limited": lambda label: note.using(name="limited", max_running=1).enqueue(label),
        "atomic": lambda label: note.using(atomic=True).enqueue(label),
        "celery": lambda label: Task.named("shop.charge").enqueue(label, Decimal("9.50")),
        "django": lambda label: total.enqueue(label, 1, 2, tax=4),
    }
    return {f"{when} {way}": int(call(f"{when} {way}").id) for way, call in calls.items()}


def start_work():
    """A task and a job's step, which are both running while the tables change."""
    step = jobs.Call(hold, label="step under way", gate="migrated").using(on_crash="rerun")
    run = _run("job under way", step, _step("next step"))
    return {"under way": hold.enqueue("under way", "migrated").id}, {"job under way": run.pk}


def start_runs():
    """Unlike enqueueing, these may fail on the new tables. Return the steps of those that did not."""
    steps = []
    with suppress(DatabaseError):
        _run("old job", _step("old job"))
        steps.append("old job")
    with suppress(DatabaseError):
        checkout.start({"order": "old order"})
        steps.append("old order: ask")
    return steps


def _add_schedules():
    day, second = (IntervalSchedule.objects.create(every=1, period=each) for each in ("days", "seconds"))
    PeriodicTask.objects.create(
        name="daily",
        task="shop.invoice",
        args='["daily", 7]',
        kwargs='{"copies": 2}',
        headers='{"region": "north"}',
        queue="later",
        interval=day,
        last_run_at=timezone.now() - timedelta(hours=25),
    )
    PeriodicTask.objects.create(name="often", task="shop.note", args='["often: row"]', interval=second)
    jobs.define("often", schedule=timedelta(seconds=1), steps=[_step("often: job")])


def _make_history():
    tasks = {
        "succeeded": note.enqueue("succeeded", VALUE),
        "failed": mended.enqueue("failed"),
        "succeeded django": total.enqueue("succeeded django", 1, 2),
    }
    failed = _run("failed job", _step("failed job 1"), jobs.Call(mended, label="failed job 2"))
    assert jobs.wait(failed, timeout=60).status == "failed"
    jobs.update("failed job", steps=[_step("second version")], comment="Simpler.")
    ids = {label: int(handle.id) for label, handle in tasks.items()}
    wait_until(lambda: not WorkerTask.objects.filter(id__in=ids.values()).exists())
    return ids, {"failed job": failed}


def _start_tasks():
    """Two are running when their worker is killed, and two are parked behind one of those."""
    limited = hold.using(queue="doomed", name="one at a time", max_running=1)
    tasks = {label: limited.enqueue(label, "limit") for label in ("running", "parked 1", "parked 2")}
    wait_until(
        lambda: _has_run("running") and WorkerTask.objects.filter(type=hold.type, parked=True).count() == 2
    )
    tasks["unrepeatable"] = hold.using(queue="doomed", on_crash="fail").enqueue("unrepeatable", "never")
    wait_until(lambda: _has_run("unrepeatable"))
    return {label: handle.id for label, handle in tasks.items()}


def _start_celery_tasks():
    tasks = {"retrying": Task.named("shop.poll").enqueue("retrying").id}
    journal.wait_for("polled")
    tasks |= {label: Task.named("shop.paced").enqueue(label).id for label in map("paced {}".format, range(4))}
    put_off = FutureTask.objects.all() if IS_0_1 else WorkerTask.objects.filter(parked=True)
    wait_until(put_off.filter(type="shop.paced").exists)
    return tasks


def _leave_a_chain_half_way():
    """In 0.1 its next link then waits in the broker."""
    labels = [f"half a chain {number}" for number in range(3)]
    first, second, third = count_on.s(0, labels[0]), count_on.s(labels[1]), count_on.s(labels[2])
    (first.set(queue="default") | second.set(queue="later") | third.set(queue="default")).delay()
    journal.note("called", labels=labels)
    wait_until(lambda: any(entry.label == labels[0] for entry in journal.entries("sold")))


def _stop_workers_with_an_ending_stored():
    """A step that ends while its job is held leaves its ending in a table. On SQLite no row is ever held."""
    if connection.vendor == "sqlite":
        journal.open_gate("step")
        wait_until(lambda: _has_run("held 2"))
        _wait_for_stop()
        return
    with transaction.atomic():
        jobs.update("held", description="Held.")
        journal.open_gate("step")
        wait_until((models.StepEnding if IS_0_1 else models.PendingEnding).objects.exists)
        _wait_for_stop()


def _wait_for_stop():
    journal.note("stop")
    journal.wait_at("stopped")


def _has_run(label):
    return any(entry.label == label for entry in journal.entries("ran"))


def _step(label, queue="default"):
    return jobs.Call(note, label=label).using(queue=queue)


def _run(name, *steps):
    return jobs.run(jobs.define(name, steps=steps))


def use_ids():
    """Return the last id given out, of which the worker table keeps no trace."""
    return note.using(run_after=timedelta(days=1)).enqueue_many([{"label": "later"}] * 3)[-1].id


def take_and_move(task_id):
    """Return which of the ways to get at a task the database refused."""
    refused = []
    for way in (
        lambda: scheduler_db.task_lock(task_id, 1, 1),
        lambda: scheduler_db.future_task_to_execute(1, 1),
    ):
        try:
            refused.append(not way())
        except DatabaseError:
            refused.append(True)
    return refused
