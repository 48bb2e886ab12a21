"""Which jobs follow which. A link goes by name, within a tenant, and no chain of links is a circle."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter

from django.db.models import QuerySet

from tasks_app.engine import bulk, db
from tasks_app.exceptions import InvalidInput, WrongState, did_you_mean
from tasks_app.jobs.fields import Columns
from tasks_app.models import FollowUp, Job
from tasks_app.schedules import After, Schedule

Key = tuple[int | None, str]  # A tenant's id and a job's name.


def followed(schedule: object) -> tuple[str, ...]:
    """The names that a stored schedule follows. Most follow none, and are not even read."""
    if not isinstance(schedule, Mapping) or schedule.get("kind") != After.kind:
        return ()
    try:
        after = Schedule.from_json(schedule)
    except InvalidInput:
        return ()
    return after.jobs if isinstance(after, After) else ()


def store(jobs: Sequence[Columns]) -> None:
    rows = [{"job_id": job["id"], "follows": name} for job in jobs for name in followed(job["schedule"])]
    bulk.insert_rows(FollowUp, rows)


def remove(job_ids: Sequence[int]) -> None:
    db.query(f"DELETE FROM {FollowUp._meta.db_table} WHERE job_id {db.among(job_ids)}")


def followers(job: Job) -> QuerySet[Job]:
    linked = FollowUp.objects.filter(follows=job.name).values("job")
    return Job.objects.filter(tenant=job.tenant_id, id__in=linked).order_by("name")


def followed_by_others(jobs: Collection[Job]) -> list[Job]:
    """Those of the jobs that one outside them follows."""
    outside = FollowUp.objects.exclude(job__in=db.listed([job.pk for job in jobs]))
    keys = {*outside.filter(follows__in={job.name for job in jobs}).values_list("job__tenant", "follows")}
    return [job for job in jobs if (job.tenant_id, job.name) in keys]


def check(written: Collection[Job], freed: Collection[Key] = ()) -> None:
    """Refuse what this transaction has done, if it leaves a job that follows nothing, or itself."""
    in_use = FollowUp.objects.filter(follows__in={name for _, name in freed}).values_list(
        "follows", flat=True
    )
    followed_names = {*in_use}
    for tenant_id, name in (key for key in freed if key[1] in followed_names):
        orphans = followers(Job(tenant_id=tenant_id, name=name))
        if (orphan := orphans.first()) and not Job.objects.filter(tenant=tenant_id, name=name).exists():
            raise WrongState(f"The job {orphan.name!r} follows {name!r}. Change its schedule first.")
    by_tenant = defaultdict(list)
    for job in written:
        if followed(job.schedule):
            by_tenant[job.tenant_id].append(job)
    for tenant_id, jobs in by_tenant.items():
        _check_chains(tenant_id, jobs)


def _check_chains(tenant_id: int | None, jobs: list[Job]) -> None:
    db.lock_named(
        f"the links between the jobs of tenant {tenant_id}"
    )  # Two writers could each add half a circle.
    peers = Job.objects.filter(tenant=tenant_id).values_list("name", flat=True)
    links = FollowUp.objects.filter(job__in=db.listed([job.pk for job in jobs]))
    existing = set(peers.filter(name__in=links.values("follows")))
    for job in jobs:
        if missing := next((name for name in followed(job.schedule) if name not in existing), None):
            hint = did_you_mean(missing, peers.exclude(pk=job.pk)[:2000])
            raise InvalidInput(f"There is no job {missing!r} for {job.name!r} to follow.{hint}")
    chains: TopologicalSorter[str] = TopologicalSorter()
    for name, follows in _links_upstream(tenant_id, jobs):
        chains.add(name, follows)
    try:
        chains.prepare()
    except CycleError as circle:
        names = " after ".join(map(repr, reversed(circle.args[1])))
        raise InvalidInput(f"Jobs cannot follow each other in a circle: {names:.500}.") from None


def _links_upstream(tenant_id: int | None, jobs: list[Job]) -> list[db.Row]:
    """The names in each link that leads from these jobs, however far. Any new circle lies among those."""
    linked = f"{Job._meta.db_table} AS job JOIN {FollowUp._meta.db_table} AS link ON link.job_id = job.id"
    return db.query(
        f"""WITH RECURSIVE found(name, follows) AS (
                SELECT job.name, link.follows FROM {linked} WHERE job.id {db.among([job.pk for job in jobs])}
                UNION
                SELECT job.name, link.follows FROM found, {linked}
                WHERE job.name = found.follows AND coalesce(job.tenant_id, 0) = {tenant_id or 0:d}
            )
            SELECT name, follows FROM found ORDER BY name, follows"""
    )
