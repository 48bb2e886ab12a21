"""Giving each entry of CELERY_BEAT_SCHEDULE its place when a beat starts: a row, or a bookmark of its own.

An entry has one place at a time, and takes its last run along to the other. So django-celery-beat can be
added or removed, even while older beats still run, and no slot is lost or doubled.
"""

import logging
from collections.abc import Collection, Mapping
from datetime import datetime
from typing import Any

from celery.utils.time import maybe_make_aware
from django.db import DatabaseError
from django.db.models import Q

from tasks_app.celery.periodic import bookmarks, entries, rows, schedulers, storing, timing
from tasks_app.celery.periodic.lazy import Entry
from tasks_app.celery.routes import app
from tasks_app.engine.database import db, db_errors
from tasks_app.jobs.scheduling import service
from tasks_app.models import DeclaredRow, RecurrentTask
from tasks_app.models.periodic import PERIODIC

LOCK = "the beat schedule"

logger = logging.getLogger("belfry")


@service.declarer
def store_beat_schedule() -> None:
    app.finalize(auto=True)  # Its signal is where projects call `add_periodic_task`.
    store_entries(entries.built_in())


def store_entries(built_in: Mapping[str, Entry] = {}) -> None:
    declared = {**built_in, **app.conf.beat_schedule}
    _follow_entries(declared.keys())
    for name, entry in declared.items():
        try:
            with db.transaction():
                db.lock_named(LOCK)
                if rows.are_installed() and not timing.decides_for_itself(entries.schedule_of(entry)):
                    _place_in_row(name, entry)
                else:
                    _place_in_bookmark(name, entry)
        except Exception as error:
            if db_errors.is_transient(error):
                raise
            logger.exception("Cannot store %r of the beat schedule.", name)
    entries.review()
    if rows.are_installed():
        bookmarks.review_all()
    elif left := RecurrentTask.objects.filter(owner_kind=PERIODIC).exclude(next_execution_time=None):
        names = ", ".join(each.name for each in left)
        logger.warning("These periodic tasks stop until django_celery_beat is installed again: %s.", names)
        left.update(next_execution_time=None)


def _follow_entries(names: Collection[str]) -> None:
    """Stop what the entries that have gone have left, and switch on again the rows whose entries are back."""
    with db.transaction():
        db.lock_named(LOCK)
        # A process that has not loaded the project's Celery app knows none of its entries.
        ours = DeclaredRow.objects.filter(app=str(app.main))
        gone = ours.exclude(name__in=names).filter(was_switched_off=False)
        entries.bookmarks(gone.values_list("name", flat=True)).delete()
        # Without django-celery-beat its rows are out of reach, so the names are kept until it is back.
        if rows.are_installed():
            storing.switch(ours.filter(name__in=names, was_switched_off=True), on=True)
            ours.filter(name__in=storing.switch(gone, on=False)).update(was_switched_off=True)
            DeclaredRow.objects.filter(Q(name__in=names) | Q(pk__in=gone)).delete()
        DeclaredRow.objects.bulk_create(
            (DeclaredRow(name=name, app=str(app.main)) for name in names),
            update_conflicts=True,
            update_fields=["app"],
            unique_fields=["name"],
        )


def _place_in_row(name: str, entry: Entry) -> None:
    # The lock waits for a beat that is firing the entry, so the run that it makes is the one taken along.
    own = entries.bookmarks([name]).select_for_update().first()
    storing.store(name, entry)
    if own is None:
        return
    if last_run := own.last_execution_time:
        rows.named(name).exclude(last_run_at__gt=last_run).update(last_run_at=last_run)
    else:  # A row that has never run counts from its last change.
        rows.named(name).update(date_changed=entries.counts_from(None, own.note))
    own.delete()


def _place_in_bookmark(name: str, entry: Entry) -> None:
    of_row = bookmarks.of_row_named(name).select_for_update().first()
    row = rows.named(name).first() if rows.are_installed() else None
    if row and not row.enabled:
        logger.warning("%r of the beat schedule does not run while its periodic task is disabled.", name)
    runs: list[datetime | None] = [row and row.last_run_at]
    if of_row:
        runs += [of_row.last_execution_time, timing.noted_run(of_row.note)]
        of_row.delete()
    last_run, own = max(filter(None, runs), default=None), entries.bookmarks([name])
    if not own.exists():
        if not last_run and (first := entry.get("last_run_at")):
            last_run = maybe_make_aware(first)
        entries.mark(name, last_run, since=of_row.create_time if of_row else db.now())
    elif last_run:
        own.exclude(last_execution_time__gte=last_run).update(last_execution_time=last_run)


def leave_to_another_beat() -> None:
    """Let Celery's schedules wait for no beat of Belfry's. One that fires them takes them up again."""
    RecurrentTask.objects.filter(owner_kind=PERIODIC).update(next_execution_time=None)
    # Unlike a row, an entry learns nothing of the other beat's runs, and would later repeat the last of them.
    entries.bookmarks().update(next_execution_time=None, last_execution_time=None, note=None)


def note_start_of_beat(beat: Any) -> None:
    """A project that goes back to its own beat would be told for ever that its schedules are overdue."""
    if not schedulers.is_ours(type(beat.scheduler)):
        try:
            leave_to_another_beat()
        except DatabaseError as error:  # The project's own beat needs neither the database nor our tables.
            logger.debug("Cannot leave the schedules to this beat: %s", error)
        finally:
            db.disconnect()
