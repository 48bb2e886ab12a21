"""`Batch`: a set of tasks that ends once, after the last of them."""

import sys
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, ExitStack, contextmanager
from typing import Any, Self

import msgspec
from asgiref.sync import ThreadSensitiveContext
from django.db import transaction

from tasks_app.api import asynchronous, waiting
from tasks_app.api.asynchronous import async_form
from tasks_app.api.tasks import AnyTask, Task
from tasks_app.api.waiting import Update
from tasks_app.batches import counters, members
from tasks_app.batches.counters import Counts
from tasks_app.core.durations import Duration
from tasks_app.core.notation import parse_id
from tasks_app.core.options import checked_label
from tasks_app.core.progress import Progress
from tasks_app.engine import control
from tasks_app.engine.database import db
from tasks_app.engine.rings import wakeups
from tasks_app.engine.tasks import memberships
from tasks_app.engine.tasks.new_tasks import Owner, with_keys
from tasks_app.engine.watching import SLOW_POLL_SECONDS, Watch
from tasks_app.exceptions import BelfryError, InvalidInput, NotFound, WrongState
from tasks_app.models import RunStatus, TaskBatch
from tasks_app.models.runs import FAILURES
from tasks_app.models.tasks import BATCH
from tasks_app.observability.tracing import with_trace

RETRY_ROWS = 10_000


