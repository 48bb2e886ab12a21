"""The batches and the undone workflows of the fault campaign."""

import time

from tasks_app import Batch, current_task, task
from tasks_app.workflows import Step, Workflow


@task
def member(value=0, seconds=0, fails=False):
    time.sleep(seconds)
    if fails:
        raise ValueError("This member never succeeds.")
    return value


@task(atomic=True)
def add_members(count):
    member.using(batch=current_task().batch).enqueue_many([{}] * count)


@task
def on_finish(batch_id):
    return list(Batch.get(batch_id).counts)


@task
def on_success(batch_id):
    pass


def reserve(flow):
    flow.map(member, [{"value": value} for value in range(3)])


def confirm(flow):
    flow.options["mapped"] = flow.result
    if flow.options["ending"] == "cancelled":
        flow.sleep("1d")


def pay(flow):
    raise ValueError("This run is never paid.")


def take_back(flow):
    time.sleep(flow.options["seconds"])


booking = Workflow("booking", [Step(reserve, undo=take_back), Step(confirm, undo=take_back), pay])
