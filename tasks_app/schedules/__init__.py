"""Schedules as immutable values. Nothing here reads a clock or a database: time is an argument."""

from tasks_app.schedules.after import After
from tasks_app.schedules.base import Autorun, Manual, Schedule
from tasks_app.schedules.calendars import Calendar
from tasks_app.schedules.cron import Cron
from tasks_app.schedules.errors import InvalidSchedule
from tasks_app.schedules.intervals import Every, Once

__all__ = ["After", "Autorun", "Calendar", "Cron", "Every", "InvalidSchedule", "Manual", "Once", "Schedule"]
