"""Driving jobs by hand: a clock that stands where it is put, and a worker inside the test."""

from datetime import UTC, datetime, timedelta

from tasks_app import jobs
from tasks_app.engine import recurrence
from tasks_app.engine.database import db
from tasks_app.worker import inline
from tests.sample.basics import add, mark

STEPS = [jobs.Call(add, a=1)]


def utc(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC)


class Clock:
    """Stands in for the database's clock wherever slots and versions are timed."""

    def __init__(self, monkeypatch, now="2027-01-04 12:00:30"):
        self.now = utc(now)
        monkeypatch.setattr(db, "now", lambda: self.now)

    def fire_at(self, text):
        """Fire at a time of this day, or at a date and time."""
        self.set(text)
        return recurrence.fire_due()

    def set(self, text):
        self.now = utc(text if "-" in text else f"{self.now.date()} {text}")

    def advance(self, **amount):
        self.now += timedelta(**amount)


def marks(*labels):
    return [jobs.Call(mark, label=label) for label in labels]


def work():
    """Run every task that is due."""
    return inline.run_due()


def history(job):
    """Its slots in order, as in "12:01 succeeded" and "12:02-12:04 missed x3"."""
    return [
        f"{run.slot:%H:%M}-{run.last_slot:%H:%M} {run.skip_reason} x{run.slot_count}"
        if run.last_slot
        else f"{run.slot:%H:%M} {run.skip_reason or run.status}"
        for run in job.runs.exclude(slot=None).order_by("slot")
    ]
