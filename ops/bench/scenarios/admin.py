"""Open every admin page and call the control API beside 5 million runs, a million tasks and 100,000 jobs."""

import sys
from collections.abc import Iterator
from itertools import chain

from ..figures import Figure, Measure, Target
from ..lab import Lab
from . import _web

PAGE = Measure("Open the slowest admin page", "ms", (Target(300),))
CALL = Measure("Answer the slowest control API call", "ms", (Target(300),))

REPEATS = 3


def run(lab: Lab) -> Iterator[Figure]:
    for system in lab.systems("belfry"):
        with lab.site(system, imports=_web.IMPORTS) as site:
            filled = site.call(_web.fill, lab.scaled(100_000))
            operator = _web.serve(site)
            pages = _web.open_pages(operator, [*chain(*_web.PAGES.values())], filled, REPEATS)
            own = _web.open_pages(_web.Visitor(operator.url, "member"), _web.MEMBERS_PAGES, filled, REPEATS)
            pages |= {f"{url} as a member": value for url, value in own.items()}
            calls = _web.call_the_api(operator, filled, filled.token, _web.CALLS)
            for measure, times in (PAGE, pages), (CALL, calls):
                for name in sorted(times, key=times.__getitem__)[-5:]:
                    print(f"{times[name]:6.0f} ms  {name}", file=sys.stderr)
                yield measure.of("belfry", max(times.values()))
