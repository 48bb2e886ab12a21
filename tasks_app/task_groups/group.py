"""A task group: a draft of a job, which `commit` makes its next version."""

from collections.abc import Iterable, Mapping
from typing import Any
from uuid import uuid4
from xml.etree.ElementTree import Element, SubElement

import msgspec
from django.conf import settings

from tasks_app import jobs
from tasks_app.core import codec, xml_text
from tasks_app.core.durations import Duration
from tasks_app.engine import recurrence
from tasks_app.engine.database import db
from tasks_app.exceptions import InvalidInput, WrongState
from tasks_app.jobs.defining import definitions
from tasks_app.jobs.timetable import bookmarks, slots
from tasks_app.models import Job, JobRun
from tasks_app.models.jobs import Columns
from tasks_app.schedules import Autorun, Schedule
from tasks_app.task_groups import constants
from tasks_app.task_groups.group_tasks import TAKES, GroupTask
from tasks_app.task_groups.properties import Properties
from tasks_app.task_groups.timing import Timing, TimingValues, milliseconds, properties_of

KEY = "task_group"  # In a job's metadata: the properties that its schedule ignores.


class TaskGroup(Properties):
    """Tasks that run one after another, on a schedule or when the scheduler starts. Dates are epoch ms."""

    NONE, HOURLY, DAILY = constants.NONE, constants.HOURLY, constants.DAILY
    WEEKLY, MONTHLY, YEARLY = constants.WEEKLY, constants.MONTHLY, constants.YEARLY
    SUNDAY, MONDAY, TUESDAY = constants.SUNDAY, constants.MONDAY, constants.TUESDAY
    WEDNESDAY, THURSDAY = constants.WEDNESDAY, constants.THURSDAY
    FRIDAY, SATURDAY = constants.FRIDAY, constants.SATURDAY
    BBJ_PROGRAM, SCALL = constants.BBJ_PROGRAM, constants.SCALL
    PAUSE, RESUME = constants.PAUSE, constants.RESUME

    # With slots, a misspelt property is an error.
    __slots__ = ("_enabled", "_job", "_tasks", "_timing", "_uuid", "name", *Timing.__struct_fields__)

    start_date: int | None
    end_date: int | None
    repeat_type: int
    repeat_frequency: float
    repeat_days: int
    autorun: bool

    def __init__(self, job: Job | None = None) -> None:
        self._job, self._uuid = job, job.uuid if job else uuid4()
        self.name, self._enabled = (job.name, job.is_active) if job else ("", True)
        self._tasks = [GroupTask.of(jobs.Step.from_json(step)) for step in job.steps] if job else []
        stored = job.metadata.get(KEY, {}) | properties_of(slots.schedule_of(job)) if job else {}
        self._timing = Timing(**stored)
        for name in Timing.__struct_fields__:
            setattr(self, name, getattr(self._timing, name))

    def __repr__(self) -> str:
        return f"<TaskGroup {self.name!r}>"

    @property
    def id(self) -> str:
        return str(self._uuid)

    @property
    def next_run(self) -> int | None:
        return milliseconds(jobs.get(self._job).next_run_at) if self._job else None

    @property
    def last_run(self) -> int | None:
        run = self._latest_run()
        return milliseconds(run.admitted_at or run.triggered_at) if run else None

    @property
    def last_status(self) -> str | None:
        run = self._latest_run()
        if run is None:
            return None
        if run.status != JobRun.Status.FAILED:
            return run.get_status_display()
        failed = run.step_runs.last()
        step = jobs.Step.from_json({"type": failed.type, "data": failed.data}).describe() if failed else ""
        return f"Task {run.step + 1} ({step}) failed: {run.error}" if step else f"Failed: {run.error}"

    def new_task(self, task_type: str) -> GroupTask:
        """Make a task. It joins the group when you append it to `get_tasks()`."""
        if task_type not in TAKES:
            raise InvalidInput(f"The type of a task is one of {', '.join(TAKES)}, not {task_type!r:.80}.")
        return GroupTask(task_type)

    def get_tasks(self) -> list[GroupTask]:
        return self._tasks

    def set_tasks(self, tasks: Iterable[GroupTask]) -> None:
        self._tasks[:] = tasks

    def is_enabled(self) -> bool:
        return self._enabled

    def set_enabled(self, flag: bool) -> None:
        self._enabled = flag

    def commit(self, *, by: Any = None) -> None:
        """Save the group. Raise VersionConflict if someone else has changed it since it was read."""
        if not self._tasks or not all(isinstance(task, GroupTask) for task in self._tasks):
            raise InvalidInput("A group needs tasks from new_task(), appended to get_tasks().")
        timing, job = Timing.of(self), self._job
        fields: Columns = {
            "schedule": self._schedule(),
            "steps": [task.to_step() for task in self._tasks],
            "is_active": self._enabled,
            "metadata": (job.metadata if job else {}) | {KEY: _as_properties(timing)},
        }
        if job:
            self._job = jobs.update(job, name=self.name, expected_version=job.version, by=by, **fields)
        else:
            self._job = jobs.define(self.name, uuid=self._uuid, expected_version=0, by=by, **fields)
        self._timing = timing

    def execute_if_appropriate(self) -> bool:
        """Start the committed group if an occurrence is due and it is not running. See `wait`."""
        if self._job is None:
            return False
        with db.transaction():
            job, now = definitions.lock(self._job), db.now()
            schedule = slots.schedule_of(job)
            if not job.is_active or schedule.has_ended(now) or job.runs.unfinished().exists():
                return False
            if occurrence := schedule.previous(now):
                bookmarks.rewind(job, occurrence)
            return any(move.tasks for move in recurrence.fire_due(bookmarks.of(job.pk)))

    def execute_if_autorun(self) -> None:
        job = jobs.get(self._job) if self._job else None
        if job and job.is_active and isinstance(slots.schedule_of(job), Autorun):
            jobs.run(job, trigger=JobRun.Trigger.AUTORUN)

    def wait(self, timeout: Duration | None = None) -> JobRun:
        """Return the latest run when a worker has brought it to an end."""
        if run := self._latest_run():
            return jobs.wait(run, timeout)
        raise WrongState(f"The group {self.name!r} has not run.")

    def get_scheduling_description(self) -> str:
        return self._schedule().describe() + ("" if self._enabled else "; disabled")

    def get_xml(self) -> Element:
        own = {"id": self.id, "name": self.name, "enabled": self._enabled, **_as_properties(Timing.of(self))}
        element = Element("task_group", _attributes(own))
        for task in self._tasks:
            names = ("type", *TAKES.get(task.type, ()), "timeout")
            SubElement(element, "task", _attributes({name: getattr(task, name) for name in names}))
        return element

    def _schedule(self) -> Schedule:
        """The stored one, whatever its kind, until a scheduling property changes."""
        timing, stored = Timing.of(self), slots.schedule_of(self._job) if self._job else None
        if stored and timing == self._timing:
            return stored
        return timing.schedule(getattr(stored, "tz", None) or settings.TIME_ZONE)

    def _latest_run(self) -> JobRun | None:
        if self._job is None:
            return None
        return (
            self._job.runs.exclude(status__in=[JobRun.Status.SKIPPED, JobRun.Status.DUE])
            .order_by("id")
            .last()
        )


def _as_properties(timing: Timing) -> TimingValues:
    values = msgspec.structs.asdict(timing)
    return values | {
        name: round(values[name]) for name in ("start_date", "end_date") if values[name] is not None
    }


def _attributes(values: Mapping[str, object]) -> dict[str, str]:
    given = {name: value for name, value in values.items() if value not in (None, "")}
    texts = {name: value if isinstance(value, str) else codec.encode(value) for name, value in given.items()}
    return {name: xml_text.writable(text) for name, text in texts.items()}
