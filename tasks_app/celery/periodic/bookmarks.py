"""Keeping one bookmark for each row, a page of rows at a time, so that no tick grows with the table.

A bookmark that is wrong is only made due. Firing then looks at the row under a lock, and puts it right.
"""

import time
from datetime import datetime

from django.apps import apps
from django.db.models import QuerySet, TextField, Value
from django.db.models.functions import Cast, Concat, Now

from tasks_app.celery.periodic import entries, rows, timing
from tasks_app.celery.periodic.rows import Row, read
from tasks_app.engine.database import bulk, db
from tasks_app.engine.database.dialects import BOOKMARKS
from tasks_app.models import RecurrentTask
from tasks_app.models.periodic import PERIODIC

PAGE_ROWS = 500
LOOK_SECONDS = 0.5
# `update()` and `bulk_create()` announce nothing, so an idle beat also reads on at this pace.
PAGE_SECONDS = 2.5


class Watcher:
    """A beat's place in the table. It hurries through every row when django-celery-beat notes a change."""

    def __init__(self) -> None:
        self._seen_change: datetime | None = None
        self._after_id = 0
        self._ends_to_reach = 0
        self._next_look = self._next_page = 0.0

    @property
    def is_behind(self) -> bool:
        return bool(self._ends_to_reach)

    def keep_up(self) -> None:
        """Do what is due, which is at most one page."""
        now = time.monotonic()
        if now >= self._next_look:
            self._next_look = now + LOOK_SECONDS
            if (change := apps.get_model(rows.APP, "PeriodicTasks").last_change()) != self._seen_change:
                self._seen_change = change
                self._ends_to_reach = 2 if self._after_id else 1
        if self._ends_to_reach or now >= self._next_page:
            self._next_page = now + PAGE_SECONDS
            owed, self._ends_to_reach = self._ends_to_reach, 0  # After an error there is no hurry.
            self._after_id = review(self._after_id)
            self._ends_to_reach = owed if self._after_id else max(owed - 1, 0)


def review_all() -> None:
    after_id = review(0)
    while after_id:
        after_id = review(after_id)


def review(after_id: int) -> int:
    """Bring the bookmarks of the next page of rows in step. Return where to go on, or 0 at the end."""
    page = read(rows.model().objects.filter(id__gt=after_id).order_by("id")[:PAGE_ROWS])
    last_id: int = page[-1].pk if len(page) == PAGE_ROWS else 0
    ours = RecurrentTask.objects.filter(owner_kind=PERIODIC)
    in_range = ours.filter(owner_id__gt=after_id, **({"owner_id__lte": last_id} if last_id else {}))
    found = in_range.values_list("owner_id", "name", "last_execution_time", "next_execution_time", "note")
    names = {row_id: name for row_id, name, *_ in found}
    times = {each[0]: each[2:] for each in found}

    # An entry that has a bookmark of its own fires by that, so its row must have none. Another beat may be
    # giving it one just now, and deletes the row's bookmark in the same transaction. If we read the entries'
    # bookmarks before that commit and the rows' after it, we would see neither, give the row a new one, and
    # the entry would fire twice. So the entries' bookmarks are read last.
    taken = set(entries.bookmarks().values_list("owner_id", flat=True))
    if taken and (of_entries := [row.pk for row in page if entries.id_of(row.name) in taken]):
        ours.filter(owner_id__in=db.id_list(of_entries)).delete()
        page = [row for row in page if row.pk not in of_entries]
    if missing := [row for row in page if row.pk not in times]:
        _mark(missing)
    marked = [row for row in page if row.pk in times]
    if wrong := [row.pk for row in marked if not _is_right(row, *times[row.pk])]:
        ours.filter(owner_id__in=db.id_list(wrong)).update(next_execution_time=Now())
    for row in marked:
        if names[row.pk] != _label(row):
            ours.filter(owner_id=row.pk).update(name=_label(row))
    if gone := times.keys() - {row.pk for row in page}:
        # Another beat may have marked a row that is newer than the page.
        in_range.filter(owner_id__in=db.id_list([*filter(None, gone)])).exclude(
            owner_id__in=rows.model().objects.values("id")
        ).delete()
    return last_id


def _mark(page: list[Row]) -> None:
    """Give the rows bookmarks that are due, unless another beat has just done so."""
    given, parameters = bulk.select_values(
        {"owner_id": ("bigint", [row.pk for row in page]), "name": ("text", [_label(row) for row in page])},
        {"owner_kind": ("text", PERIODIC), "type": ("text", "PeriodicTask")},
    )
    db.query(
        f"""INSERT INTO {BOOKMARKS} (owner_id, name, owner_kind, type, next_execution_time)
            SELECT *, {db.dialect().now} FROM ({given}) AS new WHERE true ON CONFLICT DO NOTHING""",
        **parameters,
    )


def _label(row: Row) -> str:
    """The id keeps it unique while rows trade names."""
    return f"{row.name[:170]} (#{row.pk})"


def of_row_named(name: str) -> QuerySet[RecurrentTask]:
    """Find a row's bookmark by its label, which also works once the table of rows is out of reach."""
    label = Concat(
        Value(f"{name[:170]} (#"), Cast("owner_id", TextField()), Value(")"), output_field=TextField()
    )
    return RecurrentTask.objects.filter(owner_kind=PERIODIC, name=label)


def _is_right(row: Row, passed: datetime | None, next_look: datetime | None, note: str | None) -> bool:
    try:
        return timing.next_look(row, timing.passed(row, passed, note)) == next_look
    except Exception:  # Firing reports a broken schedule once, and then leaves the bookmark without a time.
        return next_look is None
