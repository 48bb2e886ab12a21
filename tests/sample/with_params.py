from datetime import timedelta

from celery import shared_task

from tasks_app import Retry, current_task, task
from tasks_app.workflows import workflow
from tests.support import journal


@task
def note_params(label="", comes_back=False):
    if comes_back and current_task().attempt == 1:
        raise Retry(timedelta(0), headers={"mine": 1})
    journal.note("params", label=label, values=current_task().params)


@task(attempts=1)
def repeat_token(fails=False):
    token = current_task().params["token"]
    current_task().output = f"Signing in with {token}"
    current_task().add_to_log(f"Still {token}")
    if fails:
        raise ValueError(f"{token} was refused.")


@task
def return_token():
    return [f"Used {current_task().params['token']}"]


@shared_task
def celerys_note():
    note_params("celery")


@workflow
def noting(flow):
    flow.run(note_params, "workflow")


def noted(label=""):
    return [entry.values for entry in journal.entries("params") if entry.label == label]
