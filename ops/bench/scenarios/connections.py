"""The most connections that a worker with four processes has, while slow and quick tasks keep it busy."""

from collections.abc import Iterator

from ..figures import Figure, Measure, Target
from ..lab import Lab
from ..site import app
from ..trial import Trial
from ._loads import NO_BROKER

PROCESSES = 4
SUBJECTS = {"belfry": {}, "belfry, no broker": NO_BROKER}
TARGETS = tuple(Target(10, subject=name) for name in SUBJECTS)
PEAK = Measure("Peak connections of a worker with 4 processes", "connections", TARGETS)
CLIENTS = """SELECT count(*) FROM pg_stat_activity
             WHERE backend_type = 'client backend' AND datname LIKE 'site%'"""


def run(lab: Lab) -> Iterator[Figure]:
    for system in lab.systems("belfry"):
        for subject, environment in SUBJECTS.items():
            with lab.site(system, **environment) as site:
                [(callers,)] = lab.postgres.execute(CLIENTS)
                trial, peak = Trial(site, PROCESSES), 0
                # Slow tasks among quick ones make each process settle and hand back beside a running task.
                site.call(enqueue, numbers := trial.numbers(lab.scaled(20_000)))
                with lab.postgres.session() as session:
                    while not site.ledger.all_started(numbers):
                        peak = max(peak, session.execute(CLIENTS).fetchone()[0])
                        site.let_run(0.01)
                trial.wait_until_finished(numbers)
                yield PEAK.of(subject, peak - callers)


def enqueue(numbers: range) -> None:
    calls = ({"number": number, "seconds": 0.2 * (number % 500 == 0)} for number in numbers)
    app().enqueue_many(calls)
