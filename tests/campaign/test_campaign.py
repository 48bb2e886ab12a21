import random
import time
from collections import Counter
from contextlib import nullcontext, suppress
from datetime import timedelta
from pprint import pformat

import pytest
from django.db import transaction

from tasks_app import TaskFailed, WaitTimeout, jobs
from tasks_app.admin import once
from tasks_app.admin.forms.jobs import JobForm
from tasks_app.engine import control
from tasks_app.engine.database import db
from tasks_app.models import (
    ArmedCounter,
    Beat,
    Chord,
    FutureTask,
    JobRun,
    Notification,
    PendingEnding,
    Recipient,
    TaskRun,
    Worker,
    WorkerTask,
    WorkflowRun,
)
from tests.campaign import admin, batches, checker, functions
from tests.campaign.faults import Faults
from tests.campaign.fleet import ENVIRONMENT, POOL_PROCESSES, WRONG_CLOCK_HOURS, Fleet
from tests.campaign.load import Load
from tests.sample import campaign
from tests.sample.campaign_batches import on_finish
from tests.sample.campaign_checkpoints import stepping, visiting
from tests.support import journal
from tests.support.brokers import without_broker
from tests.support.processes import Process
from tests.support.silence import SilencingProxy
from tests.support.waiting import wait_until

SECONDS_BETWEEN_FAULTS = 1.2
PATIENCE = 150


