"""Which jobs follow which. A link goes by name, within a tenant, and no chain of links is a circle."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from django.db.models import Q, QuerySet

from tasks_app.engine.database import bulk, db
from tasks_app.exceptions import InvalidInput, did_you_mean
from tasks_app.jobs.timetable import slots
from tasks_app.models import FollowUp, Job, OpenSlot
from tasks_app.models.jobs import Columns
from tasks_app.schedules import After, Manual, Schedule
from tasks_app.schedules.shared import SharedSlots

Key = tuple[int | None, str]  # A tenant's id and a job's name.
Graph = dict[str, list[str]]  # By a job's name, the names that it follows.

_JOBS = Job._meta.db_table
_LINKED = f"{_JOBS} AS job JOIN {FollowUp._meta.db_table} AS link ON link.job_id = job.id"
NAMES_SHOWN = 5


class Upstream(NamedTuple):
    """A job on the way to a follower, with the slots that it can have and the jobs that they come from."""

    job: Job
    slots: SharedSlots
    sources: frozenset[int]


@dataclass(frozen=True)
class _Unscheduled(Manual):
    """The runs of a job with no slots. They meet no other job's, but all that follow it have them alike."""

    job_id: int


def after_of(schedule: object) -> After | None:
    """A stored schedule, if it follows other jobs. Most follow none, and are not even read."""
    if not isinstance(schedule, Mapping) or schedule.get("kind") != After.kind:
        return None
    try:
        after = Schedule.from_json(schedule)
    except InvalidInput:
        return None
    return after if isinstance(after, After) else None


def followed(schedule: object) -> tuple[str, ...]:
    return after.jobs if (after := after_of(schedule)) else ()


def store(jobs: Sequence[Columns]) -> None:
    rows = [{"job_id": job["id"], "follows": name} for job in jobs for name in followed(job["schedule"])]
    bulk.insert_rows(FollowUp, rows)


def remove(job_ids: Sequence[int]) -> None:
    """The jobs are changing, so the slots that they wait for, or are awaited for, are looked at again."""
    links, open_slots, among = FollowUp._meta.db_table, OpenSlot._meta.db_table, db.among(job_ids)
    db.script(
        (
            f"DELETE FROM {links} WHERE job_id {among}",
            f"UPDATE {open_slots} SET has_news = true WHERE job_id {among}",
            # Their followers are not locked, so those get news in rows of their own, as from an ending.
            f"""INSERT INTO {open_slots} (job_id, slot, slot_zone, noted_at, has_news)
                SELECT DISTINCT job.id, awaited.slot, awaited.slot_zone, awaited.noted_at, true
                FROM {open_slots} AS awaited, {_LINKED}, {_JOBS} AS leader
                WHERE awaited.job_id = job.id AND leader.name = link.follows AND leader.id {among}
                  AND coalesce(leader.tenant_id, 0) = coalesce(job.tenant_id, 0)""",
        )
    )


def followers(job: Job) -> QuerySet[Job]:
    linked = FollowUp.objects.filter(follows=job.name).values("job")
    return Job.objects.filter(tenant=job.tenant_id, id__in=linked).order_by("name")


def leaders(job: Job) -> QuerySet[Job]:
    return Job.objects.filter(tenant=job.tenant_id, name__in=followed(job.schedule)).order_by("name")


def followers_by_leader(jobs: Collection[Job]) -> dict[int, list[tuple[Job, After]]]:
    """The followers of the jobs, active or not, with their schedules."""
    ids = {(job.tenant_id, job.name): job.pk for job in jobs}
    found: dict[int, list[tuple[Job, After]]] = defaultdict(list)
    if ids:
        tenants = Q(job__tenant=None) | Q(job__tenant__in={tenant_id for tenant_id, _ in ids})
        links = FollowUp.objects.filter(tenants, follows__in={name for _, name in ids}).order_by("job")
        for link in links.select_related("job"):
            leader_id = ids.get((link.job.tenant_id, link.follows))
            if leader_id and (after := after_of(link.job.schedule)):
                found[leader_id].append((link.job, after))
    return found


def upstream(tenant_id: int | None, jobs: Collection[Job]) -> dict[str, Upstream]:
    """By name, the jobs and all that they follow, however far. Raise InvalidInput if one cannot be read."""
    graph = _graph(tenant_id, jobs)
    order = _in_order(graph)
    peers = Job.objects.filter(tenant=tenant_id, name__in=order).only("name", "tenant", "schedule")
    by_name = {job.name: job for job in peers}
    found: dict[str, Upstream] = {}
    for name in order:
        if (job := by_name.get(name)) is None:
            raise InvalidInput(f"There is no job {name!r}.")
        schedule, parts = slots.schedule_of(job), [found[leader] for leader in graph.get(name, ())]
        if isinstance(schedule, After):
            combined = SharedSlots.of_all if schedule.waits_for_all else SharedSlots.of_any
            own = combined(part.slots for part in parts)
        else:
            own = SharedSlots.of(schedule if slots.has_slots(job) else _Unscheduled(job.pk))
        found[name] = Upstream(job, own, frozenset([job.pk]).union(*(part.sources for part in parts)))
    return found


