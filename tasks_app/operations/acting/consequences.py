"""What an action would do beyond its label. The admin says that, and asks, before it acts."""

from collections import Counter
from collections.abc import Sequence
from enum import Enum

from tasks_app.batches.members import WAITER
from tasks_app.engine.database import db
from tasks_app.exceptions import BelfryError
from tasks_app.models import FutureTask, WorkerTask, WorkflowRun
from tasks_app.models.jobs import JOB
from tasks_app.models.tasks import BATCH
from tasks_app.models.workflows import WORKFLOW
from tasks_app.workflows import messages, undoing

RUNS_NAMED = 10

_WITH_UNDOS = "which then undoes its finished steps if they have undos"


class AlsoEnds(Enum):
    """What cancelling a task does to its owner: in a question, and after the task's name in a report."""

    TIMER = (
        f"Cancelling a workflow's timer does not skip the wait. It cancels the whole run, {_WITH_UNDOS}.",
        ", and with the timer its workflow run",
    )
    WORKFLOW_STEP = (
        f"Cancelling a workflow's step cancels the whole run, {_WITH_UNDOS}.",
        ", and with the step its workflow run",
    )
    UNDO = (
        "Cancelling an undo fails its workflow run, and leaves the earlier steps as they are.",
        ", which leaves its workflow run not wholly undone",
    )
    JOB_STEP = "Cancelling a job's step cancels the whole run of the job.", ", and with the step its job run"
    MEMBER = "A batch with a cancelled member does not succeed, so its on_success is not called.", ""

    def __init__(self, warning: str, caveat: str) -> None:
        self.warning = warning
        self.caveat = caveat


def _owned(ids: Sequence[int]) -> list[tuple[int, str, str, int]]:
    wanted = {"id__in": db.id_list([*ids]), "owner_kind__in": (WORKFLOW, JOB, BATCH)}
    tables = FutureTask.objects.filter(**wanted), WorkerTask.objects.filter(**wanted)
    rows = (row for table in tables for row in table.values_list("id", "type", "owner_kind", "owner_id"))
    return [(pk, task_type, kind or "", owner_id or 0) for pk, task_type, kind, owner_id in rows]


def _ended_with(owned: list[tuple[int, str, str, int]]) -> dict[int, AlsoEnds]:
    run_ids = [owner_id for _, _, kind, owner_id in owned if kind == WORKFLOW]
    runs = WorkflowRun.objects.unfinished().filter(id__in=db.id_list(run_ids))
    locking_tasks = {*runs.values_list("task_id", flat=True)}
    with_deadline = {*runs.filter(deadline__isnull=False).values_list("id", flat=True)}
    found = {}
    for pk, task_type, kind, owner_id in owned:
        if kind != WORKFLOW:
            found[pk] = AlsoEnds.JOB_STEP if kind == JOB else AlsoEnds.MEMBER
        elif messages.is_wake(task_type):
            if owner_id in with_deadline:
                found[pk] = AlsoEnds.TIMER
        elif pk in locking_tasks:  # Any other, such as a reply, ends alone.
            found[pk] = AlsoEnds.UNDO if task_type.endswith(undoing.SUFFIX) else AlsoEnds.WORKFLOW_STEP
    return found


def ended_with_tasks(ids: Sequence[int]) -> dict[int, AlsoEnds]:
    return _ended_with(_owned(ids))


def of_cancelling_tasks(ids: Sequence[int]) -> list[str]:
    owned = _owned(ids)
    warnings = Counter(each.warning for each in _ended_with(owned).values())
    for _, task_type, _, _ in owned:
        if task_type == WAITER:
            warnings["Cancelling the wait for a batch cancels that batch's members too."] += 1
        elif task_type.endswith(messages.CALL_SUFFIX):
            warnings["Cancelling the call of a workflow cancels that workflow's run too."] += 1
    return [
        f"{warning} That concerns {count:,} of these tasks." if len(ids) > 1 else warning
        for warning, count in warnings.items()
    ]


def of_resuming_workflow_runs(ids: Sequence[int]) -> list[str]:
    """Any other run goes on where it ended, as the label promises."""
    ended = WorkflowRun.objects.filter(id__in=db.id_list([*ids]), finished_at__isnull=False)
    with_undoing = [*ended.filter(undo__icontains="ending").order_by("-id").values_list("id", flat=True)]
    named = WorkflowRun.objects.filter(id__in=with_undoing[:RUNS_NAMED]).order_by("-id")
    warnings = [*filter(None, map(_of_resuming, named))]
    if others := len(with_undoing[RUNS_NAMED:]):
        warnings.append(f"Up to {others:,} more have been undone, and would repeat the steps that were.")
    return warnings


def _of_resuming(run: WorkflowRun) -> str | None:
    if not undoing.is_complete(run):
        return None
    try:
        step = undoing.first_to_repeat(run)
    except BelfryError:
        return None  # It will be skipped, with the reason.
    return (
        f"“{run}” has been undone. It does not go on where it ended, but runs again from the step “{step}”."
    )


def of_starting_again(ids: Sequence[int]) -> list[str]:
    return [
        "A new run begins at the first step, with the same options. "
        "It repeats the steps that were not undone too.",
        "It has another id and no key. Events that are sent to the old run do not reach it, and a job or a "
        "workflow that started the old run does not follow it.",
    ]
