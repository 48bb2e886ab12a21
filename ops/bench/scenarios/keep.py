"""5,000 tasks a second with `keep="1m"` for five minutes, while the worker removes their records."""

import json
import time
from collections.abc import Iterator

from .. import client
from ..figures import Figure, Measure, Target, percentile
from ..lab import Lab
from ..site import Site
from ..trial import Trial
from . import _loads

ON_REQUEST = True

RATE, KEEP, SECONDS = 5_000, 60, 300
HISTORY = "tasks_app_taskrun"
PARTS = [f"fifth {number}" for number in range(1, 6)]

RAN = Measure("Tasks that run while their records are removed", "tasks/s", (Target(0.99 * RATE),))
WAIT = Measure("A task starts while records are removed, p99", "ms")
LATE = Measure("The longest that a record outstays its keep", "ms")
ROWS = Measure("Peak rows of the history", "rows")
# The table grows until a vacuum first makes room in it.
SIZE = Measure("Peak size of the history, with its indexes", "MB", (Target(1.1, PARTS[2], PARTS[4]),))


def run(lab: Lab) -> Iterator[Figure]:
    seconds = SECONDS * lab.scale
    for system in lab.systems("belfry"):
        with lab.site(system, BENCH_OPTIONS=json.dumps({"keep": KEEP}), **_loads.NO_BROKER) as site:
            trial = Trial(site)
            _fill(site)
            numbers, began = trial.numbers(round(RATE * seconds)), time.monotonic()
            producer = site.submit(client.enqueue_at_random, numbers, RATE, together=True)
            for number, part in enumerate(PARTS, 1):
                samples = [_sample(site)]
                while time.monotonic() < began + seconds * number / len(PARTS):
                    site.let_run(1)
                    samples.append(_sample(site))
                for measure, values in zip((ROWS, SIZE, LATE), zip(*samples, strict=True), strict=True):
                    yield measure.of(part, max(values))

            sent = producer.get()
            trial.wait_until_finished(numbers)
            starts = site.ledger.start_times(numbers)
            yield RAN.of("belfry", len(numbers) / (max(starts) - sent[0]))
            yield WAIT.of(
                "belfry", percentile([(at - call) * 1000 for at, call in zip(starts, sent, strict=True)], 99)
            )


def _fill(site: Site) -> None:
    """Copy a run, as if the load had lasted for one `keep` already. So records expire from the start."""
    call = "type, queue, data, options, status, final, worker, due_at, started_at, duration"
    site.sql(f"""
        INSERT INTO {HISTORY} ({call}, task_id, finished_at, keep_until)
        SELECT {call}, -n, until - interval '{KEEP} s', until
        FROM (SELECT * FROM {HISTORY} LIMIT 1) AS run, generate_series(1, {RATE * KEEP}) AS n,
             LATERAL (SELECT now() + interval '3 s' + n * interval '1 s' / {RATE}) AS expiry(until)""")
    site.sql(f"ANALYZE {HISTORY}")


def _sample(site: Site) -> tuple[float, float, float]:
    """Counting the rows would itself be a load, so they are taken from the server's statistics."""
    [(rows, size, late)] = site.sql(f"""
        SELECT pg_stat_get_live_tuples('{HISTORY}'::regclass), pg_total_relation_size('{HISTORY}'),
               (SELECT date_part('epoch', now() - min(keep_until)) FROM {HISTORY})""")
    return rows, size / 1e6, max(late, 0) * 1000