def check(written: Collection[Job]) -> None:
    """Refuse what this transaction has done, if it leaves a job that would never get its turn."""
    for tenant_id, jobs in _by_tenant([job for job in written if followed(job.schedule)]):
        _check_chains(tenant_id, jobs)
    for tenant_id, jobs in _by_tenant(_waiting_for_all(written)):
        _check_shared_slots(tenant_id, jobs)


def _by_tenant(jobs: Collection[Job]) -> Iterator[tuple[int | None, list[Job]]]:
    """Group the jobs by tenant, and take the lock on each tenant's links before yielding its jobs.

    Without it, one transaction could make A follow B while another makes B follow A. Neither would see the
    other's link, both checks would pass, and they would commit a circle.
    """
    groups = defaultdict(list)
    for job in jobs:
        groups[job.tenant_id].append(job)
    for tenant_id, own in groups.items():
        db.lock_named(f"the links between the jobs of tenant {tenant_id}")
        yield tenant_id, own


def _check_chains(tenant_id: int | None, jobs: list[Job]) -> None:
    peers = Job.objects.filter(tenant=tenant_id).values_list("name", flat=True)
    links = FollowUp.objects.filter(job__in=db.id_list([job.pk for job in jobs]))
    existing = set(peers.filter(name__in=links.values("follows")))
    for job in jobs:
        if missing := next((name for name in followed(job.schedule) if name not in existing), None):
            hint = did_you_mean(missing, peers.exclude(pk=job.pk)[:2000])
            raise InvalidInput(f"There is no job {missing!r} for {job.name!r} to follow.{hint}")
    _in_order(_graph(tenant_id, jobs))


def _check_shared_slots(tenant_id: int | None, jobs: list[Job]) -> None:
    known, now = upstream(tenant_id, jobs), db.now()
    for shared, job in {known[job.name].slots: job for job in jobs}.items():
        if not shared.are_any(now):
            names = followed(job.schedule)
            schedules = "; ".join(
                f"{name!r}: {slots.schedule_of(known[name].job)}" for name in names[:NAMES_SHOWN]
            )
            raise InvalidInput(
                f"The job {job.name!r} waits until all its jobs have ended for the same slot, and their "
                f"schedules share no instant ({schedules}{'; …' if names[NAMES_SHOWN:] else ''}). "
                f"Give them a time in common, or first let {job.name!r} follow any of them."
            )


def _in_order(graph: Graph) -> list[str]:
    """The names, each after those that it follows."""
    try:
        return list(TopologicalSorter(graph).static_order())
    except CycleError as circle:
        names = " after ".join(map(repr, reversed(circle.args[1])))
        raise InvalidInput(f"Jobs cannot follow each other in a circle: {names:.500}.") from None


def _graph(tenant_id: int | None, jobs: Collection[Job]) -> Graph:
    """Each link that leads from these jobs, however far. Any new circle lies among those."""
    rows = db.query(
        f"""WITH RECURSIVE found(name, follows) AS (
                SELECT job.name, link.follows FROM {_LINKED} WHERE job.id {db.among([job.pk for job in jobs])}
                UNION
                SELECT job.name, link.follows FROM found, {_LINKED}
                WHERE job.name = found.follows AND coalesce(job.tenant_id, 0) = {tenant_id or 0:d}
            )
            SELECT name, follows FROM found ORDER BY name, follows"""
    )
    graph: Graph = {}
    for name, follows in rows:
        graph.setdefault(name, []).append(follows)
    return graph


def _waiting_for_all(jobs: Collection[Job]) -> list[Job]:
    """Of these jobs and all that follow them, however far, those that wait for all their jobs."""
    rows = db.query(
        f"""WITH RECURSIVE found(id, tenant_id, name) AS (
                SELECT id, tenant_id, name FROM {_JOBS} WHERE id {db.among([job.pk for job in jobs])}
                UNION
                SELECT job.id, job.tenant_id, job.name FROM found, {_LINKED}
                WHERE link.follows = found.name AND coalesce(job.tenant_id, 0) = coalesce(found.tenant_id, 0)
            )
            SELECT id FROM found WHERE id IN (SELECT job_id FROM {FollowUp._meta.db_table})"""
    )
    following = Job.objects.filter(id__in=db.id_list([pk for (pk,) in rows])).only(
        "name", "tenant", "schedule"
    )
    return [
        job
        for job in (following if rows else ())
        if (after := after_of(job.schedule)) and after.waits_for_all
    ]
