import random
import time
from collections import Counter
from contextlib import nullcontext, suppress
from datetime import timedelta
from pprint import pformat

import pytest
from cryptography.fernet import Fernet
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
    OpenSlot,
    PendingEnding,
    Recipient,
    TaskRun,
    Worker,
    WorkerTask,
    WorkflowRun,
)
from tests.campaign import admin, batches, checker, follow_ups, functions, history, project, timing, versions
from tests.campaign.database import FEW_RIGHTS, Database
from tests.campaign.faults import PATIENCE, Faults
from tests.campaign.fleet import BEHIND, ENVIRONMENT, POOL_PROCESSES, WRONG_CLOCK_HOURS, Fleet
from tests.campaign.load import Load
from tests.sample import campaign
from tests.sample.campaign_batches import on_finish
from tests.sample.campaign_checkpoints import stepping, visiting
from tests.sample.campaign_history import diagnose, fleeting, log_in
from tests.sample.campaign_project import welcome
from tests.sample.campaign_timing import DEBOUNCE_SECONDS, in_turn
from tests.support import journal
from tests.support.brokers import without_broker
from tests.support.processes import Process
from tests.support.silence import SilencingProxy
from tests.support.waiting import wait_until, wait_while

SECONDS_BETWEEN_FAULTS = 1.2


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
        if "postgres" in lasting:
            load.call_as_a_request(FEW_RIGHTS)
        # A frozen process may hold SQLite's write lock, and only this loop can thaw it.
        if faults.postgres or lasting.keys() <= {"mail", "receivers"}:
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


def feed_until_the_old_code_has_left_each_kind(load, fleet):
    """By chance, the workers with the new code may have been first each time.

    What is sent now waits behind the backlog, so the patience lasts for as long as that keeps shrinking.
    """
    last = db.retry_through_outages(WorkerTask.objects.order_by("pk").last)

    def backlog():
        return db.retry_through_outages(WorkerTask.objects.filter(pk__lte=last.pk).count) if last else 0

    def missing():
        fleet.replace_the_dead()
        load.left_by_old_code |= db.retry_through_outages(versions.left_by_old_code)
        if not all(versions.happened(load.left_by_old_code).values()):
            db.retry_through_outages(lambda: versions.send(load))
        return [
            what
            for what, has_happened in versions.happened(load.left_by_old_code).items()
            if not has_happened
        ]

    while missing():
        before = backlog()
        time.sleep(min(before / 1000, 2))  # Counting takes time from the workers.
        wait_while(lambda before=before: backlog() >= before and missing(), PATIENCE)


def come_to_rest(load, fleet):
    """Wait for as long as the work that is left keeps shrinking, however slow the machine is."""

    def has_caught_up():
        fleet.replace_the_dead()
        return not (checker.stopped_firing(load) or project.stopped_schedules(load.ended_at))

    def left():
        fleet.replace_the_dead()
        db.retry_through_outages(batches.cancel_sleepers)
        db.retry_through_outages(admin.hasten_the_rest)
        ending = fleet.told_to_end.intersection([*fleet.workers, *fleet.beats])
        return len(ending) + sum(each.count() for each in unfinished())

    def unfinished():
        rows = [model.objects for model in (FutureTask, WorkerTask, Chord, ArmedCounter, PendingEnding)]
        return [*rows, OpenSlot.objects.filter(has_news=True), JobRun.objects.unfinished()]

    db.disconnect()
    load.ended_at = db.retry_through_outages(db.now)
    wait_until(has_caught_up, PATIENCE)
    for job in load.first_slots:
        db.retry_through_outages(lambda job=job: jobs.deactivate(job))
    db.retry_through_outages(project.end_schedule)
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
def database(cluster):
    with Database(cluster.postgres) if cluster.postgres else nullcontext() as database:
        yield database
        cluster.close()  # A role cannot be dropped while processes connect as it.


@pytest.fixture(autouse=True)
def encryption_key(settings, monkeypatch):
    settings.SCHEDULER_ENCRYPTION_KEYS = [key := Fernet.generate_key().decode()]
    monkeypatch.setenv("SCHEDULER_ENCRYPTION_KEYS", key)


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
def test_the_guarantees_hold_under_faults(cluster, broker, smtp, proxy, database, operator, pytestconfig):
    seed, tasks, fault_count = (pytestconfig.getoption(name) for name in ("seed", "tasks", "faults"))
    load, fleet = Load(seed, tasks), Fleet(cluster, proxy=proxy, database=database)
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
    feed_until_the_old_code_has_left_each_kind(load, fleet)
    come_to_rest(load, fleet)

    assert not_working(fleet) == []
    clocks = {round((entry.clock - time.time()) / 3600) for entry in journal.entries("present")}
    assert clocks == ({0, WRONG_CLOCK_HOURS} if cluster.postgres else {0})
    # A failed send is tried again after a pause, which the campaign need not sit out.
    Recipient.objects.waiting().update(send_after=db.now())
    wait_until(lambda: not checker.unmailed(smtp))
    with suppress(AssertionError):
        wait_until(lambda: not any(map(Process.family, fleet.ended)))
    with suppress(AssertionError):  # A short campaign may be over before the first record is due.
        wait_until(lambda: load.history.removed() and not history.kept_too_long(load.ended_at), PATIENCE)
    if findings := checker.findings(load, fleet, operator):
        pytest.fail(pformat(findings, width=200, compact=True))  # An assertion would show only the first.
    assert checker.untested(load, operator) == []
    print(f"\nSeed {seed}: {len(load):,} tasks, {len(load.workflows):,} workflows, {struck.total()} faults")
    print(f"Forms sent twice: {operator}")
    print(f"Turns of the calls that came after a flood: {dict(Counter(timing.turns_of_latecomers()))}")
    print(f"Requests during faults of the database: {dict(load.requests)}")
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


