"""The records of the calls that a workflow's function has made on its flow."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from itertools import starmap

import msgspec
from django.db.models import Count, Q

from tasks_app.core import encryption
from tasks_app.engine.database import db
from tasks_app.engine.database.connection import engine_connection
from tasks_app.engine.database.dialects import TASKS, TOKEN_OR_ZERO
from tasks_app.engine.tasks import checkpoints
from tasks_app.engine.tasks.claimed import ClaimedTask
from tasks_app.exceptions import WrongState
from tasks_app.models import RecordedStep, RunStatus, TaskBatch, WorkflowRun

Kind, Status = RecordedStep.Kind, RecordedStep.Status

CODE = "function_code"  # In `meta`.
AWAITED = "awaited"  # In `meta`: a record's name and number, which wait for it this is, and `on_deadline`.
EVENT_PREFIX = "event "  # Of the name of a wait for one.
TABLE = RecordedStep._meta.db_table


class Record(msgspec.Struct):
    """A `RecordedStep` as a worker holds it. Its result stays JSON text until the function asks for it."""

    name: str
    number: int
    kind: str
    digest: str
    status: str = ""  # Empty until it is first saved.
    attempts: int = 0
    has_undo: bool = False
    duration: float | None = None
    result: str | None = None
    error_name: str = ""
    error: str = ""
    traceback: str = ""
    batch_id: int | None = None
    task_id: int | None = None
    task_attempt: int | None = None


COLUMNS = Record.__struct_fields__


def is_function(run: WorkflowRun) -> bool:
    """A function's run notes the code that last worked on it."""
    return CODE in run.meta


def load(run_id: int, *, is_encrypted: bool) -> dict[tuple[str, int], Record]:
    statement = f"SELECT {', '.join(COLUMNS)} FROM {TABLE} WHERE run_id = %(run)s"
    rows = _send(db.dialect().by_index(db.Preparable(statement)), {"run": run_id})
    records = [*starmap(Record, rows)]
    if is_encrypted:
        records = [_with_texts(record, checkpoints.decrypted) for record in records]
    return {(record.name, record.number): record for record in records}


def _with_texts(record: Record, change: Callable[[str], str]) -> Record:
    """Return a copy in which all that tells of the step's arguments or of its outcome is changed."""
    texts = {name: getattr(record, name) for name in ("digest", "result", "error", "traceback")}
    return msgspec.structs.replace(record, **{name: change(text) for name, text in texts.items() if text})


def save(record: Record, task: ClaimedTask) -> bool:
    """Write a record for the task's run. Return False if the task has lost its lock, and so must stop.

    A step that has finished is recorded even if its run has been cancelled, so that it can be undone. The
    write learns of a cancel on its way, and notes it on the task.
    """
    record.task_id, record.task_attempt = task.id, task.attempt
    stored = _with_texts(record, encryption.encrypt) if task.options.encrypt else record
    values = {**msgspec.structs.asdict(stored), "run": task.owner_id, "token": task.token}
    rows = _send(_saving(), values)
    if task.crashes and record.status == Status.SUCCEEDED:
        # It has got past what killed it. A long run may meet more crashes than any one task is allowed.
        task.crashes = 0
        _send(
            [f"UPDATE {TASKS} SET crashes = 0 WHERE id = %(task_id)s AND {TOKEN_OR_ZERO} = %(token)s"], values
        )
    task.cancelled = bool(rows and rows[0][0])
    return bool(rows)


