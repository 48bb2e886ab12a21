"""The one way in which a job's row changes: with a new version, and with its bookmark kept in step."""

from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any
from uuid import UUID

from django.db import connection
from django.db.models import Exists, Max, OuterRef, Q
from django.db.models.lookups import IsNull

from tasks_app.engine import db
from tasks_app.engine.dialects import as_json
from tasks_app.jobs import bookmarks, fields
from tasks_app.models import Job, JobVersion
from tasks_app.models.fields import JSONTextField
from tasks_app.models.jobs import ChangeReason, JobQuerySet, Revision

Columns = dict[str, Any]

_JOBS, _VERSIONS = Job._meta.db_table, JobVersion._meta.db_table
_REVISION = ", ".join(field.name for field in Revision._meta.fields)
_JSON_COLUMNS = {field.name for field in Revision._meta.fields if isinstance(field, JSONTextField)}


def create(definitions: Sequence[Columns], audit: fields.Audit) -> list[int]:
    """Store new jobs, each given with its `uuid` and `tenant_id`, and return their ids in order."""
    if not definitions:
        return []
    now, stamp = db.now(), audit.columns(ChangeReason.NEW_RECORD)
    stamp = {**stamp, "created_by": stamp["modified_by"]}
    rows = [{**each, **stamp, "version": 1, "valid_from": now, "created_at": now} for each in definitions]
    ids = db.insert_rows(Job, [_as_stored(row) for row in rows])
    _open_versions(ids)
    bookmarks.place(ids, now)
    return ids


def revise(changes: Sequence[tuple[Job, Columns]], audit: fields.Audit) -> None:
    """Give jobs, which the caller has locked, a new version with these columns changed."""
    if not changes:
        return
    now, stamp = db.now(), audit.columns(ChangeReason.UPDATE)
    ids = [job.pk for job, _ in changes]
    # The save() of an outdated copy takes a job's row back to an earlier number, so the history counts.
    history = JobVersion.objects.filter(job__in=db.listed(ids)).values_list("job")
    newest = {pk: latest for pk, *latest in history.annotate(Max("version"), Max("valid_from"))}
    rows = []
    for job, columns in changes:
        row = {name: getattr(job, name) for name in fields.NAMES} | columns
        version, began = newest.get(job.pk, (job.version, job.valid_from))
        rows.append({"id": job.pk, **row, **stamp, "version": version + 1, "valid_from": after(began, now)})
    db.update_rows(Job, [_as_stored(row) for row in rows])
    closed = db.query(
        f"""UPDATE {_VERSIONS} SET valid_to = job.valid_from FROM {_JOBS} AS job
            WHERE job.id {db.among(ids)} AND job_id = job.id AND valid_to IS NULL
            RETURNING job_id, {_VERSIONS}.version, {_VERSIONS}.schedule, {_VERSIONS}.is_active"""
    )
    _open_versions(ids)
    bookmarks.place(ids, now, {job_id: bookmarks.Timing(*timing) for job_id, *timing in closed})


def after(began: datetime, now: datetime) -> datetime:
    """When a version ends: later than it began whatever the clock."""
    return max(now, began + timedelta(microseconds=1))


def is_on_record() -> Exists:
    """Whether a job's row is its current version. Someone may have changed it with update() or with SQL."""
    same = Q(**{name: OuterRef(name) for name in fields.NAMES if name != "party_id"})
    same &= Q(party_id=OuterRef("party_id")) | Q(IsNull(OuterRef("party_id"), True), party_id=None)
    current = JobVersion.objects.filter(job=OuterRef("pk"), version=OuterRef("version"), valid_to=None)
    return Exists(current.filter(same))


def record_external_changes(jobs: JobQuerySet) -> None:
    """Make a version of each change that bypassed `revise`."""
    with db.transaction():
        changed = jobs.filter(~is_on_record()).select_for_update(skip_locked=True, no_key=True)
        revise([(job, {}) for job in changed], fields.Audit(reason=ChangeReason.EXTERNAL))


def _open_versions(ids: Sequence[int]) -> None:
    db.query(
        f"""INSERT INTO {_VERSIONS} (job_id, {_REVISION})
            SELECT id, {_REVISION} FROM {_JOBS} WHERE id {db.among(ids)}"""
    )


def _as_stored(row: Mapping[str, Any]) -> Columns:
    stored = {name: as_json(value) if name in _JSON_COLUMNS else value for name, value in row.items()}
    for name in ("uuid", "party_id"):
        if isinstance(stored.get(name), UUID):
            stored[name] = Job._meta.get_field(name).get_db_prep_value(stored[name], connection)  # type: ignore[union-attr]
    return stored