def break_what_a_project_relies_on(load):
    """Call this before the campaign comes to rest."""
    welcome.delay("a customer who was rolled back")
    campaign.count_on.apply_async([0], task_id="through the broker", queue="default", durable=False)
    versions.send(load, queue="old-code")
    with transaction.atomic():
        versions.shipment.start({}).cancel()
    load.offer(log_in, [{"password": history.made_up(history.SECRET), "returns_it": True}])
    text = history.made_up(history.PLAINTEXT)
    load.history.encrypted.append((diagnose.using(encrypt=False).enqueue(text), "another text"))
    load.history.fleeting += [fleeting.using(keep=None).enqueue().id]
    timing.flood(load, 0, in_turn.using(fair=None, ordered=True))
    wait_until(lambda: any(entry.call == "through the broker" for entry in journal.entries("celery start")))


def skip_a_step_and_purge_too_soon(load):
    """Other breaks trip these two checks too, so each must find one more."""
    versions.shipment.start({}).wait(PATIENCE)
    (handle := fleeting.enqueue()).wait(PATIENCE)
    load.history.fleeting.append(handle.id)
    spoiled, removed = len(versions.wrong_runs()), len(load.history.removed_early())
    run = versions.RUNS.latest("pk")
    run.message["data"]["options"]["trail"].remove("insure")
    run.save(update_fields=["message"])
    TaskRun.objects.filter(task_id=handle.id).delete()
    assert (len(versions.wrong_runs()), len(load.history.removed_early())) == (spoiled + 1, removed + 1)


def note_what_came_too_soon_or_not_at_all():
    """Real tasks would not do, since on a busy machine they start late enough with no limit at all."""
    permit = {"not_before": time.time(), "at": time.monotonic()}
    for _ in range(campaign.RATE + 1):
        journal.note("rated", **permit)
    for _ in range(2):
        journal.note("paced", **permit)
    journal.note("debounced", id=0, called_at=0, at=DEBOUNCE_SECONDS * 0.9)
    journal.note("broker away", began=(now := db.now().isoformat()), ended=now)
    journal.note("slow receiver", began=1, at=2)
    journal.note("slot", label="after its receiver", slot=None, at=2.1)
    journal.note("receivers were slow", began=0, at=3)


@pytest.mark.postgres
def test_the_checker_finds_a_right_that_the_role_lacks(cluster, database, operator):
    load, fleet = Load(0), Fleet(cluster, workers=0, beats=0, database=database)
    load.ended_at = db.now()
    with cluster.postgres.session(database.url_for(FEW_RIGHTS)) as cursor:
        cursor.execute("DELETE FROM tasks_app_workertask")
        assert database.refused_rights() == []
        with pytest.raises(Exception, match="permission denied"):
            cursor.execute("TRUNCATE tasks_app_workertask")

    assert len(checker.findings(load, fleet, operator)["rights that the role lacked"]) == 1


@pytest.mark.once
def test_the_checker_finds_each_guarantee_that_is_broken_on_purpose(cluster, smtp, operator, monkeypatch):
    load, fleet = Load(0), Fleet(cluster, workers=1, beats=1)
    load.define_jobs()
    stray = cluster.worker(concurrency=campaign.LIMIT + 1, queues="default", env=ENVIRONMENT)
    impatient = ENVIRONMENT | BEHIND | {"SCHEDULER_UNKNOWN_TYPE_GRACE": 0.1}
    cluster.worker(concurrency=1, queues="old-code", env=impatient, wait=False)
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
    break_what_a_project_relies_on(load)
    after_both = JobRun.objects.filter(job__name=follow_ups.AFTER_BOTH, status="succeeded")
    wait_until(after_both.exists)
    come_to_rest(load, fleet)
    after_both.first().delete()
    note_what_came_too_soon_or_not_at_all()
    JobRun.objects.filter(job=min(load.first_slots)).earliest("slot").delete()
    journal.note("job step", run=0)
    journal.note("recorded step", run=functions.RUNS.first().key, number=0)
    journal.note("slot", label="after two", slot=load.ended_at.isoformat())
    for kind in campaign.job_step, campaign.job_step, *checker.SCOPED:
        journal.note("held", type=kind.type, key=None, began=0, ended=1)
    for key in range(1, campaign.RATE + 2):
        journal.note("held", type=campaign.keyed.type, key=key, began=0, ended=1)
    WorkflowRun.objects.exclude(workflow=versions.shipment.name).update(status="running", finished_at=None)
    skip_a_step_and_purge_too_soon(load)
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
        "started over the rate",
        "started ahead of a rate_limit",
        "debounced too briefly",
        "unfair turns",
        "out of order",
        "twins at once",
        "calls that no newer run followed",
        "admitted over the limit",
        "runs of a job at once",
        "slots not exactly once",
        "follow-ups not exactly once",
        "follow-ups of two not exactly once",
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
        "transactions that were split",
        "Celery's schedules that stopped",
        "calls that were not stored",
        "standstills without the broker",
        "standstills behind receivers",
        "tasks that old code failed",
        "runs that old code spoiled",
        "secrets that stayed",
        "encrypted texts that are readable",
        "encrypted work gone wrong",
        "records removed early",
        "records kept too long",
        "unreported failures",
        "orphans",
        "ended unasked",
    ]
    for process in [*fleet.workers, *fleet.beats, stray]:
        cluster.freeze_between_writes(process)
    assert len(not_working(fleet, timeout=0.5)) == 2
