"""Feeding the campaign's tasks, jobs and workflows in, and remembering what Belfry accepted."""

import random
from collections import defaultdict
from datetime import timedelta

from django.db import connection

from tasks_app import jobs
from tasks_app.engine import db
from tasks_app.schedules import Every
from tests.sample import campaign

SLOT = timedelta(seconds=1)
# Each kind of task, with its share of the load.
MIX = [
    (campaign.plain, 80),
    (campaign.plain.using(run_after=timedelta(seconds=2)), 8),
    (campaign.retrying, 4),
    (campaign.atomic, 3),
    (campaign.limited, 2),
    (campaign.unrepeatable, 2),
    (campaign.doomed, 1),
]
TASKS_PER_WORKFLOW = 100
LINGER_SECONDS = 1.5


class Load:
    def __init__(self, seed):
        self._random = random.Random(seed)
        self.tasks = defaultdict(list)
        self.workflows = []
        self.first_slots = {}
        self.ended_at = None
        # These are still running when the next fault strikes. On SQLite an atomic one would stop the rest.
        self._lingering = [campaign.plain, campaign.limited, campaign.unrepeatable]
        self._lingering += [campaign.atomic] if connection.vendor == "postgresql" else []
        self._numbers = iter(range(10**9))

    def __len__(self):
        return sum(map(len, self.tasks.values()))

    def define_jobs(self):
        for missed, overlap in [("latest", "wait"), ("skip", "skip"), ("all", "allow")]:
            steps = [jobs.Call(campaign.job_step)]
            job = jobs.define(missed, schedule=Every(SLOT), steps=steps, missed=missed, overlap=overlap)
            self.first_slots[job.pk] = job.next_run_at

    def feed(self, count):
        """Offer about that many tasks. What an outage refuses does not count as accepted."""
        if count <= 0:
            return
        kinds, shares = zip(*MIX, strict=True)
        drawn = self._random.choices(kinds, shares, k=count)
        try:
            for kind in self._lingering:
                self.accept(kind, [kind.enqueue(seconds=LINGER_SECONDS)])
            for kind in kinds:
                self.accept(kind, kind.enqueue_many([{}] * drawn.count(kind)))
            while len(self.workflows) < len(self) // TASKS_PER_WORKFLOW:
                number = next(self._numbers)
                campaign.three_steps.start({"number": number})
                self.workflows.append(number)
        except db.OUTAGES:
            db.disconnect()

    def accept(self, kind, handles):
        self.tasks[kind.type] += [handle.id for handle in handles]
