from datetime import timedelta

from tasks_app import Retry, current_task, task
from tests.support import journal


@task
def note_slot(label="", fail_in=None, comes_back=False):
    if comes_back and current_task().attempt == 1:
        raise Retry(timedelta(0), headers={"mine": 1})
    slot = current_task().slot
    journal.note("slot", label=label, slot=slot and slot.isoformat())
    if slot and slot.month == fail_in:
        raise ValueError("A bad month.")


def noted(label=""):
    return [entry.slot for entry in journal.entries("slot") if entry.label == label]