@cache
def _saving() -> db.Statements:
    """A success is never replaced, which is what makes an atomic step happen once.

    Worker A has checked its lock and written its record, but freezes before its commit. Worker B takes the
    task over, sees no record and runs the step. B's write now waits for A's row. If A does commit, B's is
    refused here, and B rolls its own writes back.
    """
    now, task = db.dialect().now, f"FROM {TASKS} WHERE id = %(task_id)s"
    changes = ", ".join(f"{name} = excluded.{name}" for name in COLUMNS[2:])
    statement = f"""INSERT INTO {TABLE} (run_id, {", ".join(COLUMNS)}, created_at, updated_at)
                    SELECT %(run)s, {", ".join(f"%({name})s" for name in COLUMNS)}, {now}, {now}
                    {task} AND {TOKEN_OR_ZERO} = %(token)s
                    ON CONFLICT (run_id, name, number) DO UPDATE SET {changes}, updated_at = {now}
                    WHERE {TABLE}.status <> '{Status.SUCCEEDED}'
                    RETURNING (SELECT cancelled {task})"""
    return db.dialect().by_index(db.Preparable(statement))


def _send(statements: Sequence[str], values: dict[str, object]) -> list[db.Row]:
    """In the transaction of an atomic step, or of a test. Otherwise on a connection of the engine's."""
    if db.in_transaction():
        return db.script(statements, **values)

    def send() -> list[db.Row]:
        with engine_connection(for_task=True) as connection:
            return db.script_on(connection, statements, values)

    return db.retry_through_outages(send)


def forget_digests(run_ids: Sequence[int]) -> None:
    """For runs that are done, and so are never replayed. A digest would let a copy's holder test guesses."""
    if run_ids:
        sql = db.dialect()
        statement = (
            f"UPDATE {TABLE} SET digest = '' WHERE run_id {sql.among_numbers('runs')} AND digest <> ''"
        )
        db.script(sql.by_index(db.Preparable(statement)), runs=sql.number_list(run_ids))


def may_need_undoing(run: WorkflowRun) -> bool:
    """That includes a step which is still running, and may yet succeed."""
    return run.recorded_steps.filter(has_undo=True, status__in=[Status.STARTED, Status.SUCCEEDED]).exists()


def owes_undo(run: WorkflowRun) -> bool:
    counts = run.recorded_steps.filter(status=Status.SUCCEEDED).aggregate(
        owed=Count("id", filter=Q(has_undo=True)), done=Count("id", filter=Q(kind=Kind.UNDO))
    )
    return bool(counts["owed"] > counts["done"])


def _partly_failed_map(run: WorkflowRun, after_id: int) -> RecordedStep | None:
    """Its calls that succeeded are finished work too, and have no undo."""
    for step in run.recorded_steps.filter(id__gt=after_id, kind=Kind.MAP, batch_id__isnull=False):
        if TaskBatch(pk=step.batch_id).member_runs.filter(status=RunStatus.SUCCEEDED).exists():
            return step
    return None


def first_undone(run: WorkflowRun) -> RecordedStep:
    """Return the step that a run which is undone would resume at, or raise WrongState if it must not."""
    succeeded = (
        run.recorded_steps.filter(status=Status.SUCCEEDED).only("run", "name", "number").order_by("id")
    )
    first = succeeded.filter(has_undo=True)[0]
    kept = succeeded.filter(id__gt=first.pk, has_undo=False, kind__in=[Kind.RUN, Kind.CALL, Kind.MAP]).first()
    if kept := kept or _partly_failed_map(run, first.pk):
        raise WrongState(f"that would repeat the step {kept.name!r}, which has no undo; start another run")
    return first


def forget_undone(run: WorkflowRun) -> None:
    """Turn a run that is undone back to the first step that was."""
    first, succeeded = first_undone(run).pk, run.recorded_steps.filter(status=Status.SUCCEEDED)
    # The events that have come since will not be sent again, so they end the same waits once more.
    ended_waits = succeeded.filter(id__gt=first, kind=Kind.EVENT, result__isnull=False)
    for name, count in Counter(ended_waits.values_list("name", flat=True)).items():
        used = run.events.filter(name=name.removeprefix(EVENT_PREFIX), used=True).order_by("-id")
        run.events.filter(id__in=used.values("id")[:count]).update(used=False)
    run.recorded_steps.filter(id__gte=first).delete()
    run.meta.pop(AWAITED, None)
