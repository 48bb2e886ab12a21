"""Reading records: now, at an earlier moment, or version by version. Each read keeps to one tenant."""

from datetime import datetime
from typing import NamedTuple, TypeVar
from uuid import UUID

from django.db.models import Model, QuerySet

from tasks_app.exceptions import InvalidInput, NotFound
from tasks_app.jobs import fields
from tasks_app.jobs.definitions import TenantReference
from tasks_app.jobs.records.record import JobRecord, record_of
from tasks_app.models import Job, JobVersion
from tasks_app.schedules.base import as_instant

PAGE_SIZE = 100
MAX_PAGE_SIZE = 10_000

M = TypeVar("M", bound=Model)


class Page(NamedTuple):
    records: list[JobRecord]
    total: int


def get(job: UUID | str, *, tenant: TenantReference = None, as_of: datetime | None = None) -> JobRecord:
    """Return a record by its id or its name. Raise NotFound."""
    return _one(find(_current(tenant, as_of), job), f"There is no job {str(job)!r}.")


def list_jobs(
    *, tenant: TenantReference = None, as_of: datetime | None = None, offset: int = 0, limit: int = PAGE_SIZE
) -> Page:
    """Return the records in the order of their names."""
    return _page(_current(tenant, as_of).order_by("name", "job_id"), offset, limit)


def count(*, tenant: TenantReference = None, as_of: datetime | None = None) -> int:
    return _current(tenant, as_of).count()


def versions(
    job: UUID | str, *, tenant: TenantReference = None, offset: int = 0, limit: int = PAGE_SIZE
) -> Page:
    """Return a job's history, the oldest first. That of a deleted job is found by its id."""
    return _page(_history(job, tenant).order_by("version"), offset, limit)


def version(job: UUID | str, number: int, *, tenant: TenantReference = None) -> JobRecord:
    found = _history(job, tenant).filter(version=fields.version(number) or 0).first()
    return _one(found, f"The job {str(job)!r} has no version {number}.")


def read_all_active() -> list[JobRecord]:
    """Return the active jobs of every tenant and of the system. Never show this to a tenant."""
    return [record_of(job, job) for job in Job.objects.filter(is_active=True).order_by("id").iterator()]


def find(among: QuerySet[JobVersion], job: UUID | str) -> JobVersion | None:
    """Text is a name first, and otherwise an id."""
    if isinstance(job, UUID):
        return among.filter(job__uuid=job).first()
    if named := among.filter(name=fields.checked({"name": job})["name"]).first():
        return named
    try:
        uuid = UUID(job.strip())
    except ValueError:
        return None
    return find(among, uuid)


def sliced(rows: QuerySet[M], offset: int, limit: int) -> QuerySet[M]:
    """A limit of 0 stands for the usual one."""
    for name, value, most in ("offset", offset, 10**15), ("limit", limit, MAX_PAGE_SIZE):
        if not isinstance(value, int) or not 0 <= value <= most:
            raise InvalidInput(f"The {name} must be a whole number from 0 to {most:,}, not {value!r:.80}.")
    return rows[offset : offset + (limit or PAGE_SIZE)]


def _of_tenant(tenant: TenantReference) -> QuerySet[JobVersion]:
    return JobVersion.objects.filter(job__tenant=fields.tenant_id(tenant)).select_related("job")


def _current(tenant: TenantReference, as_of: datetime | None) -> QuerySet[JobVersion]:
    current = (
        JobVersion.objects.filter(valid_to=None)
        if as_of is None
        else JobVersion.objects.as_of(as_instant(as_of))
    )
    return _of_tenant(tenant) & current


def _history(job: UUID | str, tenant: TenantReference) -> QuerySet[JobVersion]:
    everything = _of_tenant(tenant)
    found = find(_current(tenant, None), job) or find(everything.order_by("-valid_from"), job)
    if found is None:
        raise NotFound(f"There is no job {str(job)!r}.")
    return everything.filter(job=found.job_id)


def _page(rows: QuerySet[JobVersion], offset: int, limit: int) -> Page:
    return Page([record_of(row, row.job) for row in sliced(rows, offset, limit)], rows.count())


def _one(found: JobVersion | None, otherwise: str) -> JobRecord:
    if found is None:
        raise NotFound(otherwise)
    return record_of(found, found.job)
