"""What must hold of the campaign's tasks that save their place."""

from collections import Counter

from django.contrib.auth.models import User

from tasks_app.models import TaskRun
from tests.sample.campaign_checkpoints import EFFECTS, ROWS, STEPS, stepping, visiting
from tests.support import journal


def make_rows():
    User.objects.bulk_create(User(username=f"row {n}", last_name="a row to visit") for n in range(STEPS))


def _succeeded(kind):
    return list(TaskRun.objects.filter(type=kind.type, status="succeeded").values_list("task_id", flat=True))


def steps_not_exactly_once():
    """Each step commits with its checkpoint, so none happens twice, and a task that succeeded has all."""
    effects = Counter(tuple(map(int, user.username.split()[:2])) for user in EFFECTS.all())
    missing = {(task_id, step) for task_id in _succeeded(stepping) for step in range(STEPS)} - {*effects}
    return [*missing, *(effect for effect, count in effects.items() if count > 1)]


def skipped_rows():
    visits = {(entry.id, entry.row) for entry in journal.entries("visited")}
    rows = list(ROWS.values_list("pk", flat=True))
    return [*{(task_id, row) for task_id in _succeeded(visiting) for row in rows} - visits]


def happened():
    return {
        "a task that went on from a checkpoint": _succeeded(stepping),
        "a loop's end": _succeeded(visiting),
    }
