"""Use every admin page and the control API beside 5 million runs, a million tasks and 100,000 jobs."""

import sys
from collections.abc import Iterator
from itertools import chain

from ..figures import Figure, Measure, Target
from ..lab import Lab
from . import _web

PAGE = Measure("Open the slowest admin page", "ms", (Target(200),))
BULK = Measure("Finish the slowest action on 10,000 rows", "ms", (Target(2000),))
CALL = Measure("Answer the slowest control API call", "ms", (Target(300),))

REPEATS = 3
NAMED = 25  # So many of the slowest are listed.
# In an order in which each finds rows that it applies to.
ACTIONS = [
    ("taskrun/?outcome=open", "dismiss"),
    ("taskrun/?outcome=final", "retry"),
    ("futuretask/", "run_now"),
    ("workertask/?state=waiting", "cancel"),
    ("notification/", "mark_read"),
    ("workflowrun/", "cancel"),
    ("workflowrun/", "resume"),
    ("job/?q=job", "run_now"),
    ("jobrun/?status=unfinished", "cancel"),
    ("jobrun/?status=cancelled", "resume"),
    ("job/?q=job", "deactivate"),
    ("job/?q=job", "activate"),
    ("job/?q=job", "delete"),
]


def run(lab: Lab) -> Iterator[Figure]:
    for system in lab.systems("belfry"):
        with lab.site(system, imports=_web.IMPORTS) as site:
            filled = site.call(_web.fill, lab.scaled(100_000))
            operator = _web.serve(site)
            pages = _web.open_pages(operator, [*chain(*_web.PAGES.values())], filled, REPEATS)
            own = _web.open_pages(_web.Visitor(operator.url, "member"), _web.MEMBERS_PAGES, filled, REPEATS)
            pages |= {f"{url} as a member": value for url, value in own.items()}
            yield _slowest(PAGE, pages)
            yield _slowest(CALL, _web.call_the_api(operator, filled, filled.token, _web.CALLS))
            yield _slowest(BULK, {" ".join(each): _web.act_on_all(operator, *each) for each in ACTIONS})


def _slowest(measure: Measure, times: dict[str, float]) -> Figure:
    for name in sorted(times, key=times.__getitem__)[-NAMED:]:
        print(f"{times[name]:6.0f} ms  {name}", file=sys.stderr)
    return measure.of("belfry", max(times.values()))
