"""The one way in which a job's row changes: with a new version, and with its bookmark kept in step."""

from collections.abc import Collection, Sequence
from datetime import datetime, timedelta
from uuid import UUID

from django.db.models import BooleanField
from django.db.models.expressions import RawSQL

from tasks_app.engine.database import bulk, db
from tasks_app.engine.database.dialects import as_json
from tasks_app.jobs import params
from tasks_app.jobs.defining import fields
from tasks_app.jobs.defining.fields import Audit
from tasks_app.jobs.timetable import bookmarks, links, skips
from tasks_app.models import Job, JobRun, JobVersion
from tasks_app.models.fields import JSONTextField
from tasks_app.models.jobs import ChangeReason, Columns, JobQuerySet, Revision

_JOBS, _VERSIONS = Job._meta.db_table, JobVersion._meta.db_table
_REVISION = ", ".join(field.name for field in Revision._meta.fields)
_JSON_COLUMNS = {field.name for field in Revision._meta.fields if isinstance(field, JSONTextField)}
_SAME = " AND ".join(
    f"(v.{name} = {_JOBS}.{name} OR v.{name} IS NULL AND {_JOBS}.{name} IS NULL)"
    for name in ("version", *fields.NAMES)
)

# Whether a job's row is its current version. Someone may have changed it with update() or with SQL.
ON_RECORD = RawSQL(
    f"EXISTS (SELECT 1 FROM {_VERSIONS} AS v WHERE job_id = {_JOBS}.id AND valid_to IS NULL AND {_SAME})",
    (),
    BooleanField(),
)


def create(definitions: Sequence[Columns], audit: Audit) -> list[int]:
    """Store new jobs, each given with its `uuid` and `tenant_id`, and return their ids in order."""
    if not definitions:
        return []
    now, stamp = db.now(), audit.columns(ChangeReason.NEW_RECORD)
    origin = {"created_by": stamp["modified_by"], "created_at": now, "version": 1, "valid_from": now}
    columns = {name: [_as_stored(name, each[name]) for each in definitions] for name in definitions[0]}
    ids = bulk.insert(Job, columns, stamp | origin)
    db.query(_open_versions(ids))
    created = [{"id": pk, **each} for pk, each in zip(ids, definitions, strict=True)]
    bookmarks.place(created, now)
    links.store(created)
    return ids


def revise(changes: Sequence[tuple[Job, Columns]], audit: Audit) -> None:
    """Give jobs, which the caller has locked, a new version with these columns changed.

    Of their other fields, it reads only `bookmarks.JOB_FIELDS`.
    """
    if not changes:
        return
    now, stamp = db.now(), audit.columns(ChangeReason.UPDATE)
    ids = [job.pk for job, _ in changes]
    # The next version number comes from the history, and not from the job's row. Somebody may have called
    # save() on an outdated copy of the job, which sets the row back to a number that has been used.
    newest = db.query(
        f"""SELECT job_id, valid_from, version, schedule, is_active, spread FROM {_VERSIONS} AS v
            WHERE job_id {db.among(ids)}
              AND version = (SELECT max(version) FROM {_VERSIONS} WHERE job_id = v.job_id)"""
    )
    earlier = {job_id: bookmarks.Timing(db.to_datetime(since), *rest) for job_id, since, *rest in newest}
    # Bookmarks compare schedules as text, so one that was written with SQL is written again.
    changed = {"schedule", *(name for _, columns in changes for name in columns)}
    revised, rows = [], []
    for job, columns in changes:
        revised.append(
            new := {name: getattr(job, name) for name in (*bookmarks.JOB_FIELDS, *changed)} | columns
        )
        was = earlier.get(job.pk)
        version, since = (was.version, was.since) if was else (job.version, job.valid_from)
        period = {"version": version + 1, "valid_from": _after(since, now)}
        rows.append(
            {"id": job.pk, **{name: _as_stored(name, new[name]) for name in changed}, **stamp, **period}
        )
    bulk.update_rows(Job, rows)
    db.script((_close_versions(ids, at="valid_from"), _open_versions(ids)))
    bookmarks.place(revised, now, earlier)
    links.remove(ids)
    links.store(revised)


def end(jobs: Sequence[Job]) -> None:
    """Delete jobs, which the caller has locked, and keep their history."""
    ids, now = [job.pk for job in jobs], db.now()
    bulk.update_rows(Job, [{"id": job.pk, "deleted_at": _after(job.valid_from, now)} for job in jobs])
    db.query(_close_versions(ids, at="deleted_at"))
    bookmarks.of(*ids).delete()
    runs = JobRun.objects.filter(job__in=db.id_list(ids))
    skips.drop(runs, JobRun.SkipReason.DELETED)
    params.forget_secrets(runs.filter(finished_at__isnull=False))
    links.remove(ids)


def of_runs(runs: Collection[JobRun]) -> dict[int, JobVersion]:
    """Each run's version by the run's id, unless it has been purged."""
    if not runs:
        return {}
    candidates = JobVersion.objects.filter(
        job__in=db.id_list([run.job_id for run in runs]), version__in={run.version for run in runs}
    ).only("job", "version", *fields.NAMES)
    found = {(each.job_id, each.version): each for each in candidates}
    return {run.pk: own for run in runs if (own := found.get((run.job_id, run.version)))}


def record_external_changes(jobs: JobQuerySet) -> None:
    """Make a version of each change that bypassed `revise`."""
    with db.transaction():
        changed = jobs.filter(~ON_RECORD).select_for_update(skip_locked=True, no_key=True)
        revise([(job, {}) for job in changed], Audit(reason=ChangeReason.EXTERNAL))


def _after(began: datetime, now: datetime) -> datetime:
    """When a version ends: later than it began whatever the clock."""
    return max(now, began + timedelta(microseconds=1))


def _open_versions(ids: Sequence[int]) -> str:
    return f"""INSERT INTO {_VERSIONS} (job_id, {_REVISION})
               SELECT id, {_REVISION} FROM {_JOBS} WHERE id {db.among(ids)}"""


def _close_versions(ids: Sequence[int], at: str) -> str:
    return f"""UPDATE {_VERSIONS} SET valid_to = (SELECT job.{at} FROM {_JOBS} AS job WHERE job.id = job_id)
               WHERE job_id {db.among(ids)} AND valid_to IS NULL"""


def _as_stored(name: str, value: object) -> object:
    if name in _JSON_COLUMNS and value is not None:
        return as_json(value)
    return value.hex if isinstance(value, UUID) else value
