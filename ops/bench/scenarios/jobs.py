"""Each operation on jobs, job records, task groups and django-celery-beat's rows."""

from collections.abc import Iterator

from ..figures import Figure, Measure
from ..lab import Lab
from ..site import Site
from ..sizes import at_each_size

NEXT_SLOT = Measure("The next slot of an awkward schedule", "ms")


def run(lab: Lab) -> Iterator[Figure]:
    yield from at_each_size(lab, "jobs", 500, timings)
    if lab.systems("belfry"):
        with lab.site(embedded=True) as site:
            for schedule, value in site.call(time_schedules).items():
                yield NEXT_SLOT.of(schedule, value)


def timings(site: Site, size: int) -> dict[str, float]:
    return site.call(time_operations, size)


def time_operations(size: int) -> dict[str, float]:
    from . import _jobs

    return dict(_jobs.operations(size))


def time_schedules() -> dict[str, float]:
    from . import _jobs

    return dict(_jobs.awkward_schedules())
