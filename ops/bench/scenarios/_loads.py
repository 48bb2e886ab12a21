"""Tasks that arrive at random at a steady rate, and what they cost the database."""

from typing import NamedTuple

from .. import client
from ..figures import percentile
from ..lab import Lab
from ..trial import Trial

NO_BROKER = {"CELERY_BROKER_URL": "belfry://"}
WARM_UP = 60  # One by one, so that each process has prepared its statements.


class Load(NamedTuple):
    """Times are in milliseconds. The database's CPU and WAL are for each task, its enqueueing included."""

    p50: float
    p99: float
    cpu: float
    wal: float


def apply(lab: Lab, trial: Trial, rate: int, seconds: float, *, together: bool = False) -> Load:
    site = trial.site
    site.call(client.enqueue_at_random, numbers := trial.numbers(WARM_UP), 200, together=False)
    trial.wait_until_finished(numbers)
    numbers = trial.numbers(max(20, lab.scaled(round(rate * seconds))))
    cpu, wal = lab.database_cpu_seconds(), lab.wal_bytes()
    sent = site.call(client.enqueue_at_random, numbers, rate, together=together)
    trial.wait_until_finished(numbers)
    cpu, wal = lab.database_cpu_seconds() - cpu, lab.wal_bytes() - wal
    waits = [(began - at) * 1000 for began, at in zip(site.ledger.start_times(numbers), sent, strict=True)]
    return Load(percentile(waits, 50), percentile(waits, 99), cpu * 1000 / len(waits), wal / len(waits))
