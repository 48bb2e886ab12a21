"""Defining, finding, changing and deleting jobs."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar
from uuid import UUID, uuid4

from django.db import IntegrityError, transaction
from django.db.models import Q, QuerySet

from tasks_app.engine.database import db
from tasks_app.engine.database.dialects import as_json
from tasks_app.engine.database.forking import fork_safe
from tasks_app.exceptions import AlreadyExists, InvalidInput, NotFound, VersionConflict, did_you_mean
from tasks_app.jobs.defining import fields, references, versions
from tasks_app.jobs.defining.fields import Audit
from tasks_app.jobs.steps import launch
from tasks_app.jobs.timetable import bookmarks, links
from tasks_app.models import Job, JobVersion, Tenant
from tasks_app.models.jobs import ChangeReason, Columns, Revision

CHUNK = 5000
# Operators set these, so a definition that leaves them out does not undo their work.
KEPT_UNLESS_GIVEN = ("is_active", "notify", "ping_urls")

R = TypeVar("R", bound=Revision)
JobReference = Job | int | UUID | str
TenantReference = Tenant | int | str | None


class _Request(NamedTuple):
    tenant_id: int | None
    columns: Columns
    expected_version: int | None
    uuid: UUID | None

    @property
    def key(self) -> tuple[int | None, str]:
        return self.tenant_id, self.columns["name"]


def define(
    name: str, *, by: Any = None, reason: str | None = None, comment: str = "", **definition: Any
) -> Job:
    """Create the job, or replace the definition of the one with that name. See `define_many`."""
    return define_many([{"name": name, **definition}], by=by, reason=reason, comment=comment)[0]


def define_many(
    definitions: Iterable[Mapping[str, Any]], *, by: Any = None, reason: str | None = None, comment: str = ""
) -> list[Job]:
    """Define jobs, all or none, and return them in order. One that has not changed gets no new version.

    A definition has `name` and `steps`, and may have `schedule`, any other field of a job, task options
    for all its steps, `tenant`, `uuid` (a known one renames its job), and
    `expected_version` (0: it must not exist).
    """
    return store(definitions, Audit(by, reason, comment))


@fork_safe
def store(
    definitions: Iterable[Mapping[str, Any]],
    audit: Audit,
    *,
    kept: Collection[str] = KEPT_UNLESS_GIVEN,
    even_if_unchanged: bool = False,
) -> list[Job]:
    """`define_many`, with a say in which fields an existing job keeps when they are left out."""
    audit.columns(ChangeReason.UPDATE)
    requests = _requests(definitions)
    with suppress(IntegrityError):  # Someone else has just created one of them, so the next try updates it.
        return _upsert(requests, audit, kept, even_if_unchanged)
    try:
        return _upsert(requests, audit, kept, even_if_unchanged)
    except IntegrityError as error:
        raise AlreadyExists(f"Another job has the same name or UUID: {error}") from None


def _requests(definitions: Iterable[Mapping[str, Any]]) -> list[_Request]:
    requests: dict[tuple[int | None, str], _Request] = {}
    tenants: dict[str, int | None] = {}
    definitions = list(definitions)
    for definition in definitions:
        if not isinstance(definition, Mapping):
            raise InvalidInput(
                f"A job's definition is a mapping with name and steps, not {definition!r:.80}."
            )
        given = {"name": None, "steps": None, **definition}
        tenant, expected, uuid = (given.pop(key, None) for key in ("tenant", "expected_version", "uuid"))
        if repr(tenant) not in tenants:
            tenants[repr(tenant)] = fields.tenant_id(tenant)
        try:
            columns = fields.checked(given)
            request = _Request(tenants[repr(tenant)], columns, fields.version(expected), fields.uuid(uuid))
        except InvalidInput as error:
            if len(definitions) > 1:
                error.args = (f"In the job {given['name']!r:.80}: {error}",)
            raise
        if requests.setdefault(request.key, request) is not request:
            raise InvalidInput(f"The job {request.key[1]!r} is defined twice.")
    uuids = [request.uuid for request in requests.values() if request.uuid]
    if len(set(uuids)) < len(uuids):
        raise InvalidInput("Two of the jobs have the same UUID.")
    return list(requests.values())


@transaction.atomic
def _upsert(
    requests: list[_Request], audit: Audit, kept: Collection[str], even_if_unchanged: bool
) -> list[Job]:
    db.take_write_lock()
    chunks = (requests[start : start + CHUNK] for start in range(0, len(requests), CHUNK))
    renamed: dict[links.Key, str] = {}
    jobs = [job for chunk in chunks for job in _upsert_chunk(chunk, audit, kept, even_if_unchanged, renamed)]
    references.follow(renamed, audit, just_defined=[job.pk for job in jobs])
    links.check(jobs)
    return jobs


def _upsert_chunk(
    requests: list[_Request],
    audit: Audit,
    kept: Collection[str],
    even_if_unchanged: bool,
    renamed: dict[links.Key, str],
) -> list[Job]:
    """Add to `renamed` the new names of jobs, by their old ones."""
    meant = Q(name__in={name for request in requests for name in fields.spellings(request.key[1])})
    meant |= Q(uuid__in={request.uuid for request in requests if request.uuid})
    locked = Job.objects.with_next_run().filter(meant).order_by("id").select_for_update(no_key=True)
    by_name = {(job.tenant_id, job.name): job for job in locked}
    by_uuid = {(job.tenant_id, job.uuid): job for job in locked}
    defaults, new, changes = fields.defaults(), [], []
    for request in requests:
        if namesake := named(by_name, *request.key):
            request.columns["name"] = namesake.name
        identified = by_uuid.get((request.tenant_id, request.uuid)) if request.uuid else None
        job = identified or by_name.get(request.key)
        _expect(job, request.key[1], request.expected_version)
        if job is None:
            identity = {"uuid": request.uuid or uuid4(), "tenant_id": request.tenant_id}
            new.append({**defaults, **request.columns, **identity})
            continue
        columns = defaults | {name: getattr(job, name) for name in kept} | request.columns
        if by_name.get(request.key, job) is not job:
            raise AlreadyExists(f"The job {request.key[1]!r} exists already.")
        if even_if_unchanged or _differs(job, columns):
            changes.append((job, columns))
    changed = {job.pk for job, _ in changes}
    if len(changed) < len(changes):
        raise InvalidInput("A job is defined twice: once by its name, and once by its UUID.")
    renamed |= {(job.tenant_id, job.name): to["name"] for job, to in changes if job.name != to["name"]}
    created = versions.create(new, audit)
    versions.revise(changes, audit)
    if written := [*created, *changed]:
        stored = Job.objects.with_next_run().filter(id__in=db.id_list(written))
        by_name |= {(job.tenant_id, job.name): job for job in stored}
    return [by_name[request.key] for request in requests]


def named(jobs: Mapping[links.Key, Job], tenant_id: int | None, name: str) -> Job | None:
    return next(filter(None, (jobs.get((tenant_id, each)) for each in fields.spellings(name))), None)


def get(job: JobReference, *, tenant: TenantReference = None) -> Job:
    """Return a job as it is now, by its id, UUID or name, within the tenant if given. Raise NotFound."""
    return _require(Job.objects.with_next_run(), job, fields.tenant_id(tenant))


def lock(job: JobReference) -> Job:
    """Return the job, locked until the commit. Its runs start and end, and it changes, under this lock."""
    db.take_write_lock()
    return _require(Job.objects.annotate(on_record=versions.ON_RECORD).select_for_update(no_key=True), job)


def lock_many(ids: Sequence[int]) -> QuerySet[Job]:
    """Like `lock`, for the jobs that are read from this. It leaves out those that have been deleted."""
    db.take_write_lock()
    return Job.objects.filter(id__in=db.id_list(ids)).order_by("id").select_for_update(no_key=True)


def find(among: QuerySet[R], job: UUID | str, *named_within: Q) -> R | None:
    """Return the job, or the first such version. Text is a name first, and otherwise a UUID."""
    if not isinstance(job, UUID):
        for name in fields.spellings(fields.name(job)):
            if found := among.filter(*named_within, name=name)[:1]:
                return found[0]
        try:
            job = UUID(job.strip())
        except ValueError:
            return None
    return among.filter(Q(uuid=job) if among.model is Job else Q(job__uuid=job)).first()


def _require(among: QuerySet[Job], job: JobReference, tenant_id: int | None = None) -> Job:
    """With no tenant, a name is that of a system job, and an id or a UUID that of any job."""
    visible = among if tenant_id is None else among.filter(tenant=tenant_id)
    if isinstance(job, UUID | str):
        found = find(visible, job, Q(tenant=tenant_id))
    elif isinstance(job, Job | int) and not isinstance(job, bool):
        found = visible.filter(pk=job.pk if isinstance(job, Job) else job).first()
    else:
        raise InvalidInput(f"A job goes by its name, its id or its UUID, not {job!r:.80}.")
    if found:
        return found
    if isinstance(job, Job) and tenant_id is None:
        raise NotFound(f"The job {job.name!r} has been deleted.")
    peers = Job.objects.filter(tenant=tenant_id).values_list("name", flat=True)
    hint = did_you_mean(job, peers[:2000]) if isinstance(job, str) else ""
    raise NotFound(f"There is no job {job if isinstance(job, int) else str(job)!r}.{hint}")


def update(
    job: JobReference,
    *,
    expected_version: int | None = None,
    by: Any = None,
    reason: str | None = None,
    comment: str = "",
    **changes: Any,
) -> Job:
    """Change the given fields and keep the others. Task options given by name join those that it has."""
    with transaction.atomic():
        current = lock(job)
        _expect(current, current.name, fields.version(expected_version))
        columns = fields.checked({"options": current.options, **changes})
        if "steps" not in columns and columns["options"] != current.options:
            launch.check_keys(current.steps, columns["options"])
        name = columns.get("name", current.name)
        if name != current.name and Job.objects.filter(tenant=current.tenant_id, name=name).exists():
            raise AlreadyExists(f"The job {name!r} exists already.")
        if _differs(current, columns):
            versions.revise([(current, columns)], Audit(by, reason, comment))
        if name != current.name:
            references.follow({(current.tenant_id, current.name): name}, Audit(by))
        updated = get(current)
        if updated.name != current.name or updated.schedule != current.schedule:
            links.check([updated])
        return updated


def activate(job: JobReference, **audit: Any) -> Job:
    return update(job, is_active=True, **audit)


def deactivate(job: JobReference, **audit: Any) -> Job:
    """Switch a job off. A run that is under way goes on."""
    return update(job, is_active=False, **audit)


@transaction.atomic
def switch_many(jobs: Iterable[JobReference], *, is_active: bool, **audit: Any) -> None:
    """Activate or deactivate jobs, all or none. `Job`s take a few statements, however many they are."""
    db.take_write_lock()
    change = fields.checked({"is_active": is_active})
    ids = [(job if isinstance(job, Job) else get(job)).pk for job in jobs]
    locked = lock_many(ids).filter(is_active=not is_active).only(*bookmarks.JOB_FIELDS)
    versions.revise([(job, change) for job in locked], Audit(**audit))


def restore(job: JobReference, version: int, **audit: Any) -> Job:
    """Make an earlier definition current, as a new version. The job stays as active or inactive as it is."""
    version, job = fields.number("A version", version), get(job)
    earlier = JobVersion.objects.filter(job=job, version=version).first()
    if earlier is None:
        raise NotFound(f"The job {str(job)!r} has no version {version}.")
    definition = {name: getattr(earlier, name) for name in fields.NAMES if name != "is_active"}
    audit = {"reason": ChangeReason.RESTORE, "comment": f"Back to version {version}.", **audit}
    return update(job, **definition, **audit)


def delete(job: JobReference, *, expected_version: int | None = None) -> None:
    """End the job and free its name. Its history stays. A run that has begun goes on, and no other starts."""
    with transaction.atomic():
        current = lock(job)
        _expect(current, current.name, fields.version(expected_version))
        versions.end([current])
        references.check([(current.tenant_id, current.name)])


@transaction.atomic
def delete_many(jobs: Collection[Job]) -> dict[int, str]:
    """Like `delete`. Return why some were not deleted, by their ids."""
    locked, refusals = _lock_to_free(jobs)
    references.must_stay(locked, refusals)
    if going := [job for job in locked if job.pk not in refusals]:
        versions.end(going)
    return refusals


def _lock_to_free(jobs: Collection[Job]) -> tuple[list[Job], dict[int, str]]:
    """Lock the jobs that are to give up their names, and say which of them are gone."""
    locked = list(lock_many([job.pk for job in jobs]).only(*bookmarks.JOB_FIELDS, "valid_from"))
    return locked, dict.fromkeys({job.pk for job in jobs} - {job.pk for job in locked}, "deleted meanwhile")


@transaction.atomic
def move_many(jobs: Collection[Job], tenant: Tenant | None, **audit: Any) -> dict[int, str]:
    """Give jobs, with their history, to a tenant or to the system. Return why some stay, by their ids."""
    (locked, refusals), tenant_id = _lock_to_free(jobs), fields.tenant_id(tenant)
    names = {job.name for job in locked} | {each.name for job in locked for each in references.made_by(job)}
    there = set(Job.objects.filter(tenant=tenant_id, name__in=names).values_list("name", flat=True))
    taken = set(there)
    for job in locked:
        if job.name in taken:
            refusals[job.pk] = "there already" if job.tenant_id == tenant_id else "the name is taken there"
        taken.add(job.name)
    references.must_stay(locked, refusals, names_there=there)
    moving = [job for job in locked if job.pk not in refusals]
    for job in moving:
        job.tenant_id = tenant_id
    Job.objects.filter(id__in=db.id_list([job.pk for job in moving])).update(tenant=tenant_id)
    comment = f"Moved to {f'the tenant {tenant}' if tenant else 'the system'}."
    versions.revise([(job, {}) for job in moving], Audit(comment=comment, **audit))
    links.check(moving)
    return refusals


def _differs(job: Job, columns: Mapping[str, Any]) -> bool:
    return as_json([getattr(job, name) for name in columns]) != as_json([*columns.values()])


def _expect(job: Job | None, name: str, version: int | None) -> None:
    if version is None or version == (job.version if job else 0):
        return
    if job is None:
        raise NotFound(f"There is no job {name!r}, so it is not at version {version}.")
    if version == 0:
        raise AlreadyExists(f"The job {name!r} exists already.")
    raise VersionConflict(
        f"The job {name!r} is at version {job.version}, not {version}: {job.modified_by} has changed it."
    )
