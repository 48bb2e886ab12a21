"""Ask the JSON API for every list beside 5 million runs, a million tasks and 100,000 jobs."""

import sys
from collections.abc import Iterator
from functools import partial

from ..figures import Figure, Measure, Target
from ..lab import Lab
from ..sizes import milliseconds
from . import _web

LIST = Measure("Answer the slowest list of the JSON API", "ms", (Target(100),))

REPEATS = 3
TASK_STATUSES = "scheduled retrying waiting held running succeeded failed cancelled"
QUERIES = {
    "tasks": "limit=200 queue=absent batch=1 queue=queue1 status=failed&type=absent cursor=500000&name=no "
    + " ".join(f"status={status}" for status in TASK_STATUSES.split()),
    "jobs": "limit=200 name=first tenant=acme status=inactive status=running status=failing",
    "job-runs": "limit=200 job={job} status=failed status=skipped status=unfinished cursor=1000",
    "workflow-runs": "limit=200 workflow=absent workflow=absent&key=1 status=waiting status=failed",
    "batches": "status=failed",
    "backfills": "",
    "queues": "",
    "limits": "",
}


def run(lab: Lab) -> Iterator[Figure]:
    for system in lab.systems("belfry"):
        with lab.site(system, imports=_web.IMPORTS) as site:
            filled = site.call(_web.fill, lab.scaled(100_000))
            visitor, times = _web.serve(site), {}
            for path, queries in QUERIES.items():
                for query in ["", *queries.format(**filled.ids).split()]:
                    url = f"/api/v1/{path}?{query}"
                    get = partial(visitor.get, url, Authorization=f"Bearer {filled.token}")
                    times[url] = milliseconds(get, REPEATS)
            for url in sorted(times, key=times.__getitem__):
                print(f"{times[url]:6.0f} ms  {url}", file=sys.stderr)
            yield LIST.of("belfry", max(times.values()))
