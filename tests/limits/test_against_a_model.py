"""Random histories of calls, claims, endings and cancels, judged by a model of what may start.

Nothing sweeps here, so a wake-up that is lost shows as a task that the model would start.
"""

import random
from dataclasses import dataclass, field
from datetime import timedelta

import pytest
from django.db.models import F

from tasks_app import Concurrency, Rate, TaskHandle
from tasks_app.core import codec
from tasks_app.engine.claiming.claim import Claimer, OneTask, Remainder, hand_back
from tasks_app.engine.enqueueing import future
from tasks_app.engine.gate import rates, waking
from tasks_app.engine.settling.settle import settle
from tasks_app.engine.tasks import outcomes, task_locks
from tasks_app.engine.tasks.outcomes import Outcome
from tasks_app.models import AbsorbedCall, FutureTask, RunStatus, TaskRun, WorkerTask
from tests.sample.flow_control import work

pytestmark = pytest.mark.django_db(transaction=True)

HOUR, STEP = 3600, 1500  # No number of steps ends near the edge of a window, or of a debounce.
QUEUES = ("a", "b")


class Runners(OneTask):
    def __init__(self, free, rows_to_read):
        self.free, self.rows_to_read = free, rows_to_read

    def take(self, *task):
        self.is_full, self.free = not self.free, max(self.free - 1, 0)
        return not self.is_full


@dataclass
class Model:
    for_each: int | None
    for_all: int | None
    rate: int | None
    ordered: bool
    unique: bool
    debounce: int | None
    now: int = 0
    customer: dict = field(default_factory=dict)
    called_at: dict = field(default_factory=dict)
    waiting: set = field(default_factory=set)
    running: set = field(default_factory=set)
    backing_off: set = field(default_factory=set)
    begun: set = field(default_factory=set)
    absorbed: dict = field(default_factory=dict)
    starts: list = field(default_factory=list)

    def options(self, fair):
        limits = [
            self.for_each and Concurrency(self.for_each, key="{customer}"),
            self.for_all and Concurrency(self.for_all),
            self.rate and Rate(self.rate, HOUR, key="{customer}"),
        ]
        keys = {"ordered": self.ordered, "unique": self.unique, "fair": fair}
        options = {option: "{customer}" for option, is_on in keys.items() if is_on}
        return {**options, "limits": [*filter(None, limits)], "debounce": self.debounce}

    def alike(self, task, among):
        return [other for other in among if self.customer[other] == self.customer[task]]

    def may_start(self, task):
        running, waiting = self.alike(task, self.running), self.alike(task, self.waiting)
        holders = {*running, *self.alike(task, self.begun)} - {task}
        recent = self.alike(task, [other for other, at in self.starts if at > self.now - HOUR])
        is_fresh = task not in self.begun
        return not (
            (self.for_each and len(running) >= self.for_each)
            or (self.for_all and len(self.running) >= self.for_all)
            or (self.rate and len(recent) >= self.rate)
            or ((self.ordered or self.unique) and holders)
            or (self.ordered and is_fresh and task != min(waiting))
            or (self.debounce and is_fresh and self.now < self.called_at[max(waiting)] + self.debounce)
        )

    def start(self, task):
        assert task in self.waiting
        assert self.may_start(task)
        self.waiting.remove(task)
        self.running.add(task)
        self.starts.append((task, self.now))
        self.absorbed.pop(task, None)
        if self.unique:
            self.absorbed |= dict.fromkeys(self.alike(task, self.waiting), task)

    def end(self, task):
        for state in self.waiting, self.running, self.backing_off, self.begun:
            state.discard(task)
        self.absorbed.pop(task, None)
        followers = [other for other, leader in self.absorbed.items() if leader == task]
        for other in followers:
            del self.absorbed[other]
        return followers


