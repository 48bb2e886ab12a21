"""The events of a cron schedule, as text in the configured time zone."""

from datetime import datetime

from tasks_app.core.notation import time_to_string
from tasks_app.engine.database import db
from tasks_app.jobs.importing.from_settings import five_field_cron
from tasks_app.scheduler_db import arguments
from tasks_app.scheduler_db.arguments import Moment


def next_event_get(schedule: str, start_time: Moment | None = None) -> str:
    """Return the first event strictly after the time, which by default is now."""
    return time_to_string(five_field_cron(schedule).next_after(_start(start_time)))


def previous_event_get(schedule: str, start_time: Moment | None = None) -> str:
    """Return the last event at or before the time, which by default is now."""
    return time_to_string(five_field_cron(schedule).previous(_start(start_time)))


def next_event_list(schedule: str, start_time: Moment | None, stop_time: Moment) -> list[str]:
    """Return the events after the start, up to and including the stop."""
    events = five_field_cron(schedule).between(_start(start_time), arguments.event("stop_time", stop_time))
    return list(dict.fromkeys(map(time_to_string, events)))  # A repeated hour reads the same both times.


def _start(start_time: Moment | None) -> datetime:
    return db.now() if start_time is None else arguments.event("start_time", start_time)
