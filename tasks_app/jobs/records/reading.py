"""Reading records: now, at an earlier moment, or version by version. Each read keeps to one tenant."""

from datetime import datetime
from typing import NamedTuple, TypeVar
from uuid import UUID

from django.db.models import Model, QuerySet

from tasks_app.exceptions import InvalidInput, NotFound
from tasks_app.jobs.defining import fields
from tasks_app.jobs.defining.definitions import TenantReference, find
from tasks_app.jobs.records.record import JobRecord, record_of
from tasks_app.models import Job, JobVersion
from tasks_app.models.jobs import JobVersionQuerySet
from tasks_app.schedules.base import as_instant

PAGE_SIZE = 100
MAX_PAGE_SIZE = 10_000

M = TypeVar("M", bound=Model)


class Page(NamedTuple):
    records: list[JobRecord]
    total: int


def get(job: UUID | str, *, tenant: TenantReference = None, as_of: datetime | None = None) -> JobRecord:
    """Return a record by its id or its name. Raise NotFound."""
    if found := find(_revisions(tenant, as_of), job):
        return _record(found)
    raise NotFound(f"There is no job {str(job)!r}.")


def list_jobs(
    *, tenant: TenantReference = None, as_of: datetime | None = None, offset: int = 0, limit: int = PAGE_SIZE
) -> Page:
    """Return the records in the order of their names."""
    return _page(_revisions(tenant, as_of).order_by("name", "id"), offset, limit)


def count(*, tenant: TenantReference = None, as_of: datetime | None = None) -> int:
    return _revisions(tenant, as_of).count()


def versions(
    job: UUID | str, *, tenant: TenantReference = None, offset: int = 0, limit: int = PAGE_SIZE
) -> Page:
    """Return a job's history, the oldest first. That of a deleted job is found by its id."""
    return _page(_history(job, tenant).order_by("version"), offset, limit)


def version(job: UUID | str, number: int, *, tenant: TenantReference = None) -> JobRecord:
    if found := _history(job, tenant).filter(version=fields.number("A version", number)).first():
        return _record(found)
    raise NotFound(f"The job {str(job)!r} has no version {number}.")


def read_all_active() -> list[JobRecord]:
    """Return the active jobs of every tenant and of the system. Never show this to a tenant."""
    return [record_of(job, job) for job in Job.objects.filter(is_active=True).order_by("id").iterator()]


def sliced(rows: QuerySet[M], offset: int, limit: int) -> QuerySet[M]:
    """A limit of 0 stands for the usual one."""
    for name, value, most in ("offset", offset, 10**15), ("limit", limit, MAX_PAGE_SIZE):
        if not isinstance(value, int) or not 0 <= value <= most:
            raise InvalidInput(f"The {name} must be a whole number from 0 to {most:,}, not {value!r:.80}.")
    return rows[offset : offset + (limit or PAGE_SIZE)]


def _revisions(tenant: TenantReference, as_of: datetime | None) -> QuerySet[Job | JobVersion]:
    if as_of is None:
        return Job.objects.filter(tenant=fields.tenant_id(tenant))
    return _all_versions(tenant).as_of(as_instant(as_of))


def _all_versions(tenant: TenantReference) -> JobVersionQuerySet:
    return JobVersion.objects.filter(job__tenant=fields.tenant_id(tenant)).select_related("job")


def _history(job: UUID | str, tenant: TenantReference) -> JobVersionQuerySet:
    everything = _all_versions(tenant)
    found = find(_revisions(tenant, None), job) or find(everything.order_by("-valid_from"), job)
    if found is None:
        raise NotFound(f"There is no job {str(job)!r}.")
    return everything.filter(job=_job(found))


def _page(rows: QuerySet[Job | JobVersion], offset: int, limit: int) -> Page:
    return Page([_record(row) for row in sliced(rows, offset, limit)], rows.count())


def _record(revision: Job | JobVersion) -> JobRecord:
    return record_of(revision, _job(revision))


def _job(revision: Job | JobVersion) -> Job:
    return revision if isinstance(revision, Job) else revision.job