class History:
    def __init__(self, seed):
        self.random = chance = random.Random(seed)
        unique = chance.random() < 0.4
        self.model = Model(
            *(chance.choice(sizes) for sizes in ([None, 1, 2], [None, 3], [None, 2, 4])),
            ordered=chance.random() < 0.4,
            unique=unique,
            debounce=2000 if unique and chance.random() < 0.5 else None,
        )
        self.task = work.using(attempts=100, backoff=1000, **self.model.options(chance.random() < 0.5))
        self.claimer, self.in_hand, self.leaders = Claimer("test"), {}, {}

    def call(self):
        model, customer = self.model, self.random.randrange(3)
        task = self.task.using(queue=self.random.choice(QUEUES), priority=self.random.randrange(2))
        for _ in range(self.random.randint(1, 3)):
            task_id = task.enqueue(customer, value=len(model.customer)).id
            model.customer[task_id], model.called_at[task_id] = customer, model.now
            model.waiting.add(task_id)

    def claim(self, queue):
        capacity = Runners(self.random.randint(1, 4), rows_to_read=self.random.choice([2, 8]))
        claim = self.claimer.claim(queue, task_locks.new_token(), capacity)
        for task in claim.tasks:
            fresh = [each for each in self.model.waiting if each not in self.model.begun]
            newest = max(self.model.alike(task.id, fresh), default=None)
            self.model.start(task.id)
            if self.model.unique and newest:
                assert codec.decode(task.data)["value"] >= [*self.model.customer].index(newest)
            self.in_hand[task.id] = task
        return claim.tasks or claim.remainder is not Remainder.NOTHING

    def claim_some(self):
        self.claim(self.random.choice(QUEUES))

    def claim_all(self):
        while any([self.claim(queue) for queue in QUEUES]):  # noqa: C419
            pass
        assert [task for task in self.model.waiting if self.model.may_start(task)] == []

    def one_in_hand(self):
        return self.in_hand.pop(self.random.choice([*self.in_hand])) if self.in_hand else None

    def succeed(self):
        if task := self.one_in_hand():
            settle([Outcome(task, RunStatus.SUCCEEDED)])
            followers = self.model.end(task.id)
            self.model.waiting.difference_update(followers)
            self.leaders |= dict.fromkeys([task.id, *followers], task.id)
            if followers:
                self.claim_all()

    def fail(self):
        if task := self.one_in_hand():
            settle([outcomes.failed(task, "It broke.")])
            self.model.running.remove(task.id)
            self.model.backing_off.add(task.id)
            self.model.begun.add(task.id)

    def hand_back(self):
        recent = [task for task, at in self.model.starts if at == self.model.now and task in self.in_hand]
        if recent:
            hand_back([self.in_hand.pop(task := self.random.choice(recent))])
            self.model.starts.remove((task, self.model.now))
            self.model.running.remove(task)
            self.model.waiting.add(task)

    def cancel(self):
        if idle := sorted(self.model.waiting | self.model.backing_off):
            task = self.random.choice(idle)
            assert TaskHandle(task).cancel()
            self.model.end(task)

    def pass_time(self):
        self.model.now += STEP
        self.model.waiting |= self.model.backing_off
        self.model.backing_off.clear()
        FutureTask.objects.update(execution_time=F("create_time"))
        WorkerTask.objects.update(due_time=F("due_time") - timedelta(seconds=STEP))
        rates.advance_clock(STEP)
        future.move_due()
        if expired := rates.take_expired(1000):
            waking.wake(dict.fromkeys(expired, 0))


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=() if seed < 8 else pytest.mark.quick_on_sqlite) for seed in range(24)]
)
def test_exactly_what_the_model_allows_starts(seed):
    history = History(seed)
    steps = {
        history.call: 4,
        history.claim_some: 3,
        history.claim_all: 3,
        history.succeed: 4,
        history.fail: 2,
        history.hand_back: 1,
        history.cancel: 1,
        history.pass_time: 1,
    }
    for step in history.random.choices([*steps], [*steps.values()], k=70):
        step()
    model = history.model
    while model.waiting or model.running or model.backing_off:
        history.pass_time()
        history.claim_all()
        while history.in_hand:
            history.succeed()

    assert (WorkerTask.objects.count(), AbsorbedCall.objects.count()) == (0, 0)
    final = TaskRun.objects.filter(final=True)
    assert sorted(run.task_id for run in final) == [*model.customer]
    assert {run.task_id: run.absorbed_by or run.task_id for run in final.filter(status="succeeded")} == (
        history.leaders
    )