def rage(faults, load, fault_count, task_count):
    """Strike at a steady pace, with faults overlapping, while the load comes in. Return what struck.

    Each kind strikes once before any strikes again, so that a short campaign leaves none out.
    """
    struck = Counter()
    lasting = {}
    next_strike = time.monotonic()
    while struck.total() < fault_count or lasting or len(load) < task_count:
        for target, (until, fault) in list(lasting.items()):
            if time.monotonic() >= until:
                del lasting[target]
                with suppress(StopIteration):
                    lasting[target] = next(fault) + time.monotonic(), fault
        faults.fleet.replace_the_dead()
        untried = [entry for entry in faults.menu() if entry[1].__name__ not in struck]
        menu = [entry for entry in untried or faults.menu() if entry[0] not in lasting]
        if menu and struck.total() < fault_count and time.monotonic() >= next_strike:
            [(target, strike, _)] = faults.chance.choices(menu, [weight for *_, weight in menu])
            fault = strike()
            lasting[target] = time.monotonic() + next(fault), fault
            struck[strike.__name__] += 1
            next_strike = time.monotonic() + SECONDS_BETWEEN_FAULTS / min(load.dilution, 2)
        # A frozen process may hold SQLite's write lock, and only this loop can thaw it.
        if faults.postgres or lasting.keys() <= {"mail"}:
            load.feed(task_count * struck.total() // fault_count - len(load))
        time.sleep(0.1)
    return struck


def kill_until_a_task_is_caught(faults, load):
    """By chance, all the crashes so far may have hit idle processes."""
    while not db.retry_through_outages(TaskRun.objects.filter(status="lost").exists):
        faults.fleet.replace_the_dead()
        load.feed(1)
        time.sleep(SECONDS_BETWEEN_FAULTS)
        next(faults.kill_a_pool_process())


def come_to_rest(load, fleet):
    """Wait for as long as the work that is left keeps shrinking, however slow the machine is."""

    def has_caught_up():
        fleet.replace_the_dead()
        return not checker.stopped_firing(load)

    def left():
        fleet.replace_the_dead()
        db.retry_through_outages(batches.cancel_sleepers)
        db.retry_through_outages(admin.hasten_the_rest)
        ending = fleet.told_to_end.intersection([*fleet.workers, *fleet.beats])
        return len(ending) + sum(each.count() for each in unfinished())

    def unfinished():
        rows = [model.objects for model in (FutureTask, WorkerTask, Chord, ArmedCounter, PendingEnding)]
        return [*rows, JobRun.objects.unfinished()]

    db.disconnect()
    load.ended_at = db.retry_through_outages(db.now)
    wait_until(has_caught_up, PATIENCE)
    for job in load.first_slots:
        db.retry_through_outages(lambda job=job: jobs.deactivate(job))
    while before := left() or left():  # One look can miss a task that is moving between tables.
        time.sleep(min(0.2 + before / 1000, 2))  # Counting takes time from the workers.
        try:
            wait_until(lambda before=before: left() < before, PATIENCE)
        except AssertionError:
            stuck = [row for each in unfinished() for row in each.values()[:5]]
            processes = [each.log_path.name for each in fleet.told_to_end if each.running]
            pytest.fail(pformat({"rows": stuck, "processes": processes}, width=200, compact=True))


def not_working(fleet, timeout=60):
    """Return the workers with a pool process that takes no task, and the beats that show no sign of life."""
    silent = []
    for place, worker in enumerate(fleet.workers):
        roll_call = campaign.roll_call.using(queue=f"roll-call.{place}")
        try:
            for handle in [roll_call.enqueue(place, POOL_PROCESSES) for _ in range(POOL_PROCESSES)]:
                handle.wait(timeout)
        except (TaskFailed, WaitTimeout):
            silent.append(worker.log_path.name)
    since = db.now()
    for beat in fleet.beats:
        try:
            wait_until(Beat.objects.filter(pid=beat.pid, last_seen__gt=since).exists, timeout)
        except AssertionError:
            silent.append(beat.log_path.name)
    return silent


@pytest.fixture
def proxy(cluster):
    with SilencingProxy(cluster.postgres.port) if cluster.postgres else nullcontext() as proxy:
        yield proxy


@pytest.fixture
def operator(cluster, admin_client, monkeypatch):
    monkeypatch.setattr(once, "PATIENCE_SECONDS", 2)  # For the twin of a form that an outage cut short.
    return admin.Operator(admin_client)


@pytest.fixture(
    params=["usual", *(pytest.param(each, marks=pytest.mark.postgres) for each in ("none", "down"))]
)
def broker(request, cluster):
    """The usual one is Redis on PostgreSQL, and none on SQLite."""
    if request.param != "usual":
        cluster.redis.stop()
    with without_broker() if request.param == "none" else nullcontext():
        yield request.param


@pytest.mark.timeout(7200)
def test_the_guarantees_hold_under_faults(cluster, broker, smtp, proxy, operator, pytestconfig):
    seed, tasks, fault_count = (pytestconfig.getoption(name) for name in ("seed", "tasks", "faults"))
    load, fleet = Load(seed, tasks), Fleet(cluster, proxy=proxy)
    load.define_jobs()
    if broker == "down":  # Celery never says that it is ready.
        wait_until(lambda: Worker.objects.alive().count() == len(fleet.workers))
    else:
        for worker in fleet.workers:
            worker.wait_for_log(" ready.")
    faults = Faults(fleet, smtp, random.Random(seed), with_redis=broker == "usual")

    with operator:
        struck = rage(faults, load, fault_count or len(faults.menu()), tasks)
    kill_until_a_task_is_caught(faults, load)
    come_to_rest(load, fleet)

    assert not_working(fleet) == []
    clocks = {round((entry.clock - time.time()) / 3600) for entry in journal.entries("present")}
    assert clocks == ({0, WRONG_CLOCK_HOURS} if cluster.postgres else {0})
    # A failed send is tried again after a pause, which the campaign need not sit out.
    Recipient.objects.waiting().update(send_after=db.now())
    wait_until(lambda: not checker.unmailed(smtp))
    with suppress(AssertionError):
        wait_until(lambda: not any(map(Process.family, fleet.ended)))
    if findings := checker.findings(load, fleet, operator):
        pytest.fail(pformat(findings, width=200, compact=True))  # An assertion would show only the first.
    assert checker.untested(load, operator) == []
    print(f"\nSeed {seed}: {len(load):,} tasks, {len(load.workflows):,} workflows, {struck.total()} faults")
    print(f"Forms sent twice: {operator}")
    print(f"Faults: {dict(struck)}")
    print(f"Attempts: {dict(Counter(TaskRun.objects.values_list('status', flat=True)))}")
    print(f"Job runs: {dict(Counter(JobRun.objects.values_list('status', flat=True)))}")
    print(
        f"Most limited tasks at once: {checker.most_at_once(campaign.limited)}; mails: {len(smtp.messages)}"
    )


def break_the_admin(monkeypatch):
    """It takes every form for new, cancels more than it counted, and saves a job whatever its version."""
    cancel, later = control.cancel_live, FutureTask.objects.filter(type=campaign.by_hand.type)
    monkeypatch.setattr(once, "_begin", lambda key: True)
    monkeypatch.setattr(control, "cancel_live", lambda ids: cancel([*ids, *(row.pk for row in later.all())]))
    monkeypatch.setattr(JobForm, "clean_expected_version", lambda form: None, raising=False)


@pytest.mark.once
def test_the_checker_finds_each_guarantee_that_is_broken_on_purpose(cluster, smtp, operator, monkeypatch):
    load, fleet = Load(0), Fleet(cluster, workers=1, beats=1)
    load.define_jobs()
    stray = cluster.worker(concurrency=campaign.LIMIT + 1, env=ENVIRONMENT)
    for kind, calls in [
        (campaign.atomic.using(atomic=False), [{"fail_first": True}]),
        (campaign.unrepeatable.using(attempts=2, backoff=0), [{"then": "Once more."}]),
        (campaign.limited.using(max_running=99), [{"together": campaign.LIMIT + 1}] * (campaign.LIMIT + 1)),
        (stepping, [{"forgets": True}]),
        (visiting, [{"skips": True}]),
        (campaign.doomed, [{}] * 2),
        (campaign.untidy, [{"inherits": True}]),
        (campaign.keyed.using(limits=[]), [{"together": 2}] * 2),
        (campaign.ordered.using(ordered=False, backoff=0.5), [{}] * 8),
        (
            campaign.unique.using(unique=False, debounce=None, max_debounce=None),
            [{"together": 2, "version": 1}] * 2,
        ),
        (campaign.admitted.using(maximum_parallel_instances=99), [{"seconds": 0}] * 4),
    ]:
        load.offer(kind, calls)
    load.versions[max(load.versions)] += 1
    with transaction.atomic():
        load.accept(campaign.plain, [campaign.plain.enqueue()])
        WorkerTask.objects.filter(type=campaign.plain.type).delete()
    twice = [campaign.count_on.apply_async([0], task_id="twice") for _ in range(2)]
    load.canvases.append(("a call", twice[0], 2))
    campaign.rolled_back.delay()
    campaign.refuse.delay()
    break_the_admin(monkeypatch)
    operator.use_every_form()
    load.batches = batches.send(0)
    on_finish.enqueue(min(load.batches))
    functions.send(0)
    load.workflows.append(1)
    campaign.three_steps.start({"number": 2})
    wait_until(lambda: JobRun.objects.filter(job=min(load.first_slots)).count() > 1)
    come_to_rest(load, fleet)
    JobRun.objects.filter(job=min(load.first_slots)).earliest("slot").delete()
    journal.note("job step", run=0)
    journal.note("recorded step", run=functions.RUNS.first().key, number=0)
    journal.note("slot", label="after two", slot=load.ended_at.isoformat())
    for kind in campaign.job_step, campaign.job_step, *checker.SCOPED:
        journal.note("held", type=kind.type, key=None, began=0, ended=1)
    for key in range(1, campaign.RATE + 2):
        journal.note("held", type=campaign.keyed.type, key=key, began=0, ended=1)
    WorkflowRun.objects.update(status="running", finished_at=None)
    load.ended_at += timedelta(hours=1)
    wait_until(lambda: smtp.messages and not checker.unmailed(smtp))
    first, second = (mail for mail in smtp.messages if campaign.doomed.type in mail["Subject"])
    smtp.messages[smtp.messages.index(second)] = first
    assert checker.unmailed(smtp)
    Notification.objects.filter(kind="failure").update(subject_key="task:another")
    fleet.ended.append(stray)

    assert list(checker.findings(load, fleet, operator)) == [
        "lost tasks",
        "ran though rolled back",
        "atomic effects not exactly once",
        "checkpointed steps not exactly once",
        "rows that a loop skipped",
        "started twice",
        "sessions inherited",
        "over the limit",
        "over a key's limit",
        "over a scope's limit",
        "over the rate",
        "out of order",
        "twins at once",
        "calls that no newer run followed",
        "admitted over the limit",
        "runs of a job at once",
        "slots not exactly once",
        "follow-ups not exactly once",
        "steps of no run",
        "jobs that stopped firing",
        "workflows gone wrong",
        "workflows left open",
        "Celery results gone wrong",
        "Celery calls repeated",
        "errbacks not exactly once",
        "batches gone wrong",
        "undos gone wrong",
        "recorded steps repeated",
        "functions gone wrong",
        "forms that did not act once",
        "cancels not as shown or told",
        "edits not as shown or told",
        "unreported failures",
        "orphans",
        "ended unasked",
    ]
    for process in [*fleet.workers, *fleet.beats, stray]:
        cluster.freeze_between_writes(process)
    assert len(not_working(fleet, timeout=0.5)) == 2
