"""A task in the hands of whoever holds its lock, and the writes that take and return that lock."""

import secrets
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime
from itertools import starmap
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import msgspec

from tasks_app.core import codec, encryption, progress, registry
from tasks_app.core.masking import PARAMS_HEADER, inputs_json, without_repeats
from tasks_app.core.options import TaskOptions
from tasks_app.core.step_runner import TimesItsSteps
from tasks_app.core.task_log import TaskLog
from tasks_app.engine import bulk, db, hooks
from tasks_app.engine.dialects import TASKS, TOKEN
from tasks_app.engine.enqueue import enqueue_all
from tasks_app.engine.gate.rates import Permit
from tasks_app.engine.new_tasks import BatchReference, NewTask, batch_owner
from tasks_app.engine.pipeline import Pipeline
from tasks_app.engine.resuming import Resumable
from tasks_app.exceptions import InvalidInput, WrongState
from tasks_app.models import Revocation, WorkerTask
from tasks_app.models.jobs import JOB
from tasks_app.models.tasks import BATCH, held_with
from tasks_app.models.workflows import WORKFLOW

SLOT_HEADER = "slot"  # On the steps of jobs: the time in ISO form, a space, and its zone.
PUBLISH_SECONDS = 1.0  # How long a log line or progress waits, so that a quick task costs no write.
MOST_PROGRESS = 10**18


class ClaimedTask(Resumable, msgspec.Struct, gc=False):
    """What `current_task()` returns. A task may set `output` and `exit_code`, which go on its record."""

    id: int
    type: str
    name: str | None
    data: str
    stored_options: str
    attempt: int
    attempts: int
    crashes: int
    owner_kind: str | None
    owner_id: int | None
    owner_step: int | None
    limit_key: int | None
    unknown_since: datetime | None
    cancelled: bool
    token: int
    stored_headers: str | None = None
    external_id: str | None = None
    keys: str | None = None
    max_running: int | None = None
    may_be_revoked: bool = True  # False if its claim saw no revocation of any Celery call.
    output: str | None = None
    exit_code: int | None = None
    logged: TaskLog | None = None
    reported: tuple[float, float | None] | None = None  # Its progress.
    publish_at: float | None = None  # When to store what it has to show, by `time.monotonic`.
    permit: Permit | None = None  # Under a rate or a pace.
    absorbed_by: int | None = None  # The task that ran in its place, under `unique`.
    sends: Sequence[NewTask] = ()  # Stored in the transaction that settles the attempt, however it ends.
    external_result: str | None = None  # Goes on its record, for whoever knows its external id.
    awaited_batch: int | None = None
    failed_as_expected: bool = False  # As with Celery's `throws`. It goes on record, and alerts nobody.
    loops: tuple[Any, ...] = ()  # The `Cursor`s of this attempt.
    unstored_checkpoints: dict[str, str] | None = None  # Only for a test's stand-in, which has no row.

    @property
    def options(self) -> TaskOptions:
        return TaskOptions.from_json(self.stored_options)

    @property
    def clear_data(self) -> str:
        """`data`, decrypted if the task is encrypted. It is not kept, since a pending ending stores tasks."""
        return encryption.decrypt(self.data) if self.options.encrypt else self.data

    @property
    def headers(self) -> codec.Object:
        headers: codec.Object = codec.decode(self.stored_headers) if self.stored_headers else {}
        return headers

    @property
    def batch(self) -> Any:
        """The `Batch` that the task is a member of, or None."""
        return hooks.memberships[BATCH].handle(self.owner_id or 0) if self.owner_kind == BATCH else None

    def wait_for(self, batch: BatchReference) -> None:
        """Once this step has returned, let its run go on only when the batch has succeeded."""
        is_step = self.owner_kind == JOB or (
            self.owner_kind == WORKFLOW and self.type.startswith("workflow.")
        )
        if not is_step or self.options.unique:
            raise WrongState("Only a step of a job or a workflow can wait for a batch, and not a unique one.")
        if isinstance(registry.lookup(self.type), TimesItsSteps):
            raise WrongState("A @workflow cannot wait for a batch. Use flow.map.")
        if self.awaited_batch not in (None, batch_id := batch_owner(batch).id):
            raise WrongState(f"This step waits for batch {self.awaited_batch} already.")
        self.awaited_batch = batch_id

    @property
    def slot(self) -> datetime | None:
        """For a step of a job, the time that its run stands for, in the zone of the schedule."""
        if self.owner_kind not in (JOB, WORKFLOW) or SLOT_HEADER not in (headers := self.headers):
            return None
        time, zone = headers[SLOT_HEADER].split()
        return datetime.fromisoformat(time).astimezone(ZoneInfo(zone))

    @property
    def params(self) -> codec.Object:
        """For a step of a job, the parameters of its run."""
        params: codec.Object = self.headers.get(PARAMS_HEADER, {})
        return params

    def publish_output(self, output: str) -> None:
        """Set `output`, and show it in the admin while the task still runs."""
        if not isinstance(output, str):
            raise InvalidInput(f"publish_output takes text, not {type(output).__name__}.")
        self.output, self.publish_at = output, time.monotonic()

    def progress(self, done: float, total: float | None = None) -> None:
        """Say how far the task has got. It only notes the numbers, so call it as often as you like."""
        try:
            is_valid = 0 <= done <= MOST_PROGRESS and (total is None or 0 <= total <= MOST_PROGRESS)
        except (TypeError, ValueError, ArithmeticError):
            is_valid = False
        if not is_valid:
            raise InvalidInput(f"progress takes numbers from 0 to 10**18, not {done!r:.50} of {total!r:.50}.")
        self.reported = done, total
        self.publish_at = self.publish_at or time.monotonic() + PUBLISH_SECONDS

    def stored_output(self) -> str | None:
        """The history may not keep the arguments by which pages could tell their secrets in it."""
        # Belfry writes that of an absorbed call, perhaps in a process that has no key.
        if self.options.encrypt and self.output and not self.absorbed_by:
            if encryption.is_encrypted(output := str(self.output)):
                return output
            return encryption.encrypt(
                without_repeats(output, inputs_json(self.type, self.clear_data, self.stored_headers))
            )
        return self.output and without_repeats(
            self.output, inputs_json(self.type, self.data, self.stored_headers)
        )

    def add_to_log(self, line: str) -> None:
        self.logged = self.logged or TaskLog(
            inputs_json(self.type, self.clear_data, self.stored_headers), encrypt=bool(self.options.encrypt)
        )
        self.logged.add(line)
        self.publish_at = self.publish_at or time.monotonic() + PUBLISH_SECONDS


