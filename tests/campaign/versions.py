"""Work that only the newer of two versions of the code can do, and what must become of it."""

from django.db import transaction

from tasks_app import jobs
from tasks_app.models import FutureTask, TaskRun, WorkflowRun
from tasks_app.schedules import After
from tests.sample.campaign_versions import newcomer, shipment, widened, widened_call

TYPES = {newcomer.type, widened.type, widened_call.name}
KINDS = {*TYPES, shipment.name}
RUNS = WorkflowRun.objects.filter(workflow=shipment.name)


def define_job():
    """A worker with the old code has to enqueue its step, whenever it ends a run of the job before."""
    jobs.define("newcomer", schedule=After("skip"), steps=[jobs.Call(newcomer)])


def send(load, queue="default"):
    load.offer(newcomer.using(queue=queue), [{}])
    load.offer(widened.using(queue=queue), [{"number": 2, "factor": 3}])
    shipment.start({})
    with transaction.atomic():
        result = widened_call.apply_async([2], {"factor": 3})
    load.canvases.append(("a call with a new argument", result, 6))


def left_by_old_code():
    """The kinds of work that are waiting for another worker at this moment."""
    types = FutureTask.objects.exclude(unknown_since=None).values_list("type", flat=True)
    return {shipment.name if f".{shipment.name}." in each else each for each in types}


def happened(left):
    return {f"{kind}, left by the old code": kind in left for kind in KINDS}


def failed_tasks():
    """None of them raises, so only a worker that could not take one can have failed it."""
    return list(TaskRun.objects.filter(type__in=TYPES, status="failed").values_list("type", "error"))


def wrong_runs():
    def story(run):
        return run.status, run.message["data"]["options"].get("trail")

    right = "done", ["pack", "insure", "ship"]
    return [(run.key, story(run)) for run in RUNS.all() if story(run) != right and "3 times" not in run.error]
