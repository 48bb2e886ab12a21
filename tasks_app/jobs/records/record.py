"""The fields of a record, and how they map to a job's schedule and steps."""

from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple
from uuid import UUID

from tasks_app.exceptions import InvalidInput
from tasks_app.jobs.steps import SQL, NatsPublish, Step
from tasks_app.jobs.steps.base import Arguments
from tasks_app.jobs.timetable import slots
from tasks_app.models import Job
from tasks_app.models.jobs import Columns, Revision
from tasks_app.schedules import Cron

EXECUTE_SQL, NATS_PUBLISH = "execute_sql", "nats_publish"
ACTIONS: dict[str, type[Step]] = {EXECUTE_SQL: SQL, NATS_PUBLISH: NatsPublish}
# The action type of a job that does more than a record can say. Such a record cannot be written back.
STEPS = "steps"


@dataclass(frozen=True)
class JobRecord:
    id: UUID
    tenant_id: int | None
    party_id: UUID | None
    job_name: str
    description: str
    schedule_expression: str
    time_zone: str | None
    action_type: str
    command: str
    action_payload: Arguments
    is_active: bool
    version: int
    modified_by: str
    performed_by: str
    change_reason_code: str
    change_commentary: str
    valid_from: datetime
    valid_to: datetime | None


class Action(NamedTuple):
    action_type: str
    command: str
    action_payload: Arguments

    @staticmethod
    def of(revision: Revision) -> "Action":
        for action_type, kind in ACTIONS.items():
            match revision.steps:
                case [{"type": kind.task_type, "data": dict(data), "options": options}] if not options:
                    unused = revision.metadata.get("record", {})
                    usual = {own.name: own.default for own in kind.own_fields()}
                    chosen = {name: value for name, value in data.items() if value != usual.get(name)}
                    command = chosen.pop("command", unused.get("command", ""))
                    return Action(action_type, command, unused.get("action_payload", {}) | chosen)
        return Action(STEPS, "", {})

    def job_fields(self) -> Columns:
        """The payload fills the step's fields. What the step has no use for is kept, to be read back."""
        kind = ACTIONS.get(self.action_type)
        if kind is None:
            raise InvalidInput(f"The action type is {' or '.join(ACTIONS)}, not {self.action_type!r:.80}.")
        usual = {own.name: own.default for own in kind.own_fields()}
        data = {
            name: value for name, value in self.action_payload.items() if name in usual.keys() - {"command"}
        }
        # A value that equals the default would not show in the step.
        implied = {name for name, value in data.items() if value != usual[name]}
        rest = {name: value for name, value in self.action_payload.items() if name not in implied}
        unused: dict[str, Arguments | str] = {"action_payload": rest} if rest else {}
        if "command" in usual:
            data["command"] = self.command
        elif self.command:
            unused["command"] = self.command
        return {"steps": [kind.from_data(data)], "metadata": {"record": unused} if unused else {}}


def record_of(revision: Revision, job: Job) -> JobRecord:
    expression, zone = schedule_of(revision)
    return JobRecord(
        id=job.uuid,
        tenant_id=job.tenant_id,
        party_id=revision.party_id,
        job_name=revision.name,
        description=revision.description,
        schedule_expression=expression,
        time_zone=zone,
        **Action.of(revision)._asdict(),
        is_active=revision.is_active,
        version=revision.version,
        modified_by=revision.modified_by,
        performed_by=revision.performed_by,
        change_reason_code=revision.change_reason_code,
        change_commentary=revision.change_commentary,
        valid_from=revision.valid_from,
        valid_to=getattr(revision, "valid_to", None),
    )


def schedule_of(revision: Revision) -> tuple[str, str | None]:
    """A cron expression as it was typed, or any other schedule in words, and its zone."""
    try:
        schedule = slots.schedule_of(revision)
    except InvalidInput as error:
        return str(error), None
    if isinstance(schedule, Cron) and not (schedule.start or schedule.end or schedule.holidays):
        return schedule.expression, schedule.tz
    return schedule.describe(), schedule.zone
