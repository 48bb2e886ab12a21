"""Feeding the campaign's tasks, jobs and workflows in, and remembering what Belfry accepted."""

import random
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from itertools import cycle

from django.db import Error, connection, transaction

from tasks_app import LimitReached, Task, jobs
from tasks_app.engine.database import db, db_errors
from tasks_app.schedules import Every
from tests.campaign import batches, canvases, checkpoints, follow_ups, functions, project, timing, versions
from tests.campaign.history import History
from tests.sample import campaign
from tests.sample.campaign_checkpoints import stepping, visiting

SLOT = timedelta(seconds=1)
# Each kind of task, with its share of the load.
MIX = [
    (campaign.plain, 60),
    (campaign.plain.using(keep="1d"), 2),
    (campaign.threaded, 5),
    (campaign.coroutine, 5),
    (campaign.untidy, 1),
    (campaign.plain.using(run_after=timedelta(seconds=2)), 8),
    (campaign.retrying, 4),
    (campaign.atomic, 3),
    (campaign.limited, 2),
    (campaign.unrepeatable, 2),
    (campaign.doomed, 1),
    (campaign.keyed, 2),
    (campaign.scoped, 0.5),
    (campaign.scoped_thread, 0.5),
    (campaign.ordered, 2),
    (campaign.unique, 2),
    (stepping, 0.5),
    (visiting, 0.5),
]
OVERDUE = campaign.overdue, campaign.overdue.using(per_process=8), campaign.overdue_coroutine
MOST_MIXED = 25_000
KEYS = 5
TASKS_PER_WORKFLOW = 100
LINGER_SECONDS = 1.5
REFUSALS = "too many connections", "read-only", "statement timeout"


class Load:
    def __init__(self, seed, size=0):
        """Only one part in `dilution` of a large load is mixed. The rest is cheap, plain tasks."""
        self.dilution = max(size // MOST_MIXED, 1)
        self._feeds = 0
        self._random = random.Random(seed)
        self.tasks = defaultdict(list)
        self.versions = {}  # What each call of the unique task was given.
        self.refusals = 0
        self.requests = Counter()
        self.workflows = []
        self.canvases = []
        self.batches = {}
        self.history = History(self)
        self.left_by_old_code = set()
        self.first_slots = {}
        self.ended_at = None
        # These are still running when the next fault strikes. On SQLite an atomic one would stop the rest.
        self._lingering = [campaign.plain, campaign.limited, campaign.unrepeatable]
        self._lingering += [campaign.threaded, campaign.coroutine, stepping, visiting]
        self._lingering += [campaign.atomic] if connection.vendor == "postgresql" else []
        self._slow_ones_turn = cycle([True, False])  # That is enough to keep every process busy.
        self._overdue = cycle(OVERDUE)
        self._numbers = iter(range(10**9))

    def __len__(self):
        return sum(map(len, self.tasks.values()))

    def define_jobs(self):
        for missed, overlap in [("latest", "wait"), ("skip", "skip"), ("all", "allow")]:
            # One job's step outlasts its slot, so that its runs would overlap if they were let.
            steps = [jobs.Call(campaign.job_step, alone_for=1.1 if overlap == "wait" else None)]
            job = jobs.define(missed, schedule=Every(SLOT), steps=steps, missed=missed, overlap=overlap)
            self.first_slots[job.pk] = job.next_run_at
        follow_ups.define()
        versions.define_job()
        project.add_schedule()
        checkpoints.make_rows()

    def feed(self, count):
        """Offer about that many tasks. What an outage refuses does not count as accepted."""
        if count <= 0:
            return
        kinds, shares = zip(*MIX, strict=True)
        drawn = [*kinds, *self._random.choices(kinds, shares, k=count)]  # Even the rarest take part.
        is_mixed, self._feeds = self._feeds % self.dilution == 0, self._feeds + 1
        try:
            if not is_mixed:
                self.offer(campaign.plain, [{}] * count)
                return
            if next(self._slow_ones_turn):
                self._offer_slow_ones()
            for kind in kinds:
                self.offer(kind, [self._call(kind) for _ in range(drawn.count(kind))])
            self.offer(campaign.unique, [self._call(campaign.unique) | {"key": 0} for _ in range(2)])
            self.offer(next(self._overdue), [{}])
            self._offer_until_refused()
            self._roll_back()
            project.sign_up()
            timing.send_debounced(self, self._feeds // self.dilution)
            self.left_by_old_code |= versions.left_by_old_code()
            versions.send(self)
            while len(self.workflows) < len(self) // self.dilution // TASKS_PER_WORKFLOW:
                number = next(self._numbers)
                campaign.three_steps.start({"number": number})
                self.workflows.append(number)
        except Error as error:
            if not db_errors.is_transient(error):
                raise
            db.disconnect()

    def call_as_a_request(self, role):
        """A web process connects anew, and unlike the feed it is no superuser, so every fault reaches it."""

        def call():
            connection.settings_dict = connection.settings_dict | {"USER": role}
            try:
                self.accept(campaign.plain, [campaign.plain.enqueue()])
                self.requests["accepted"] += 1
            except Error as error:
                if not db_errors.is_transient(error):
                    raise
                self.requests[next((each for each in REFUSALS if each in str(error)), "an outage")] += 1
            finally:
                connection.close()

        with ThreadPoolExecutor(1) as thread:  # Each thread has a connection of its own.
            thread.submit(call).result()

    def _offer_slow_ones(self):
        for kind in self._lingering:
            self.accept(kind, [kind.enqueue(seconds=LINGER_SECONDS)])
        self.offer(campaign.limited, [{"seconds": 0.1}] * campaign.LIMIT)  # With that one, one too many.
        keyed = self._random.choice([campaign.keyed, campaign.ordered, campaign.unique])
        self.offer(keyed, [self._call(keyed) | {"seconds": LINGER_SECONDS}])
        for seconds in (0, LINGER_SECONDS / 3):
            self.canvases += canvases.send(seconds)
        self.batches |= batches.send(LINGER_SECONDS / 3)
        functions.send(LINGER_SECONDS / 3)
        self.history.send(LINGER_SECONDS / 3)
        timing.send(self, next(self._numbers))

    def _call(self, kind):
        call = {"key": self._random.randrange(KEYS)} if kind.options.has_keys else {}
        return call | ({"version": next(self._numbers)} if kind.options.unique else {})

    def _offer_until_refused(self):
        try:
            for _ in range(campaign.LIMIT + 1):
                self.accept(campaign.admitted, [campaign.admitted.enqueue()])
        except LimitReached:
            self.refusals += 1

    def _roll_back(self):
        with transaction.atomic():
            campaign.rolled_back.delay()
            Task.named(campaign.rolled_back.name).enqueue()
            transaction.set_rollback(True)

    def offer(self, kind, calls):
        handles = kind.enqueue_many(calls)
        self.accept(kind, handles)
        given = zip(handles, calls, strict=True)
        self.versions |= {handle.id: call["version"] for handle, call in given if "version" in call}

    def accept(self, kind, handles):
        self.tasks[kind.type] += [handle.id for handle in handles]
