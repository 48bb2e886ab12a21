"""The statement that ends attempts: it deletes their tasks' rows, and writes their history rows."""

from functools import lru_cache

from tasks_app.core import keeping, progress
from tasks_app.engine.database import bulk, db
from tasks_app.engine.database.dialects import TOKEN_OR_ZERO
from tasks_app.engine.settling import history
from tasks_app.engine.tasks import task_locks
from tasks_app.engine.tasks.outcomes import Outcome
from tasks_app.models import RunStatus
from tasks_app.models.runs import UNREPEATABLE


def record_and_remove(ended: list[Outcome], opening: db.Statements) -> list[Outcome]:
    """Return the outcomes that went on record: those whose tasks still had the tokens of their claims.

    The statements in `opening` are sent first, in the same round trip.
    """
    ids = [outcome.task.id for outcome in ended]
    kept = history.trimmed_calls(ended)
    given, parameters = bulk.select_values(
        {
            "id": ("bigint", ids),
            "token": ("bigint", [outcome.task.token for outcome in ended]),
            "status": ("text", [outcome.status for outcome in ended]),
            "final": ("boolean", [not outcome.next_attempt for outcome in ended]),
            "started": ("float8", [outcome.started for outcome in ended]),
            "duration": ("float8", [outcome.duration for outcome in ended]),
            "result": ("text", [outcome.result for outcome in ended]),
            "error": ("text", [outcome.error for outcome in ended]),
            "traceback": ("text", [outcome.traceback for outcome in ended]),
            "output": ("text", [e.task.output and e.task.stored_output() for e in ended]),
            "log": ("text", [e.task.logged and e.task.logged.text() for e in ended]),
            "progress": ("text", [e.task.reported and progress.as_stored(*e.task.reported) for e in ended]),
            "exit_code": ("integer", [outcome.task.exit_code for outcome in ended]),
            "external_result": ("text", [outcome.task.external_result for outcome in ended]),
            "data": ("text", [each.data for each in kept]),
            "headers": ("text", [each.headers for each in kept]),
            "keep": ("float8", [_keep(e) if '"keep' in e.task.stored_options else None for e in ended]),
        }
    )
    if len({outcome.task.token for outcome in ended}) == 1:
        among, of_ids = bulk.among("ids", ids)
        recording, parameters = _recording_of_one_claim(given, among), parameters | of_ids
    else:
        recording = db.dialect().record_and_remove(
            given, task_locks.still_claimed([each.task for each in ended])
        )
    runs = db.script((*opening, *recording), **parameters)
    by_id = dict(zip(ids, ended, strict=True))
    recorded = []
    for task_id, run_id, was_cancelled in runs:
        outcome = by_id[task_id]
        outcome.run_id = run_id
        if was_cancelled:  # While it ran, and it has not succeeded. No further attempt follows then.
            outcome.status, outcome.next_attempt = RunStatus.CANCELLED, None
        recorded.append(outcome)
    return recorded


def _keep(outcome: Outcome) -> float | None:
    options, succeeded = outcome.task.options, outcome.status in UNREPEATABLE
    return keeping.seconds_to_keep(options.keep, options.keep_failed, succeeded=succeeded)


@lru_cache(maxsize=256)
def _recording_of_one_claim(given: str, among: str) -> db.Statements:
    """With one token, the text recurs and can be prepared. Atomic tasks drain a quarter faster for it."""
    statements = db.dialect().record_and_remove(given, f"id {among} AND {TOKEN_OR_ZERO} = %(token)s")
    return db.dialect().by_index(*map(db.Preparable, statements))
