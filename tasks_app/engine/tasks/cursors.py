"""Going through a queryset by primary key, with a checkpoint as the cursor."""

import time
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import suppress
from typing import Any, Generic, Protocol, TypeVar

from asgiref.sync import sync_to_async
from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Model, QuerySet

from tasks_app.core import codec, django_internals
from tasks_app.core.options import checked_label
from tasks_app.engine.database import db
from tasks_app.engine.tasks import checkpoints
from tasks_app.exceptions import Interrupted, InvalidInput

M = TypeVar("M", bound=Model)

PAGE_ROWS = 1000
SAVE_SECONDS = 1.0


class LoopingTask(checkpoints.CheckpointedTask, Protocol):
    """The parts of a `ClaimedTask` that its loops need."""

    loops: tuple["Cursor[Any]", ...]

    @property
    def clear_data(self) -> str: ...


class Cursor(Generic[M]):
    """One loop over a queryset. A row is done once the loop has asked for the next."""

    def __init__(self, task: LoopingTask, queryset: QuerySet[M], name: str | None, size: int) -> None:
        _check(queryset, size)
        self._task, self._size = task, size
        self.usual_for = queryset.model._meta.label if name is None else None  # The model of a nameless loop.
        if self.usual_for:
            self._name = _usual_name(task, self.usual_for)
        else:
            self._name = f"loop {checked_label('name of a loop', name)}"
        self._rows = queryset.order_by("pk")
        self._primary_key = queryset.model._meta.pk
        self._read_up_to: str | None = None  # Keys are kept as text, in which form any of them fits JSON.
        self._has_more = True
        self._unsaved: str | None = None  # The key of the last row that is done.
        self._depth: int | None = None  # Of the atomic blocks around that row. A coroutine can have none.
        self._save_at = time.monotonic() + SAVE_SECONDS
        task.loops = (*task.loops, self)

    def rows(self) -> Iterator[M]:
        databases = connections.all()
        while page := self._next_page():
            for key, row in page:
                yield row
                self._depth = _depth_in(databases)
                if self._note_done(key):
                    self._save()
        self._finish()

    def pages(self) -> Iterator[list[M]]:
        while page := self._next_page():
            yield [row for _, row in page]
            self._depth = _depth_in(connections.all())
            if self._note_done(page[-1][0]):
                self._save()
        self._finish()

    async def arows(self) -> AsyncIterator[M]:
        while page := await sync_to_async(self._next_page)():
            for key, row in page:
                yield row
                if self._note_done(key):
                    await sync_to_async(self._save)()
        await sync_to_async(self._finish)()

    def save_as_attempt_ends(self) -> None:
        """Rows that were done in a transaction do not count, since the error may have rolled it back."""
        if self._depth in (None, _depth_in(connections.all())):
            self._save(may_hand_over=False)

    def _next_page(self) -> list[tuple[str, M]]:
        """The keys are taken now, since the loop may delete a row, which clears its key."""
        if not self._has_more:
            return []
        if self._read_up_to is None and (saved := checkpoints.load(self._task, self._name)):
            self._read_up_to = codec.decode(saved)
        rest = self._rows
        if self._read_up_to is not None:
            rest = rest.filter(pk__gt=self._primary_key.to_python(self._read_up_to))
        rows = list(rest[: self._size])
        if rows and not isinstance(rows[0], Model):
            raise InvalidInput("iterate needs model instances. In the place of values(), use only().")
        page = [(self._primary_key.value_to_string(row), row) for row in rows]
        self._has_more = len(page) == self._size
        if page:
            self._read_up_to = page[-1][0]
        return page

    def _note_done(self, key: str) -> bool:
        """Return whether it is time to save."""
        self._unsaved = key
        return time.monotonic() >= self._save_at

    def _save(self, *, may_hand_over: bool = True) -> None:
        key, self._unsaved = self._unsaved, None
        if key is not None:
            checkpoints.save(self._task, self._name, codec.encode(key), may_hand_over=may_hand_over)
        self._save_at = time.monotonic() + SAVE_SECONDS

    def _finish(self) -> None:
        if not self.usual_for:  # A task may have any number of loops with names.
            self._task.loops = tuple(loop for loop in self._task.loops if loop is not self)
        self._save()


class Rows(Iterator[M]):
    """What `iterate` returns."""

    def __init__(self, cursor: Cursor[M]) -> None:
        self._cursor, self._rows = cursor, cursor.rows()

    def __next__(self) -> M:
        return next(self._rows)

    def __length_hint__(self) -> int:
        """`list` and `sorted` ask for this before they read all the rows. A loop never does."""
        raise InvalidInput(
            "The rows of iterate cannot be collected, since each counts as done once the next is read, "
            "and a restart would skip them. Loop over them, or over iterate(...).pages()."
        )

    def pages(self) -> Iterator[list[M]]:
        """Yield lists of `size` rows. Those of a list are done once the loop has asked for the next."""
        return self._cursor.pages()


def save_loops(task: LoopingTask) -> None:
    """Save the place of each loop that an exception has cut short.

    Without this, a task that raises Retry after a few quick rows would start from the same row for ever.
    """
    if not task.options.atomic:
        # The session may be broken or the lock lost. The error that ends the attempt says more.
        with suppress(Exception, Interrupted):
            for loop in task.loops:
                loop.save_as_attempt_ends()


def _depth_in(databases: Iterable[BaseDatabaseWrapper]) -> int:
    """All of them count, since a loop may read from a replica and write to another database."""
    return sum(map(django_internals.atomic_depth, databases))


def _check(queryset: object, size: object) -> None:
    if not isinstance(queryset, QuerySet):
        raise InvalidInput(
            f"iterate takes a queryset, such as Model.objects.all(), not {type(queryset).__name__}."
        )
    if type(size) is not int or size < 1:
        raise InvalidInput(f"The size of a page must be a whole number from 1, not {size!r:.50}.")
    if django_internals.is_sliced(queryset):
        raise InvalidInput("iterate cannot go on in a queryset that is sliced. Use filter().")
    key = queryset.model._meta.pk
    if django_internals.chosen_order(queryset) not in ([], ["pk"], [key.name], [key.attname]):
        raise InvalidInput("iterate goes by primary key, so the queryset can have no other order.")


def _usual_name(task: LoopingTask, model: str) -> str:
    """Other arguments may mean other rows, so a Retry that changes them gives the loop a new cursor."""
    if any(loop.usual_for == model for loop in task.loops):
        raise InvalidInput(
            f"This task has a loop over {model} already, whose cursor another would share. Give each a name=."
        )
    return f"rows of {model} for {db.digest(task.clear_data)}"
