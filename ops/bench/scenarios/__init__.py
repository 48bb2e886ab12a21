'''Every module here is a scenario, unless its name starts with an underscore.

    """The first line is its summary in --help."""

    PING = Measure("Answer a ping", "ms", (Target(50), Target(1.5, times="celery-*")))

    def run(lab: Lab) -> Iterator[Figure]:                 # Called once a round.
        with lab.site(imports=["ops.bench.scenarios._my_tasks"]) as site:   # A fresh, migrated Belfry.
            site.call(fill, lab.scaled(100_000))           # Runs in a process that is set up for Belfry.
            site.start_workers()                           # Or start_beat(), start("module", "argument").
            site.wait_until_quiet()                        # Start-up is over. Or wait_until(condition, what).
            yield PING.of("belfry", site.call(ping))

The harness itself never sets Django up, so a function for `site.call` imports models inside its body.
`lab.systems("belfry", "celery-*")` lists those that the command line chose, for `lab.site(system)`.
`Trial(site)` starts and warms workers, then times drains and latencies of the body `ledger.work`.
`site.sql` reaches the database. A module that sets `ON_REQUEST = True` runs only when it is named.
'''

import importlib
import pkgutil
from types import ModuleType


def discover() -> dict[str, ModuleType]:
    names = [module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_")]
    return {name: importlib.import_module(f"{__name__}.{name}") for name in names}


def on_request(scenario: ModuleType) -> bool:
    return getattr(scenario, "ON_REQUEST", False)


def summary(scenario: ModuleType) -> str:
    first_line = (scenario.__doc__ or "").partition("\n")[0]
    return f"{first_line} (On request.)" if on_request(scenario) else first_line
