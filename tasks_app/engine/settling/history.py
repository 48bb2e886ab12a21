"""Keeping real arguments in the history only while something could need them.

That is the last run of a task that failed or was cancelled, until it is retried. An earlier attempt never
needs them, because the task or its last run has them. So most runs are trimmed as they are written, and
only those that had to wait are rewritten later, by whoever ends their wait.
"""

from collections.abc import Callable, Collection, Sequence
from datetime import timedelta

from django.db.models import Exists, OuterRef, Q, QuerySet
from django.db.models.functions import Now

from tasks_app.core import masking
from tasks_app.core.trimming import UNCHANGED, Trimmed, suspects_among, trimmed
from tasks_app.engine.database import bulk, db
from tasks_app.engine.database.dialects import RUNS
from tasks_app.engine.tasks.checkpoints import CHECKPOINTS
from tasks_app.engine.tasks.outcomes import Outcome
from tasks_app.models import JobRun, Notification, TaskRun, WorkflowRun
from tasks_app.models.jobs import JOB
from tasks_app.models.runs import UNREPEATABLE
from tasks_app.models.workflows import WORKFLOW

LOOKED_AT_TOGETHER = 50  # Few enough for their text to stay in the processor's cache.
READ_ROWS = 200  # Each may be megabytes.
TOLD_WITHIN = timedelta(hours=1)  # By then Celery has heard of a call that another has absorbed.
_TEXTS = ("error", "traceback", "output", "log")
_COLUMNS = ("id", "data", "headers", "result", *_TEXTS)

ResultTrimmer = Callable[[str], str]


def trimmed_calls(ended: Sequence[Outcome]) -> list[Trimmed]:
    """This is on the hot path, where most calls have neither a secret nor headers."""
    kept = [UNCHANGED] * len(ended)
    for start in range(0, len(ended), LOOKED_AT_TOGETHER):
        some = ended[start : start + LOOKED_AT_TOGETHER]
        suspects = suspects_among([outcome.task.data for outcome in some])
        for index, outcome in enumerate(some):
            if outcome.task.stored_headers or index in suspects:
                kept[start + index] = trimmed_call(outcome, has_secrets=index in suspects)
    return kept


def trimmed_call(outcome: Outcome, *, has_secrets: bool = True) -> Trimmed:
    task = outcome.task
    if not outcome.next_attempt and _is_needed_whole(outcome):
        return UNCHANGED
    return trimmed(task.type, task.data, task.stored_headers, outcome.result, has_secrets=has_secrets)


def _is_needed_whole(ending: Outcome) -> bool:
    task = ending.task
    return (
        ending.status not in UNREPEATABLE
        or task.owner_kind == WORKFLOW  # After an undo, a run resumes with the message that a step was given.
        or bool(task.absorbed_by and task.external_id)  # Celery has yet to send what follows the call.
    )


def trimmable_runs() -> QuerySet[TaskRun]:
    """The runs whose real arguments nothing can need, whether they still have them or not."""
    owner = {"pk": OuterRef("owner_id"), "finished_at__isnull": False}
    succeeded = Exists(JobRun.objects.filter(status=JobRun.Status.SUCCEEDED, **owner))
    done = Exists(WorkflowRun.objects.filter(status=WorkflowRun.Status.DONE, **owner))
    is_told = Q(absorbed_by=None) | Q(finished_at__lt=Now() - TOLD_WITHIN)
    return TaskRun.objects.filter(
        Q(final=False)
        | Q(retried_as__isnull=False)
        | Q(is_told, ~Q(owner_kind=WORKFLOW), status__in=sorted(UNREPEATABLE))
        | Q(succeeded, owner_kind=JOB)
        | Q(done, owner_kind=WORKFLOW)
    )


def trim_owned(kind: str, owner_ids: Collection[int], of_result: ResultTrimmer | None = None) -> None:
    """For owners that have succeeded, so that none of their tasks will be resumed."""
    if not owner_ids:
        return
    sql = db.dialect()
    owned = f"SELECT id, task_id, status FROM {RUNS} WHERE owner_id {sql.among_numbers('owners')}"
    statements = sql.by_index(db.Preparable(f"{owned} AND owner_kind = %(kind)s"))
    runs = db.script(statements, owners=sql.number_list([*owner_ids]), kind=kind)
    trim([run_id for run_id, _, _ in runs], of_result)
    if failed := [task_id for _, task_id, status in runs if status not in UNREPEATABLE]:
        db.query(f"DELETE FROM {CHECKPOINTS} WHERE task_id {db.among(failed)}")


def trim(run_ids: Collection[int], of_result: ResultTrimmer | None = None) -> int:
    """Trim runs that are on record, and return how many that has changed."""
    ids, count = sorted(run_ids), 0
    for start in range(0, len(ids), READ_ROWS):
        chosen = db.among(ids[start : start + READ_ROWS])
        rows = db.query(f"SELECT type, {', '.join(_COLUMNS)} FROM {RUNS} WHERE id {chosen}")
        suspects = suspects_among([data for _, _, data, *_ in rows])
        kept = [_trimmed_row(row, of_result, has_secrets=n in suspects) for n, row in enumerate(rows)]
        changed = [*filter(None, kept)]
        bulk.update_rows(TaskRun, changed)
        count += len(changed)
    return count


def _trimmed_row(row: db.Row, of_result: ResultTrimmer | None, *, has_secrets: bool) -> bulk.Values | None:
    task_type, stored = row[0], dict(zip(_COLUMNS, row[1:], strict=True))
    kept = dict(stored)
    if of_result and stored["result"]:
        kept["result"] = of_result(stored["result"])
    data, headers = trimmed(
        task_type, stored["data"], stored["headers"], kept["result"], has_secrets=has_secrets
    )
    kept["headers"] = headers or stored["headers"]
    if data:
        # The first release stored these texts with secrets, which pages can mask only by the real arguments.
        kept["data"], arguments = data, masking.named_json(task_type, stored["data"])
        kept |= {name: masking.without_repeats(stored[name], arguments) for name in _TEXTS if stored[name]}
        if kept["error"] != stored["error"] or arguments != stored["data"]:
            _mask_notifications(stored["id"], arguments)
    return None if kept == stored else kept


def _mask_notifications(run_id: int, arguments: str) -> None:
    for notification in Notification.objects.filter(run_model="taskrun", run_id=str(run_id)):
        notification.body = masking.masked_repeats(notification.body, arguments)
        notification.facts = masking.masked_value(notification.facts, arguments)
        notification.save(update_fields=["body", "facts"])
