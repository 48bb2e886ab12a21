"""Work of the kinds that came with 0.2.0. Each piece is a sale, and so has to happen exactly once."""

from contextlib import suppress

from celery import chord, current_app, shared_task
from django.db import DatabaseError
from django.db.models.functions import Now

from tasks_app import Batch, Concurrency, Rate, Retry, TaskHandle, current_task, jobs, task
from tasks_app.engine import control
from tasks_app.models import FutureTask, WorkerTask, WorkflowRun
from tasks_app.workflows import Step, Workflow
from tests.support import journal
from tests.support.waiting import wait_until
from tests.upgrade.shop.tasks import SALES, VERSION, count_on, sell, sell_with_celery

PATIENCE = 60
LATER = sell.using(queue="later")  # No worker of the release serves this queue.


@shared_task(name="shop.add_up")
def add_up(numbers, label):
    sell(label)
    return sum(numbers)


@shared_task(name="shop.refuse", throws=(ValueError,))
def refuse():
    raise ValueError("As expected, so nobody gets mail.")


@task(type="shop.close_batch", queue=SALES)
def close_batch(batch_id):
    sell(f"{Batch.get(batch_id).name}: closed")


@task(type="shop.sell_a_batch", atomic=True)
def sell_a_batch():
    with Batch("of a job") as batch:
        LATER.using(batch=batch).enqueue("job's batch")
    current_task().wait_for(batch)


@task(type="shop.sell_after_the_upgrade", unique="once")
def sell_after_the_upgrade(label):
    if VERSION == "old":
        raise Retry(1)
    return sell_later(label)


@task(type="shop.sell_later", queue="later")
def sell_later(label):
    sell(label)
    return label


def spread_out(flow):
    flow.map(sell_later, [{"label": f"mapped {number}"} for number in (1, 2)])


def gather(flow):
    return flow.result


def reserve(flow):
    sell(f"{flow.options['label']}: reserved")
    flow.sleep(flow.options["seconds"])


def release(flow):
    sell(f"{flow.options['label']}: released")


def deliver(flow):
    sell(f"{flow.options['label']}: delivered")


mapping = Workflow("mapping", steps=[spread_out, gather])
booking = Workflow("booking", steps=[Step(reserve, undo=release), deliver], queue=SALES)


def call_in_every_way(turn):
    """As a web process of the release does throughout the upgrade. Return the sales that must follow."""
    limited = {
        "ordered": sell.using(ordered=True),
        "fair": sell.using(fair="{label}"),
        "debounced": sell.using(unique="{label}", debounce=0.2),
        "keyed": sell.using(limits=[Concurrency(1, key="{label}"), Rate(100, "1s")]),
    }
    for way, kind in limited.items():
        kind.enqueue(f"{way} {turn}")
    labels = [f"{way} {turn}" for way in limited]

    *members, body = parts = [f"chord {turn}.{number}" for number in range(3)]
    chord([count_on.s(0, each).set(queue=SALES) for each in members], add_up.s(body).set(queue=SALES)).delay()
    with Batch(f"batch {turn}", on_finish=close_batch) as batch:
        sell.using(batch=batch).enqueue(f"batch {turn}")
    labels += [*parts, f"batch {turn}", f"batch {turn}: closed"]
    with suppress(DatabaseError):
        booking.start({"label": f"nap {turn}", "seconds": 1})
        labels += [f"nap {turn}: reserved", f"nap {turn}: delivered"]
    return labels


def leave_work():
    """Return the ids of work that is half-way, once it has got there."""
    members = [count_on.s(0, "half a chord 1"), count_on.s(0, "half a chord 2").set(queue="later")]
    joined = chord(members, add_up.s("half a chord 3")).delay()
    refuse.s().set(queue="later").on_error(sell_with_celery.si("errback")).delay()
    with Batch("half a batch", on_success=close_batch) as batch:
        sell.using(batch=batch).enqueue("half a batch 1")
        LATER.using(batch=batch).enqueue("half a batch 2")
    steps = [jobs.Call(sell_a_batch), jobs.Call(sell, label="after the job's batch")]
    run = jobs.run(jobs.define("with a batch", steps=steps))
    mapping.start({}, key="left")
    sleepers = [booking.start({"label": key, "seconds": 86_400}, key=key) for key in ("woken", "undone")]

    # The first of the line waits for a worker, and the others for the first.
    held = [
        kind.using(ordered="line").enqueue(f"in line {number}")
        for number, kind in enumerate([LATER, sell, sell], 1)
    ][1:]
    hourly = sell.using(limits=[Rate(1, "1h")], queue="default")
    hourly.enqueue("within the rate").wait(PATIENCE)
    held.append(over_the_rate := hourly.enqueue("over the rate"))
    twins = sell_after_the_upgrade.enqueue_many({"label": f"unique {number}"} for number in (1, 2, 3))

    parked = WorkerTask.objects.filter(parked=True, id__in=[each.id for each in [*held, *twins[1:]]])
    wait_until(lambda: parked.count() == len(held) + 2 and all(each.run.waits_for for each in sleepers))
    wait_until(lambda: batch.counts.succeeded and run.step_runs.exists())
    wait_until(WorkerTask.objects.filter(type=sell_later.type).exists)
    wait_until(lambda: any(entry.label == "half a chord 1" for entry in journal.entries("sold")))
    sales = [
        *("half a chord 1", "half a chord 2", "half a chord 3", "errback"),
        *("half a batch 1", "half a batch 2", "half a batch: closed", "job's batch", "after the job's batch"),
        *(
            "mapped 1",
            "mapped 2",
            "woken: reserved",
            "woken: delivered",
            "undone: reserved",
            "undone: released",
        ),
        *("in line 1", "in line 2", "in line 3", "within the rate", "unique 3"),
    ]
    journal.note("called", labels=sales)
    return {
        "chord": joined.id,
        "batch": batch.id,
        "job": run.pk,
        "line": held[1].id,
        "twins": [each.id for each in twins],
        "over the rate": over_the_rate.id,
    }


def finish(left):
    """With the present code: wait for that work, and end what would wait for hours."""
    TaskHandle(left["line"]).wait(PATIENCE)
    counts = Batch.get(left["batch"]).wait(PATIENCE)
    found = {
        "chord": current_app.AsyncResult(left["chord"]).get(PATIENCE),
        "batch": {"members": counts.members, "succeeded": counts.succeeded},
        "job": jobs.wait(left["job"], timeout=PATIENCE).status,
        "map": mapping.get("left").wait(PATIENCE),
        "absorbed": [TaskHandle(each).wait(PATIENCE) for each in left["twins"]],
    }
    woken, undone, held = booking.get("woken"), booking.get("undone"), TaskHandle(left["over the rate"])
    found["slept on"] = woken.status == undone.status == "pending"
    found["held by the rate"] = WorkerTask.objects.get(id=held.id).parked
    held.cancel()
    undone.cancel()
    # As if the day had passed: the deadline is over, and the task that the release left for it is due.
    WorkflowRun.objects.filter(pk=woken.run.pk).update(deadline=Now())
    alarm = FutureTask.objects.filter(owner_kind="workflow", owner_id=woken.run.pk)
    control.hasten(alarm.values_list("id", flat=True))
    wait_until(lambda: undone.run.finished_at and woken.run.finished_at)
    return found | {"woken": woken.status, "undone": undone.run.message["meta"]["undone"]}