class Batch:
    """Its `with` block is a transaction: the batch and all the members that it adds are stored, or none.

    Each callback is a task, and gets `batch_id`.
    """

    def __init__(
        self, name: str = "batch", *, on_finish: "AnyTask | None" = None, on_success: "AnyTask | None" = None
    ) -> None:
        self._name = checked_label("name of a batch", name)
        given = {"on_finish": on_finish, "on_success": on_success}
        self._callbacks = {when: Task.of(task) for when, task in given.items() if task is not None}
        self._encoded_callbacks(0)  # One that takes no `batch_id` is refused here.
        self._id: int | None = None
        self._blocks: list[ExitStack] = []
        self._async_blocks: list[AsyncExitStack] = []

    @classmethod
    def get(cls, id: int | str) -> Self:
        if (pk := parse_id(str(id))) is None:
            raise InvalidInput(f"A batch's id is a whole number, not {id!r}.")
        batch = cls._with_id(pk)
        batch.row  # noqa: B018
        return batch

    @classmethod
    def _with_id(cls, pk: int) -> Self:
        batch = cls()
        batch._id = pk
        return batch

    def __repr__(self) -> str:
        return f"<Batch {self._id or self._name}>"

    def __json__(self) -> int:
        """For Celery, which writes the options of a chain's later links into the first one's message."""
        return self.id

    def __deepcopy__(self, _: object) -> Self:
        return self

    def __enter__(self) -> Self:
        with ExitStack() as block:
            block.enter_context(transaction.atomic())
            if self._id is None:
                self._create()
            self._blocks.append(block.pop_all())
        return self

    def __exit__(self, *error: Any) -> None:
        self._blocks.pop().__exit__(*error)

    async def __aenter__(self) -> Self:
        """Within the block, add members with async verbs. Only those take part in its transaction."""
        async with AsyncExitStack() as block:
            # Outside a request, coroutines share one thread, and others would write in our transaction.
            await block.enter_async_context(ThreadSensitiveContext())
            block.enter_context(asynchronous.noting_transaction())
            entered = ExitStack()

            def leave(*error: Any) -> None:
                try:
                    entered.__exit__(*error)
                finally:
                    asynchronous.release_connection()

            block.push_async_exit(lambda *error: asynchronous.uninterrupted(asynchronous.call(leave, *error)))
            await asynchronous.uninterrupted(asynchronous.call(entered.enter_context, self))
            self._async_blocks.append(block.pop_all())
        return self

    async def __aexit__(self, *error: Any) -> None:
        await self._async_blocks.pop().__aexit__(*error)

    def _create(self) -> None:
        self._id = pk = TaskBatch.objects.create(name=self._name).pk
        if self._callbacks:
            TaskBatch.objects.filter(pk=pk).update(**self._encoded_callbacks(pk))
        counters.arm(members.key(pk))  # Nobody sees that before the commit.
        wakeups.note_later_task()

    def _encoded_callbacks(self, pk: int) -> dict[str, str]:
        calls = {when: with_keys(task.call_for({"batch_id": pk})) for when, task in self._callbacks.items()}
        return {when: msgspec.json.encode(with_trace(call)).decode() for when, call in calls.items()}

    @property
    def id(self) -> int:
        if self._id is None:
            raise WrongState(
                f"The batch {self._name!r} is not stored yet. Write `with Batch(...) as batch:`."
            )
        return self._id

    @property
    def owner(self) -> Owner:
        return Owner(BATCH, self.id, None)

    @property
    def row(self) -> TaskBatch:
        if row := TaskBatch.objects.filter(pk=self.id).first():
            return row
        raise self._missing()

    def _missing(self) -> NotFound:
        return NotFound(f"There is no batch {self.id}: it was rolled back, or purged.")

    @property
    def name(self) -> str:
        return self.row.name

    @property
    def status(self) -> str:
        return self.row.status

    @property
    def counts(self) -> Counts:
        return members.counts([self.id])[self.id]

    def wait(self, timeout: Duration | None = None, *, progress: bool | None = None) -> Counts:
        """Return the counts when the batch is over, however it ended. Raise WaitTimeout after `timeout`.

        It draws a progress bar if standard error is a terminal, or as `progress` says.
        """
        with self._bar(sys.stderr.isatty() if progress is None else progress) as redraw:

            def is_over() -> bool:
                finished_at = self.row.finished_at
                redraw()
                return finished_at is not None

            waiting.wait_for(is_over, timeout, f"Batch {self.id}")
        return self.counts

    async def aresult(self, timeout: Duration | None = None) -> Counts:
        """Like `wait`, for async code, and with no bar. It holds neither a thread nor a connection."""
        if (counts := await waiting.answer(_ENDINGS, self.id, f"Batch {self.id}", timeout)) is None:
            raise self._missing()
        return counts

    def updates(self) -> AsyncIterator[Update]:
        """Yield the batch's status and how many members are over: now, and at each change, until its end."""
        return waiting.updates(_UPDATES, self.id, f"Batch {self.id}", self._missing())

    @contextmanager
    def _bar(self, is_shown: bool) -> Iterator[Callable[[], None]]:
        if not is_shown:
            yield lambda: None
            return
        from rich import console, progress

        label, failures = (
            progress.TextColumn(f"{{task.fields[{n}]}}", markup=False) for n in ("name", "bad")
        )
        columns = label, progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()
        with progress.Progress(*columns, failures, console=console.Console(stderr=True)) as bar:
            line = bar.add_task("", name=self.name, bad="")

            def redraw() -> None:
                now = self.counts
                bar.update(line, total=now.members, completed=now.members - now.pending, bad=now.trouble)

            yield redraw

    def cancel(self) -> bool:
        """Cancel the members that are not over, and take no more. Return False if the batch was over."""
        return members.cancel(self.row.pk)

    def retry_failed(self, *, cancelled: bool = False) -> int:
        """Enqueue the failed members again, and the `cancelled` ones if asked. Return how many."""
        statuses = sorted(FAILURES | {RunStatus.CANCELLED} if cancelled else FAILURES)
        count = last = 0
        # All at once, or the batch could end on the first of them.
        with transaction.atomic():
            db.take_write_lock()
            if (row := self.row).is_cancelled and not row.finished_at:
                raise WrongState(f"{row} is still being cancelled. Try again when it is over.")
            runs = row.member_runs.exclude(status=RunStatus.SUCCEEDED).filter(status__in=statuses)
            while ids := list(
                runs.filter(id__gt=last).order_by("id").values_list("id", flat=True)[:RETRY_ROWS]
            ):
                answers = control.retry_many(ids, for_owner=True).values()
                count += sum(not isinstance(answer, BelfryError) for answer in answers)
                last = ids[-1]
        return count

    @classmethod
    async def aget(cls, id: int | str) -> Self:
        return await asynchronous.call(cls.get, id)

    async def aname(self) -> str:
        return await asynchronous.call(lambda: self.name)

    async def astatus(self) -> str:
        return await asynchronous.call(lambda: self.status)

    async def acounts(self) -> Counts:
        return await asynchronous.call(lambda: self.counts)

    acancel = async_form(cancel)
    aretry_failed = async_form(retry_failed)


def _statuses(ids: set[int]) -> dict[int, str]:
    return dict(TaskBatch.objects.filter(pk__in=db.id_list([*ids])).values_list("pk", "status"))


def _endings(ids: set[int]) -> dict[int, Counts | None]:
    statuses = _statuses(ids)
    over = [pk for pk, status in statuses.items() if status != TaskBatch.Status.RUNNING]
    return {**dict.fromkeys(ids - statuses.keys()), **(members.counts(over) if over else {})}


def _updates(ids: set[int]) -> dict[int, Update | None]:
    statuses = _statuses(ids)  # Before the counts, so that those of a batch that is over are its last.
    found: dict[int, Update | None] = dict.fromkeys(ids)
    for pk, counts in members.counts([*statuses]).items():
        progress = Progress(counts.members - counts.pending, counts.members)
        is_over = statuses[pk] != TaskBatch.Status.RUNNING
        found[pk] = Update(statuses[pk], progress, counts.trouble or None, is_over)
    return found


_ENDINGS = Watch(_endings)
_UPDATES = Watch(_updates, SLOW_POLL_SECONDS)


memberships.by_owner_kind[BATCH] = memberships.Membership(members.join, members.take_back, Batch._with_id)  # noqa: SLF001