class Lock(NamedTuple):
    """What a claim writes on its tasks."""

    token: int
    key: int  # See `lock_key`.
    worker: str | None


_HALF = 31  # Bits of a token.
COLUMNS = f"""id, type, name, data, options, attempt, attempts, crashes, owner_kind, owner_id, owner_step,
             limit_key, unknown_since, cancelled, lock_token, headers, external_id, keys, max_running,
             EXISTS (SELECT 1 FROM {Revocation._meta.db_table})"""


def new_holder() -> int:
    return secrets.randbelow(2**_HALF - 1) + 1


def new_token(holder: int | None = None) -> int:
    """All tokens of one holder, a process while it has tasks in hand, begin alike."""
    return (holder or new_holder()) << _HALF | secrets.randbits(_HALF)


def holder_of(token: int) -> int:
    return token >> _HALF


def tokens_of(holder: int) -> tuple[int, int]:
    return holder << _HALF, (holder + 1 << _HALF) - 1


def by_token(tasks: Iterable[ClaimedTask]) -> dict[int, list[int]]:
    ids = defaultdict(list)
    for task in tasks:
        ids[task.token].append(task.id)
    return ids


def still_held(tasks: Sequence[ClaimedTask]) -> str:
    """The condition on the rows of these tasks that each still has its token."""
    ids = by_token(tasks)
    if len(ids) == 1:
        return f"id {db.among(ids[tasks[0].token])} AND {TOKEN} = {tasks[0].token:d}"
    cases = " ".join(f"WHEN {token:d} THEN id {db.among(each)}" for token, each in ids.items())
    return f"id {db.among([task.id for task in tasks])} AND CASE lock_token {cases} END"


