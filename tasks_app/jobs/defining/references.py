"""Jobs name each other, in `After` and in Pause and Resume steps.

A name in use cannot be given up, except that such a step follows a job that is renamed.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple
from uuid import UUID

from django.db.models import Q, TextField
from django.db.models.functions import Cast

from tasks_app.engine.database import db
from tasks_app.exceptions import WrongState
from tasks_app.jobs.defining import fields, versions
from tasks_app.jobs.timetable import links
from tasks_app.jobs.timetable.links import Key
from tasks_app.models import FollowUp, Job

PAUSE, RESUME = "belfry.pause", "belfry.resume"  # The task types of those steps.
_SWITCHES = {PAUSE: "pauses", RESUME: "resumes"}


class Reference(NamedTuple):
    job: Job
    verb: str
    name: str  # Of a job of the same tenant.

    @property
    def key(self) -> Key:
        return self.job.tenant_id, self.name


def made_by(job: Job) -> Iterator[Reference]:
    for name in links.followed(job.schedule):
        yield Reference(job, "follows", name)
    yield from filter(None, (_made_by_step(job, step) for step in _steps(job)))


def _steps(job: Job) -> list[Any]:
    return job.steps if isinstance(job.steps, list) else []  # The row may be damaged.


def _made_by_step(job: Job, step: object) -> Reference | None:
    match step:
        case {"type": str(kind), "data": {"job": str(name)}} if kind in _SWITCHES:
            return Reference(job, _SWITCHES[kind], name.strip())
    return None


def made_to(keys: Collection[Key]) -> dict[Key, list[Reference]]:
    """By a job's tenant and name, the references to it."""
    found: dict[Key, list[Reference]] = defaultdict(list)
    if not keys:
        return found
    spelt = {(tenant, each): (tenant, name) for tenant, name in keys for each in fields.spellings(name)}
    tenants = {tenant_id for tenant_id, _ in keys}
    peers = Job.objects.filter(Q(tenant__in=tenants) | (Q(tenant=None) if None in tenants else Q()))
    naming = Q(id__in=FollowUp.objects.filter(follows__in={name for _, name in keys}).values("job"))
    for kind in _SWITCHES:
        naming |= Q(steps_text__contains=f'"{kind}"')
    candidates = peers.alias(steps_text=Cast("steps", TextField())).filter(naming).order_by("name")
    for job in candidates.only("name", "tenant", "schedule", "steps"):
        for reference in made_by(job):
            if key := spelt.get(reference.key):
                found[key].append(reference)
    return found


def switches_of_no_job(job: Job) -> list[Reference]:
    """Code may name a job that is yet to come, and earlier releases let one be renamed from under a step."""
    switches = [each for each in made_by(job) if each.verb != "follows" and not _is_uuid(each.name)]
    if not switches:
        return []
    spelt = {spelling for each in switches for spelling in fields.spellings(each.name)}
    existing = set(Job.objects.filter(tenant=job.tenant_id, name__in=spelt).values_list("name", flat=True))
    return [each for each in dict.fromkeys(switches) if existing.isdisjoint(fields.spellings(each.name))]


def _is_uuid(text: str) -> bool:
    try:
        UUID(text)
    except ValueError:
        return False
    return True


def follow(renamed: Mapping[Key, str], audit: fields.Audit, just_defined: Collection[int] = ()) -> None:
    """Give each Pause and Resume step its job's new name, as a new version. Refuse if a reference is left.

    What the caller has `just_defined` or a setting maintains is left, since the old name would come back.
    """
    if not (references := made_to(renamed)):
        return
    freed = [key for key in references if not Job.objects.filter(tenant=key[0], name=key[1]).exists()]
    new_names = {each.key: renamed[key] for key in freed for each in references[key]}
    ids = {each.job.pk for key in freed for each in references[key]}.difference(just_defined)
    jobs = Job.objects.filter(id__in=db.id_list([*ids])).order_by("id").select_for_update(no_key=True)
    changes = [
        (job, {"steps": steps})
        for job in jobs
        if not job.origin
        and (steps := [_renamed(job, step, new_names) for step in _steps(job)]) != _steps(job)
    ]
    versions.revise(changes, fields.Audit(audit.by, None, "A job that its steps name was renamed."))
    check(freed)


def _renamed(job: Job, step: Any, new_names: Mapping[Key, str]) -> Any:
    if (reference := _made_by_step(job, step)) and reference.key in new_names:
        return step | {"data": step["data"] | {"job": new_names[reference.key]}}
    return step


def check(freed: Collection[Key]) -> None:
    """Refuse what this transaction has done, if a name that jobs have given up is still in use."""
    for (tenant_id, name), (first, *_) in made_to(freed).items():
        if not Job.objects.filter(tenant=tenant_id, name=name).exists():
            part = "schedule" if first.verb == "follows" else "steps"
            raise WrongState(f"The job {first.job.name!r} {first.verb} {name!r}. Change its {part} first.")


def must_stay(
    jobs: Collection[Job], refusals: dict[int, str], names_there: Collection[str] | None = None
) -> None:
    """Of jobs that are to go together, add to `refusals` those that a job which stays holds back.

    A job stays with one that names it. If they move to a tenant that has the `names_there`, a job
    also stays with one that it names, unless it will find a job of that name there.
    """
    by_key = {(job.tenant_id, job.name): job for job in jobs}
    staying_with: dict[int | None, list[tuple[Job, str]]] = defaultdict(list)  # None: a job outside them.
    ids = {job.pk for job in jobs}
    for key, references in made_to(by_key).items():
        for other, verb, _ in references:
            reason = f"the job “{other.name}” {verb} it, and stays"
            staying_with[other.pk if other.pk in ids else None].append((by_key[key], reason))
    for job in jobs if names_there is not None else ():
        for reference in made_by(job):
            if reference.name not in (names_there or ()):
                named = by_key.get(reference.key)
                reason = f"it {reference.verb} “{reference.name}”, which would not be there"
                staying_with[named.pk if named else None].append((job, reason))
    to_visit: list[int | None] = [*refusals, None]
    while to_visit:
        for job, reason in staying_with.pop(to_visit.pop(), ()):
            if job.pk not in refusals:
                refusals[job.pk] = reason
                to_visit.append(job.pk)
