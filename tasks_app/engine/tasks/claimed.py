"""A task as the process that has its lock sees it."""

import time
from collections.abc import AsyncIterator, Sequence
from datetime import datetime
from typing import Any, TypeVar
from zoneinfo import ZoneInfo

import msgspec
from asgiref.sync import sync_to_async
from django.db.models import Model, QuerySet

from tasks_app.core import codec, encryption, registry
from tasks_app.core.masking import MAX_SECRETS, PARAMS_HEADER, inputs_json, secrets_of, without_repeats
from tasks_app.core.options import TaskOptions
from tasks_app.core.step_runner import TimesItsSteps
from tasks_app.core.task_log import TaskLog
from tasks_app.engine.database.dialects import as_json
from tasks_app.engine.tasks import checkpoints, memberships
from tasks_app.engine.tasks.cursors import PAGE_ROWS, Cursor, Rows
from tasks_app.engine.tasks.new_tasks import BatchReference, NewTask, batch_owner
from tasks_app.engine.tasks.permits import Permit
from tasks_app.exceptions import InvalidInput, WrongState
from tasks_app.models.jobs import JOB
from tasks_app.models.tasks import BATCH
from tasks_app.models.workflows import WORKFLOW

M = TypeVar("M", bound=Model)


SLOT_HEADER = "slot"  # On the steps of jobs: the time in ISO form, a space, and its zone.
PUBLISH_SECONDS = 1.0  # How long a log line or progress waits, so that a quick task costs no write.
MAX_PROGRESS = 10**18


class ClaimedTask(msgspec.Struct, gc=False):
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
    step_secrets: tuple[str, ...] = ()  # Among the arguments that a workflow's function has given its steps.

    @property
    def options(self) -> TaskOptions:
        return TaskOptions.from_json(self.stored_options)

    @property
    def clear_data(self) -> str:
        """`data`, decrypted if the task is encrypted. It is not kept, since a pending ending stores tasks."""
        return encryption.decrypt(self.data) if self.options.encrypt else self.data

    @property
    def inputs(self) -> str:
        """All that the task was given, as JSON. Its secrets are masked wherever the task repeats them."""
        data = encryption.decrypt_if_possible(self.data) if self.options.encrypt else self.data
        inputs = inputs_json(self.type, data or "", self.stored_headers)
        return f"[{inputs},{as_json({'secrets': self.step_secrets})}]" if self.step_secrets else inputs

    def note_step_arguments(self, arguments: str) -> None:
        """They are not stored, so only this attempt can tell their secrets in its log, output and errors."""
        if new := [secret for secret in secrets_of(arguments) if secret not in self.step_secrets]:
            self.step_secrets = (*self.step_secrets, *new)[-MAX_SECRETS:]
            if self.logged:
                self.logged.arguments = self.inputs

    @property
    def headers(self) -> codec.Object:
        headers: codec.Object = codec.decode(self.stored_headers) if self.stored_headers else {}
        return headers

    @property
    def batch(self) -> Any:
        """The `Batch` that the task is a member of, or None."""
        return (
            memberships.by_owner_kind[BATCH].handle(self.owner_id or 0) if self.owner_kind == BATCH else None
        )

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
            is_valid = 0 <= done <= MAX_PROGRESS and (total is None or 0 <= total <= MAX_PROGRESS)
        except (TypeError, ValueError, ArithmeticError):
            is_valid = False
        if not is_valid:
            raise InvalidInput(f"progress takes numbers from 0 to 10**18, not {done!r:.50} of {total!r:.50}.")
        self.reported = done, total
        self.publish_at = self.publish_at or time.monotonic() + PUBLISH_SECONDS

    def checkpoint(self, value: Any) -> None:
        """Store a JSON value for later attempts, with the open transaction if there is one.

        Outside a transaction, if the worker has been told to stop, the task ends here and starts again
        on another. Making a checkpoint is consent to that.
        """
        checkpoints.save(self, checkpoints.DEFAULT_NAME, codec.encode(value, "checkpoint"))

    @property
    def last_checkpoint(self) -> Any:
        """The value of the latest checkpoint, of this attempt or an earlier one. None before the first."""
        return codec.decode(checkpoints.load(self, checkpoints.DEFAULT_NAME) or "null")

    def iterate(self, queryset: QuerySet[M], *, name: str | None = None, size: int = PAGE_ROWS) -> Rows[M]:
        """Yield the rows by primary key, `size` at a time in memory, from where earlier attempts got to.

        About once a second it makes a checkpoint of its own. Loops over one model each need a `name`.
        """
        return Rows(Cursor(self, queryset, name, size))

    async def acheckpoint(self, value: Any) -> None:
        await sync_to_async(self.checkpoint)(value)

    async def alast_checkpoint(self) -> Any:
        return await sync_to_async(lambda: self.last_checkpoint)()

    def aiterate(
        self, queryset: QuerySet[M], *, name: str | None = None, size: int = PAGE_ROWS
    ) -> AsyncIterator[M]:
        return Cursor(self, queryset, name, size).arows()

    def stored_output(self) -> str | None:
        """The history may not keep the arguments by which pages could tell their secrets in it."""
        if not (output := self.output):
            return output
        if not isinstance(output, str):
            raise TypeError(f"A task's output must be text, not {type(output).__name__}.")
        # Belfry writes that of an absorbed call, perhaps in a process that has no key.
        if not self.options.encrypt or self.absorbed_by or encryption.is_encrypted(output):
            return without_repeats(output, self.inputs)
        return encryption.encrypt(without_repeats(output, self.inputs))

    def add_to_log(self, line: str) -> None:
        self.logged = self.logged or TaskLog(self.inputs, encrypt=bool(self.options.encrypt))
        self.logged.add(line)
        self.publish_at = self.publish_at or time.monotonic() + PUBLISH_SECONDS
