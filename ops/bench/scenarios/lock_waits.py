"""A mixed load on 16 pool processes of 4 workers, and what their sessions wait for."""

import re
from collections import Counter
from collections.abc import Iterator

import psycopg

from .. import client
from ..figures import Figure, Measure, Target
from ..lab import Lab
from ..site import Site

WORKERS, PROCESSES = 4, 4
SAMPLE_SECONDS = 0.01
SHOWN = 8

DRAIN = Measure("Drain a mixed load on 16 processes", "tasks/s")
WAITS = Measure("Time that 16 processes wait for the locks of other sessions", "%", (Target(5),))
SESSIONS = Measure("What the busy sessions of 16 processes do", "% of samples")
DEADLOCKS = Measure("Deadlocks among 16 processes", "deadlocks", (Target(0),))

BUSY = """SELECT state, wait_event_type, wait_event, query FROM pg_stat_activity
          WHERE datname = current_database() AND backend_type = 'client backend'
          AND state <> 'idle' AND pid <> pg_backend_pid()"""


def run(lab: Lab) -> Iterator[Figure]:
    for system in lab.systems("belfry"):
        with lab.site(imports=[f"{__package__}._mixed_load"]) as site:
            [command] = system.workers(PROCESSES)
            for number in range(WORKERS):
                site.start(*command.split(), "-n", f"worker{number}")
            site.wait_until(
                lambda: len(site.sql("SELECT id FROM tasks_app_worker")) == WORKERS, "the workers"
            )
            site.wait_until_quiet()
            numbers = site.call(enqueue, lab.scaled(2_000))
            seen, samples = watch(site, numbers)
            site.wait_until(lambda: not site.call(client.unfinished), "the bookkeeping")
            site.ledger.check_ran_once(numbers)
            starts = site.ledger.start_times(numbers)
            yield DRAIN.of("belfry", len(numbers) / (max(starts) - min(starts)))
            locked = Counter({what: count for what, count in seen.items() if what.startswith("Lock")})
            yield WAITS.of("belfry", 100 * locked.total() / (samples * WORKERS * PROCESSES))
            yield SESSIONS.of("wait for any lock", 100 * locked.total() / seen.total())
            for what, count in dict(locked.most_common(SHOWN) + seen.most_common(SHOWN)).items():
                yield SESSIONS.of(what, 100 * count / seen.total())
            for worker in [*site.programs]:
                site.stop(worker)  # A session reports its deadlocks at the latest when it ends.
            [(count,)] = site.sql("SELECT deadlocks FROM pg_stat_database WHERE datname = current_database()")
            yield DEADLOCKS.of("belfry", count)


def enqueue(each: int) -> range:
    from . import _mixed_load

    return _mixed_load.enqueue(each)


def watch(site: Site, numbers: range) -> tuple[Counter[str], int]:
    """Until the tasks have started, count what the sessions do. Also return the number of samples."""
    samples: list[list[str]] = []
    with psycopg.connect(site.environment["DATABASE_URL"], autocommit=True) as connection:

        def sample() -> bool:
            samples.append([_activity(*row) for row in connection.execute(BUSY)])
            return site.ledger.all_started(numbers)

        site.wait_until(sample, "the load to start", interval=SAMPLE_SECONDS)
    return Counter(what for each in samples for what in each), len(samples)


def _activity(state: str, kind: str | None, event: str | None, query: str) -> str:
    tables = ", ".join(dict.fromkeys(re.findall(r"tasks_app_([a-z]+)", query))) or query[:20]
    if kind == "Lock":
        return f"Lock {event}: {tables}"
    if state != "active":
        return f"idle in a transaction, after {tables}"
    return f"{kind} {event}" if kind else "run, or wait for a core"
