"""Members, callbacks and steps for the tests of batches, maps and undo."""

from celery import shared_task

from tasks_app import Batch, current_task, task
from tasks_app.workflows import Step, Workflow
from tests.support import journal


def is_mended():
    return bool(journal.entries("mended"))


@task
def charge(customer, gate=None):
    journal.note("charge", customer=customer)
    if gate:
        journal.wait_at(gate)
    if customer < 0 and not is_mended():
        raise ValueError("Declined.")
    return customer * 10


@shared_task
def celery_charge(customer):
    return charge(customer)


@task
def split(depth):
    if depth:
        split.using(batch=current_task().batch).enqueue_many([{"depth": depth - 1}] * 2)


@task
def finished(batch_id):
    journal.note("finished", counts=list(Batch.get(batch_id).counts))


@shared_task
def succeeded(batch_id):
    journal.note("succeeded", batch=batch_id)


@task(atomic=True)
def bill(customers):
    with Batch("billing") as batch:
        charge.using(batch=batch, queue="charges").enqueue_many({"customer": each} for each in customers)
    current_task().wait_for(batch)


@task
def report():
    journal.note("report")


def fan_out(flow):
    journal.note("fan out")
    calls = ({"customer": each} for each in flow.options["customers"])
    flow.map(celery_charge if flow.options.get("celery") else charge.using(queue="charges"), calls)


def gather(flow):
    return {"results": flow.result}


mapping = Workflow("mapping", [fan_out, gather])


def do(name):
    def step(flow):
        journal.note("did", what=name)
        if flow.options.get("gate") == name:
            journal.wait_at(name)
        if flow.options.get("waits") == name:
            flow.wait_for("go")
        if name in flow.options.get("fails", ()) and not is_mended():
            raise ValueError(f"No {name}.")
        flow.options["done"] = [*flow.options.get("done", ()), name]
        return f"{name} result"

    return step


def undo(flow):
    journal.note("did", what=f"undo {flow.result}")
    if f"undo {flow.result}" in flow.options.get("fails", ()) and not is_mended():
        raise ValueError("Stuck.")


trip = Workflow(
    "trip",
    [
        Step(do("plan"), name="plan"),
        Step(do("flight"), name="flight", undo=Step(undo, attempts=2, backoff=0)),
        Step(do("hotel"), name="hotel", undo=undo),
        Step(do("mail"), name="mail"),
        Step(do("pay"), name="pay", undo=undo),
    ],
)
undone_mapping = Workflow("undone_mapping", [Step(fan_out, undo=undo), gather])
