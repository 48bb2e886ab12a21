"""The part of `current_task()` with which a long task saves its place."""

from collections.abc import AsyncIterator, Iterator
from typing import TYPE_CHECKING, Any, TypeVar, cast

from asgiref.sync import sync_to_async
from django.db.models import Model, QuerySet

from tasks_app.core import codec
from tasks_app.engine import checkpoints
from tasks_app.engine.cursors import PAGE_ROWS, Cursor

if TYPE_CHECKING:
    from tasks_app.engine.claimed import ClaimedTask

M = TypeVar("M", bound=Model)


class Resumable:
    __slots__ = ()

    @property
    def _task(self) -> "ClaimedTask":
        return cast("ClaimedTask", self)

    def checkpoint(self, value: Any) -> None:
        """Store a JSON value for later attempts, with the open transaction if there is one.

        Outside a transaction, if the worker has been told to stop, the task ends here and starts again
        on another. Making a checkpoint is consent to that.
        """
        checkpoints.save(self._task, checkpoints.OWN, codec.encode(value, "checkpoint"))

    @property
    def last_checkpoint(self) -> Any:
        """The value of the latest checkpoint, of this attempt or an earlier one. None before the first."""
        return codec.decode(checkpoints.load(self._task, checkpoints.OWN) or "null")

    def iterate(
        self, queryset: QuerySet[M], *, name: str | None = None, size: int = PAGE_ROWS
    ) -> Iterator[M]:
        """Yield the rows by primary key, `size` at a time in memory, from where earlier attempts got to.

        About once a second it makes a checkpoint of its own. Loops over one model each need a `name`.
        """
        return Cursor(self._task, queryset, name, size).rows()

    async def acheckpoint(self, value: Any) -> None:
        await sync_to_async(self.checkpoint)(value)

    async def alast_checkpoint(self) -> Any:
        return await sync_to_async(lambda: self.last_checkpoint)()

    def aiterate(
        self, queryset: QuerySet[M], *, name: str | None = None, size: int = PAGE_ROWS
    ) -> AsyncIterator[M]:
        return Cursor(self._task, queryset, name, size).arows()
