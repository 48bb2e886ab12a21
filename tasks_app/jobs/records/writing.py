"""Writing, importing and deleting records."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict
from itertools import groupby
from typing import Any, NamedTuple
from uuid import UUID

import msgspec
from django.db import transaction

from tasks_app.core import codec, typed_json
from tasks_app.engine.database import db
from tasks_app.exceptions import InvalidInput, did_you_mean
from tasks_app.jobs.defining import definitions, fields, versions
from tasks_app.jobs.defining.definitions import TenantReference
from tasks_app.jobs.defining.fields import Audit
from tasks_app.jobs.records import reading
from tasks_app.jobs.records.record import EXECUTE_SQL, Action, JobRecord, record_of
from tasks_app.jobs.steps.base import Arguments
from tasks_app.models import Job
from tasks_app.models.jobs import ChangeReason, Columns
from tasks_app.schedules import Cron

MODES = ("upsert", "insert_only", "replace_all")
_SET_BY_THE_STORE = ("performed_by", "valid_from", "valid_to")
_AUDIT = ("modified_by", "change_reason_code", "change_commentary")

Given = JobRecord | Mapping[str, Any]


class _Written(msgspec.Struct):
    job_name: str
    schedule_expression: str
    id: UUID | None = None
    tenant_id: Any = None
    party_id: UUID | None = None
    description: str = ""
    time_zone: str | None = None
    action_type: str = EXECUTE_SQL
    command: str = ""
    action_payload: Arguments | str = {}
    is_active: bool = True
    version: int | None = None
    modified_by: Any = None
    change_reason_code: str | None = None
    change_commentary: str = ""

    def audit(self) -> Audit:
        return Audit(self.modified_by, self.change_reason_code, self.change_commentary)

    def definition(self) -> Columns:
        return {
            "name": self.job_name,
            "uuid": self.id,
            "tenant": self.tenant_id,
            "party_id": self.party_id,
            "description": self.description,
            "schedule": Cron(self.schedule_expression, self.time_zone),
            "is_active": self.is_active,
            "expected_version": self.version,
            **Action(self.action_type, self.command, self._payload()).job_fields(),
        }

    def _payload(self) -> Arguments:
        payload = self.action_payload
        text = payload if isinstance(payload, str) else codec.encode(payload)
        try:
            arguments: Arguments = typed_json.decode(text.strip() or "{}", Arguments)
        except msgspec.DecodeError as error:
            raise InvalidInput(f"The action payload is not a JSON object: {error}.") from None
        return arguments


class ImportReport(NamedTuple):
    inserted: int
    updated: int
    skipped: int
    deleted: int


def write(record: Given | None = None, /, **changes: Any) -> JobRecord:
    """Write the next version of the job with that id or name, or a new job.

    `version` is the one that the job must be at: 0 for a job that must not exist, None for any.
    """
    return write_many([{**_as_fields(record or {}), **changes}])[0]


def write_many(records: Iterable[Given]) -> list[JobRecord]:
    """Write all or none. A job keeps what a record cannot say, such as its policies and task options."""
    stored: list[Job] = []
    with transaction.atomic():
        for audit, group in groupby([_checked(record) for record in records], _Written.audit):
            batch = [written.definition() for written in group]
            stored += definitions.store(batch, audit, kept=fields.NAMES, even_if_unchanged=True)
    return [record_of(job, job) for job in stored]


def delete(job: UUID | str, *, tenant: TenantReference = None, version: int | None = None) -> None:
    """Close the current version. The history stays, and the name becomes free."""
    definitions.delete(reading.get(job, tenant=tenant).id, expected_version=version)


def import_shipped(
    records: Iterable[Given], *, mode: str = "upsert", tenant: TenantReference = None, by: Any = None
) -> ImportReport:
    """Bring in the jobs that a release ships, all or none. No job with another name is touched.

    A job that exists keeps its schedule and whether it is active (`upsert`), is left alone (`insert_only`),
    or is deleted and made anew (`replace_all`).
    """
    if mode not in MODES:
        raise InvalidInput(f"The mode cannot be {mode!r:.80}: it is one of {', '.join(MODES)}.")
    tenant_id = fields.tenant_id(tenant)
    shipped = [_checked(record) for record in records]
    if any(fields.tenant_id(each.tenant_id) not in (None, tenant_id) for each in shipped):
        raise InvalidInput("A shipped job names another tenant than the one that it is imported for.")
    # Every tenant may import the same file, so jobs go by their names alone.
    local = {"tenant": tenant_id, "uuid": None, "expected_version": None}
    batch = [each.definition() | local | {"name": each.job_name.strip()} for each in shipped]
    with transaction.atomic():
        db.take_write_lock()
        present = Job.objects.filter(tenant=tenant_id, name__in=[each["name"] for each in batch])
        locked = list(present.order_by("id").select_for_update(no_key=True))
        replaced = locked if mode == "replace_all" else []
        versions.end(replaced)
        known = {} if replaced else {job.name: job.version for job in locked}
        new = [each for each in batch if each["name"] not in known]
        updates = [
            {name: each[name] for name in ("name", "tenant", "description", "steps", "metadata")}
            for each in batch
            if each["name"] in known and mode == "upsert"
        ]
        stored = definitions.store(updates + new, Audit(by, ChangeReason.IMPORT), kept=fields.NAMES)
    updated = sum(job.version != known[job.name] for job in stored[: len(updates)])
    return ImportReport(len(new), updated, len(batch) - len(new) - updated, len(replaced))


def _as_fields(record: Given) -> Mapping[str, Any]:
    """A record that was read is written on condition of its version, and without its old audit columns."""
    if isinstance(record, JobRecord):
        return {
            name: value for name, value in asdict(record).items() if name not in _SET_BY_THE_STORE + _AUDIT
        }
    if not isinstance(record, Mapping):
        raise InvalidInput(
            f"A record is a mapping with job_name and schedule_expression, not {record!r:.80}."
        )
    return record


def _checked(record: Given) -> _Written:
    given = _as_fields(record)
    for name in given.keys() - _Written.__struct_fields__:
        if name in _SET_BY_THE_STORE:
            raise InvalidInput(f"A writer cannot set {name}.")
        raise InvalidInput(
            f"A record has no field {name!r}.{did_you_mean(str(name), _Written.__struct_fields__)}"
        )
    try:
        return msgspec.convert(given, _Written)
    except msgspec.ValidationError as error:
        raise InvalidInput(f"The record {given.get('job_name', '')!r:.80} is not valid: {error}.") from None