def store_output(tasks: Iterable[ClaimedTask]) -> None:
    """Show the output, logs and progress of running tasks."""
    for task in tasks:
        task.publish_at = None
        db.query(
            f"""UPDATE {TASKS} SET output = %(output)s, log = %(log)s, progress = %(progress)s
                WHERE {still_held([task])}""",
            output=task.stored_output() if isinstance(task.output, str) else None,
            log=task.logged and task.logged.text(),
            progress=task.reported and progress.as_stored(*task.reported),
        )


def lock_key(node_id: int, pid: int) -> int:
    """The holder as people read it: a 1, three digits of node id, and eight of pid."""
    return int(f"1{node_id:03}{pid:08}")


def locking() -> str:
    """The start of the UPDATE that puts a `Lock` on tasks. Its parameters are the lock's fields."""
    now = db.dialect().now
    return f"""UPDATE {TASKS} SET lock_token = %(token)s, lock_key = %(key)s, worker = %(worker)s,
                                  lock_time = {now}, lock_renewed_at = {now}, parked = false"""


def lock(
    ids: Sequence[int],
    token: int,
    key: int,
    worker: str | None,
    statements: Pipeline | None = None,
    in_sequence: Sequence[int] = (),
) -> list[ClaimedTask]:
    """Put the token on those of the tasks that are free, and return them. Every later write must show it.

    It commits the transaction of `statements`, if they have one.
    """
    statements = statements or Pipeline()
    among, parameters = bulk.among("ids", ids)
    # Not as a parameter, which a prepared statement would search from its start for each row.
    is_mixed = 0 < len(in_sequence) < len(ids)
    changes = f"{locking()}, in_sequence = {f'id {db.among(in_sequence)}' if is_mixed else bool(in_sequence)}"
    statements.defer(*db.dialect().by_index(db.Recurring(f"{changes} WHERE id {among} AND {TOKEN} = 0")))
    # Read after the commit, so that no row stays locked while a slow or frozen process receives its payloads.
    statements.commit()
    reading = db.dialect().by_index(db.Recurring(_reading(among)))
    rows = statements.send(*reading, token=token, key=key, worker=worker, **parameters)
    return _in_order(ids, rows)


def unlock(ids: Sequence[int], token: int, alone: Sequence[int] = (), first: db.Statements = ()) -> None:
    """Free tasks, after the statements in `first`. Those in `alone` will get a claim each."""
    unlocking = f"""UPDATE {TASKS} SET lock_token = NULL, lock_key = 0, worker = NULL, lock_time = NULL,
                                       lock_renewed_at = NULL, alone = alone OR id {db.among(alone)}
                    WHERE id {db.among(ids)} AND {TOKEN} = %(token)s"""
    db.script((*first, unlocking), token=token)


def send_early(task: ClaimedTask, sends: Sequence[NewTask], headers: codec.Object) -> None:
    """Store what a running task sends, once, with new headers that note it. It must have its lock."""
    with db.transaction():
        if (
            WorkerTask.objects.filter(held_with(task.token), id=task.id)
            .exclude(headers=headers)
            .update(headers=headers)
        ):
            enqueue_all(sends)


def held(ids: Sequence[int], token: int) -> list[ClaimedTask]:
    """Return those of the tasks that the token holds, in the order given."""
    return _in_order(ids, db.query(_reading(db.among(ids)), token=token))


def recover(ids: Sequence[int], token: int) -> list[ClaimedTask]:
    """Return what a `lock` took whose reply was lost. It may still be committing, so wait for its rows."""
    with db.transaction():
        list(WorkerTask.objects.filter(id__in=db.listed(ids)).order_by("id").select_for_update().values("id"))
    return held(ids, token)


def _reading(among: str) -> str:
    return f"SELECT {COLUMNS} FROM {TASKS} WHERE id {among} AND {TOKEN} = %(token)s"


def _in_order(ids: Sequence[int], rows: list[db.Row]) -> list[ClaimedTask]:
    by_id = {task.id: task for task in starmap(ClaimedTask, rows)}
    return [by_id[task_id] for task_id in ids if task_id in by_id]
