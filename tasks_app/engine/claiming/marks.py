"""Start marks, which let tasks that must not start twice share a claim.

Before each such body, one small committed write says that it starts, and how the task before it ended. The
first mark is made with the claim. No other can be made without it, and rescue removes it first, so a worker
that was taken for dead starts nothing. On PostgreSQL the table is unlogged: a crash of the database wipes it,
and with no marks any task of the claim may have started.
"""

from contextlib import suppress
from functools import cache
from typing import NamedTuple

import msgspec
from django.db.backends.base.base import BaseDatabaseWrapper

from tasks_app.core import codec
from tasks_app.core.progress import as_stored
from tasks_app.core.task_log import TaskLog
from tasks_app.engine import duties
from tasks_app.engine.database import db
from tasks_app.engine.database.dialects import MARKS, TASKS
from tasks_app.engine.tasks.claimed import ClaimedTask
from tasks_app.engine.tasks.new_tasks import NewTask
from tasks_app.engine.tasks.outcomes import NextAttempt, Outcome
from tasks_app.models import RunStatus

SWEEP_SECONDS = 60.0

_encode = msgspec.json.Encoder().encode


class _Ended(msgspec.Struct, array_like=True, gc=False):
    task_id: int
    status: RunStatus
    result: str | None
    error: str
    traceback: str
    next_attempt: NextAttempt | None
    started: float | None
    duration: float | None
    output: str | None
    exit_code: int | None
    sends: tuple[NewTask, ...]
    external_result: str | None
    awaited_batch: int | None
    log: str | None = None
    progress: str | None = None
    failed_as_expected: bool = False

    @classmethod
    def of(cls, o: Outcome) -> "_Ended":
        task, output = o.task, o.task.stored_output()
        attempt = o.status, o.result, o.error, o.traceback, o.next_attempt, o.started, o.duration
        shown = task.logged.text() if task.logged else None, task.reported and as_stored(*task.reported)
        follows = tuple(task.sends), task.external_result, task.awaited_batch
        return cls(task.id, *attempt, output, task.exit_code, *follows, *shown, task.failed_as_expected)

    def outcome(self, task: ClaimedTask) -> Outcome:
        task.output, task.exit_code = self.output, self.exit_code
        task.sends, task.external_result = self.sends, self.external_result
        task.awaited_batch, task.failed_as_expected = self.awaited_batch, self.failed_as_expected
        task.logged = TaskLog("", self.log) if self.log else None
        task.reported = codec.decode(self.progress) if self.progress else None
        attempt = self.result, self.error, self.traceback, self.next_attempt, self.started, self.duration
        return Outcome(task, self.status, *attempt)


class MarkedTasks(NamedTuple):
    """What the marks of a claim tell about its tasks that must not start twice."""

    unstarted: list[ClaimedTask]
    ended: list[Outcome]
    unknown: list[ClaimedTask]


def first_mark(token: int) -> str:
    """The statement for the claim's own transaction."""
    return f"INSERT INTO {MARKS} (token, position) VALUES ({token:d}, 0)"


@cache
def _marking() -> db.Statements:
    statement = f"""INSERT INTO {MARKS} (token, position, starts, ended)
                    SELECT token, %(position)s, %(starts)s, %(ended)s FROM {MARKS}
                    WHERE token = %(token)s AND position = 0 {db.dialect().keep_row} RETURNING 1"""
    return db.dialect().by_index(db.Preparable(statement))


class Marker:
    def __init__(self, token: int) -> None:
        self._token = token
        self._position = 0
        self._ended: str | None = None

    def note(self, outcome: Outcome) -> None:
        """Have the next mark carry an outcome, so that a finished task is not reported as lost."""
        if outcome.task.options.on_crash == "fail":
            with suppress(TypeError, ValueError):  # Settling names the value that cannot be stored.
                self._ended = _encode(_Ended.of(outcome)).decode()

    def needs_mark_before(self, task: ClaimedTask) -> bool:
        return self._ended is not None or task.options.on_crash == "fail"

    def mark(self, task: ClaimedTask, connection: BaseDatabaseWrapper) -> bool:
        """Return whether the task may start."""
        self._position += 1
        mark = {"token": self._token, "position": self._position, "starts": task.id, "ended": self._ended}
        rows = db.script_on(connection, _marking(), mark)
        self._ended = None
        return bool(rows)

    def remove(self) -> None:
        db.query(f"DELETE FROM {MARKS} WHERE token = {self._token}")


def take_over(tasks: list[ClaimedTask]) -> MarkedTasks:
    """Remove the marks of tasks whose rows the caller has locked, and return what they tell."""
    tokens = f"FROM {MARKS} WHERE token {db.among({task.token for task in tasks})}"
    marked = {token for (token,) in db.query(f"DELETE {tokens} AND position = 0 RETURNING token")}
    # In a statement of its own, which also sees a mark that the one before had to wait for.
    rows = db.query(f"DELETE {tokens} RETURNING token, starts, ended")
    # By token too: a task that was settled early may be back for its next attempt, in another of the claims.
    started, ended = {(token, starts) for token, starts, _ in rows}, {}
    for token, _, text in rows:
        with suppress(msgspec.DecodeError):
            record = msgspec.json.decode(text or "", type=_Ended)
            ended[token, record.task_id] = record
    told = MarkedTasks([], [], [])
    for task in tasks:
        if (attempt := (task.token, task.id)) in ended:
            told.ended.append(ended[attempt].outcome(task))
        elif task.token in marked and task.options.on_crash == "fail" and attempt not in started:
            told.unstarted.append(task)
        else:
            told.unknown.append(task)
    return told


@duties.every(SWEEP_SECONDS)
def _remove_leftovers() -> None:
    """Of processes that died between settling a claim and removing its marks."""
    held = f"SELECT lock_token FROM {TASKS} WHERE lock_token IS NOT NULL"
    db.query(f"DELETE FROM {MARKS} WHERE token NOT IN ({held})")
