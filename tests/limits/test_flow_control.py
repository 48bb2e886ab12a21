"""`limits`, `ordered`, `fair`, `unique` and `debounce`, by each way to enqueue."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta
from itertools import accumulate
from threading import Barrier

import pytest
from django.core.management import call_command
from django.db import connections, transaction
from django.db.models import F
from msgspec.structs import replace

from tasks_app import Concurrency, InvalidInput, Rate, TaskFailed, WrongState, jobs, scheduler_db, task
from tasks_app.core.limits import MOST_LIMITS
from tasks_app.engine import control
from tasks_app.engine.claiming.claim import Claimer, OneTask
from tasks_app.engine.database import db as engine_db
from tasks_app.engine.enqueueing import future
from tasks_app.engine.enqueueing.enqueue import enqueue
from tasks_app.engine.gate import uniqueness
from tasks_app.engine.tasks import task_locks
from tasks_app.models import FutureTask, Notification, TaskRun, Tenant, WorkerTask
from tasks_app.testing import enqueued, run_due
from tasks_app.workflows import Step, Workflow
from tests.sample import flow_control
from tests.sample.basics import echo
from tests.sample.flow_control import reindex, sync, timed, work
from tests.support import journal
from tests.support.statements import round_trips
from tests.support.waiting import wait_until

pytestmark = pytest.mark.django_db

CUSTOMER = "{customer}"
MINUTE = timedelta(minutes=1)


def values(runs):
    return [run.result for run in runs]


def lock(*handles):
    return [scheduler_db.task_lock(handle.id, 1, 1) for handle in handles]


@pytest.mark.once
@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"limits": [Concurrency(1, key="{custmer}")]}, "no argument of .*Did you mean 'customer'"),
        ({"limits": [Rate(1, "1h", key="customer")]}, "fixed text.* Write '{customer}'"),
        ({"unique": "customer"}, "fixed text.* Write '{customer}'"),
        ({"fair": lambda client: client}, "needs 'client'"),
        ({"ordered": "{}"}, "must name an argument"),
        ({"ordered": "{customer.__class__}"}, "must name an argument"),
        ({"ordered": "{customer:999999999}"}, "must name an argument"),
        ({"unique": "{customer"}, "not a format string"),
        ({"fair": True}, "A key is"),
        ({"limits": Concurrency(1)}, "is a list"),
        ({"limits": [5]}, "Concurrency or a Rate"),
        ({"limits": [Concurrency(0)]}, ">= 1"),
        ({"limits": [Rate(1, 0)]}, ">= 0.001"),
        ({"limits": [Rate(1, None)]}, "window of a Rate"),
        ({"limits": [Rate(1, "1 fortnight")]}, "Unknown unit"),
        ({"limits": [Rate(1, "1m"), Rate(2, 60)]}, "count the same thing"),
        ({"debounce": "5s"}, "needs unique"),
        ({"unique": True, "max_debounce": 5}, "needs a debounce"),
        ({"unique": True, "debounce": 9, "max_debounce": 5}, "needs a debounce"),
        ({"unique": True, "debounce": 9, "expires": 5}, "always expire"),
    ],
)
def test_what_cannot_work_is_refused_when_it_is_defined(options, complaint):
    for define in (
        lambda: task(**options)(lambda customer: None),
        lambda: work.using(**options),
        lambda: jobs.define("job", steps=[jobs.Call(work).using(**options)]),
    ):
        with pytest.raises(InvalidInput, match=f"{complaint}|cannot be made|are format strings"):
            define()
    with pytest.raises(InvalidInput, match=complaint):
        work.using(**options)


def test_a_key_that_cannot_be_made_stores_nothing():
    with pytest.raises(InvalidInput, match="cannot be made"):
        work.using(ordered="{value[id]}").enqueue_many([{"value": {"id": 1}}, {"value": {}}])
    assert enqueued() == []


def test_keys_come_from_the_arguments_and_never_from_the_name():
    single = work.using(limits=[Concurrency(1, key=CUSTOMER)])
    calls = [single.enqueue(), single.using(name="other").enqueue(0), single.enqueue(customer=1)]
    assert lock(*calls) == [True, False, True]
    assert lock(sync.enqueue("Ann"), sync.enqueue("ANN"), sync.enqueue("Bo")) == [True, False, True]


def test_a_retry_from_history_has_the_same_keys():
    failed = sync.enqueue("Ann")
    run_due(allow_failures=True)
    assert lock(failed.retry(), sync.enqueue("ann")) == [True, False]


def test_types_count_together_only_in_a_scope():
    ours, theirs = (Concurrency(1, key=key, scope="partner") for key in (CUSTOMER, "{value}"))
    calls = [
        work.using(limits=[ours]).enqueue(7),
        *echo.using(limits=[theirs]).enqueue_many([{"value": 7}, {}]),
    ]
    assert lock(*calls) == [True, False, True]
    assert lock(*(each.using(limits=[Concurrency(1)]).enqueue() for each in (work, echo))) == [True, True]


def test_a_rate_counts_every_attempt_and_holds_only_its_own_key():
    rated = work.using(limits=[Rate(3, "1h", key=CUSTOMER)], attempts=2, backoff=0)
    rated.enqueue(1, "retried", fail_until=1)
    assert values(run_due(after=timedelta(seconds=1)) + run_due(after=timedelta(seconds=1))) == [
        None,
        "retried",
    ]
    rated.enqueue_many({"customer": 1, "value": number} for number in range(5))
    rated.enqueue(2, "other")

    assert [values(run_due(after=60 * MINUTE * share)) for share in (0, 0.9, 0.25, 1.1)] == [
        [0, "other"],
        [],
        [1, 2, 3],
        [4],
    ]


def test_order_holds_through_a_retry_and_a_final_failure_lets_the_next_go():
    in_order = work.using(ordered=CUSTOMER, attempts=2, backoff=30)
    in_order.enqueue(1, "doomed", fail_until=2)
    in_order.using(priority=9, queue="other").enqueue(1, "second")
    in_order.enqueue(2, "free")

    assert values(run_due()) == [None, "free"]
    assert values(run_due(after=MINUTE, allow_failures=True)) == [None, "second"]


def test_order_waits_for_an_older_call_only_once_that_is_due():
    in_order = work.using(ordered=True)
    in_order.using(run_after=MINUTE).enqueue()
    early, late = in_order.enqueue_many([{}, {}])
    assert lock(early) == [True]
    early.cancel()

    FutureTask.objects.update(execution_time=F("execution_time") - 2 * MINUTE)
    assert lock(late) == [False]


@pytest.mark.parametrize("run_after", [None, timedelta(0)])
def test_a_few_tasks_do_not_wait_behind_another_key_s_many(run_after):
    fair, claimer = work.using(fair=CUSTOMER, run_after=run_after), Claimer(None)

    def next_customers(count):
        future.move_due()
        claims = [claimer.claim("default", task_locks.new_token(), OneTask()) for _ in range(count)]
        return "".join(WorkerTask.objects.get(id=each.tasks[0].id).data["customer"] for each in claims)

    fair.enqueue_many([{"customer": "x"}] * 200)
    assert next_customers(20) == "x" * 20
    for _ in range(3):
        fair.enqueue("y")
    fair.enqueue_many([{"customer": "z"}] * 50)
    assert next_customers(13) == "xyz" * 3 + "xz" * 2

    work.enqueue_many([{"customer": "p"}] * 50)
    assert next_customers(8) == "pxpzpxpz"


def test_tenants_jobs_take_turns_unless_told_otherwise():
    for name, count in ("big", 6), ("small", 2):
        steps, tenant = [jobs.Call(echo, value=name)], Tenant.objects.create(name=name)
        job = jobs.define(name, steps=steps, tenant=tenant, overlap="allow")
        for _ in range(count):
            jobs.run(job)

    assert values(run_due())[:5] == ["big", "small", "big", "small", "big"]
    jobs.run(jobs.update(job, fair=None))
    assert WorkerTask.objects.get().virtual_time == 0


def test_waiting_calls_become_one_run_with_the_newest_arguments():
    unique = work.using(unique=CUSTOMER)
    handles = [unique.enqueue(1, value) for value in "abc"]
    withdrawn, other = unique.enqueue(1, "withdrawn"), unique.enqueue(2, "other")
    withdrawn.cancel()

    merged, alone = run_due()

    assert [(each.status, each.wait(0), each.run) for each in handles] == [("succeeded", "c", merged)] * 3
    assert (withdrawn.status, other.run, len(journal.entries("start"))) == ("cancelled", alone, 2)


@pytest.mark.parametrize("newest", [{"language": "fr"}, {}])
def test_the_newest_arguments_come_with_their_headers(newest):
    unique = work.using(unique=CUSTOMER)
    for value, headers in ("old", {"language": "de", "user": 7}), ("new", newest):
        enqueue(replace(unique.call_for({"value": value}), headers=headers))

    [run] = run_due()

    assert (run.result, run.headers) == ("new", newest)


def test_unique_true_compares_all_the_arguments_however_they_are_written():
    unique = work.using(unique=True)
    unique.enqueue(0, {"a": 1, "b": 2})
    unique.enqueue(value={"b": 2, "a": 1})
    unique.enqueue(value={"a": 1})
    assert len(run_due()) == 2


def test_a_retry_takes_newer_calls_and_a_failure_is_reported_once():
    unique = work.using(unique=CUSTOMER, attempts=2, backoff=30)
    first = unique.enqueue(1, "old", fail_until=2)
    run_due()
    later = unique.enqueue_many([{"customer": 1, "value": "new", "fail_until": 2}] * 2)
    assert run_due() == []
    run_due(after=MINUTE, allow_failures=True)

    assert [entry.value for entry in journal.entries("start")] == ["old", "new"]
    for handle in first, *later:
        with pytest.raises(TaskFailed, match="Not yet"):
            handle.wait(0)
    assert [each.count for each in Notification.objects.all()] == [1]


def test_the_newest_arguments_count_against_their_own_limits():
    limited = work.using(unique=CUSTOMER, limits=[Concurrency(1, key="{value}")])
    holder = limited.enqueue(1, "busy")
    assert lock(holder) == [True]
    limited.enqueue(2, "free")
    limited.enqueue(2, "busy")

    assert run_due() == []
    holder.cancel()
    assert values(run_due()) == ["busy"]


def test_a_debounce_waits_for_quiet_but_not_for_ever():
    debounced, ran = work.using(unique=CUSTOMER, debounce="5m", max_debounce="10m"), []
    for number in range(4):
        debounced.enqueue(1, number)
        ran.append(values(run_due(after=4 * MINUTE)))
    ran.append(values(run_due(after=2 * MINUTE)))

    assert ran == [[], [], [2], [], [3]]


def test_the_steps_of_two_jobs_become_one_and_both_jobs_go_on():
    for name in "ab":
        steps = [jobs.Call(work, customer=1, value=name).using(unique=CUSTOMER), jobs.Call(echo, value=name)]
        jobs.run(jobs.define(name, steps=steps, limits=[Rate(9, "1m")]))

    assert sorted(values(run_due())) == ["a", "b", "b"]
    assert [jobs.get(name).last_status for name in "ab"] == ["succeeded"] * 2


def test_a_job_with_a_key_that_could_not_be_made_is_refused():
    job = jobs.define("job", steps=[jobs.Shell("true")], ordered="{command}")
    with pytest.raises(InvalidInput, match="cannot be made"):
        jobs.update(job, ordered="{customer}")
    with pytest.raises(InvalidInput, match="format strings"):
        jobs.update(job, ordered=lambda command: command)
    assert jobs.get("job").options == {"ordered": "{command}"}


def test_a_workflow_s_unique_step_runs_once_and_each_run_keeps_its_own_options():
    runs = [reindex.start({"document": 1, "edit": edit}) for edit in "abc"]
    run_due()

    assert [entry.edit for entry in journal.entries("rebuild")] == ["c"]
    assert sorted((entry.edit, entry.result) for entry in journal.entries("report")) == [
        (e, "c") for e in "abc"
    ]
    assert [run.status for run in runs] == ["done"] * 3
    with pytest.raises(InvalidInput, match="cannot be made"):
        reindex.start({"edit": "of no document"})
    with pytest.raises(InvalidInput, match="needs unique"):
        Workflow("wrong", [Step(flow_control.report, debounce=1)])


def test_a_celery_task_takes_the_options_from_its_decorator(settings):
    settings.SCHEDULER_DURABLE_CELERY = True
    for document, edit in (1, "a"), (2, "b"), (1, "c"), (3, "d"):
        flow_control.index.delay(7, document, edit=edit)

    for minutes, edits in (0, "cb"), (70, "cbd"):
        run_due(after=MINUTE * minutes)
        assert "".join(entry.edit for entry in journal.entries("index")) == edits


def test_the_command_takes_every_option():
    given = "--limit 5:{customer} --limit 10/s --limit 9/5m:{value} --scope api --ordered --fair {customer}"
    call_command("schedule_task", work.type, *given.split(), "--unique", "--debounce", "5s")

    assert WorkerTask.objects.get().options == {
        "limits": [
            {"size": 5, "key": CUSTOMER, "scope": "api"},
            {"size": 10, "per": 1, "scope": "api"},
            {"size": 9, "per": 300, "key": "{value}", "scope": "api"},
        ],
        "ordered": True,
        "fair": CUSTOMER,
        "unique": True,
        "debounce": 5,
    }


def test_enqueueing_with_every_option_is_one_statement(monkeypatch):
    limits = [Concurrency(1, key=CUSTOMER), Rate(1, 1)]
    busy = work.using(limits=limits, ordered=CUSTOMER, fair=CUSTOMER, unique=True, debounce=1)
    sent, script = [], engine_db.script
    monkeypatch.setattr(engine_db, "script", lambda sql, **values: sent.extend(sql) or script(sql, **values))

    busy.enqueue(1)

    assert len(sent) == 1


def test_a_backlog_of_deferred_tasks_keeps_no_other_queue_or_priority_waiting(monkeypatch):
    monkeypatch.setattr(future, "MOVE_ROWS", 10)
    echo.using(run_after=-MINUTE).enqueue_many([{}] * 100)
    urgent = [
        echo.using(run_after=timedelta(0), **lane).enqueue() for lane in ({"priority": 5}, {"queue": "q"})
    ]
    later = echo.using(run_after=MINUTE, priority=6).enqueue()
    wait_until(lambda: FutureTask.objects.filter(execution_time__lt=engine_db.now()).count() == 102)

    assert future.move_due() == 12
    assert [each.status for each in (*urgent, later)] == ["waiting", "waiting", "scheduled"]


@pytest.mark.postgres
def test_callers_wait_for_nobody_and_a_late_commit_gets_a_run_of_its_own(cluster):
    unique = work.using(unique=CUSTOMER, ordered=CUSTOMER, fair=CUSTOMER, limits=[Concurrency(1)])
    both_have_called = Barrier(2, timeout=30)
    cluster.worker()

    def call(customers):
        with closing(connections["default"]), transaction.atomic():
            handles = [unique.enqueue(customer, "late") for customer in customers]
            both_have_called.wait()
            journal.wait_at("commit")
        return handles

    with ThreadPoolExecutor() as callers:
        open_calls = callers.map(call, [(1, 2), (2, 1)])
        assert unique.enqueue(1, "early").wait(30) == "early"
        journal.open_gate("commit")
    assert [handle.wait(30) for handles in open_calls for handle in handles] == ["late"] * 4


@pytest.mark.quick_on_postgres
def test_two_workers_keep_a_concurrency_a_rate_and_an_order_at_once(cluster):
    for _ in range(2):
        cluster.worker(concurrency=2)
    limited = timed.using(limits=[Concurrency(2), Rate(20, "500ms")], ordered=CUSTOMER)
    enqueued_at = time.monotonic()
    limited.enqueue_many({"customer": number % 7} for number in range(100))

    wait_until(lambda: TaskRun.objects.count() == 100)

    starts, times = journal.entries("start"), journal.entries("timed")
    assert max(accumulate({"start": 1, "end": -1}.get(entry.event, 0) for entry in journal.entries())) <= 2
    let_in, began = sorted(each.let_in for each in times), sorted(each.began for each in times)
    assert min(later - earlier for earlier, later in zip(let_in, began[20:], strict=False)) >= 0.49
    # By the bodies' own clock, which a stall can only make later, each twenty needed a window of their own.
    bodies = sorted(entry.at for entry in starts)
    assert min(at - enqueued_at - 0.49 * (place // 20) for place, at in enumerate(bodies)) >= 0
    for customer in range(7):
        ids = [entry.id for entry in starts if entry.customer == customer]
        assert ids == sorted(ids)


def test_a_task_with_the_most_limits_starts_and_more_are_refused():
    limits = [Concurrency(1, scope=f"scope {number}") for number in range(MOST_LIMITS + 1)]
    with pytest.raises(InvalidInput, match="128 limits at most"):
        work.using(limits=limits)

    work.using(limits=limits[1:], ordered=True, max_running=1).enqueue(value="many")
    work.using(limits=limits[:1]).enqueue(value="one")

    assert values(run_due()) == ["many", "one"]


def test_a_retry_by_hand_does_not_take_the_place_of_a_later_call():
    unique = work.using(unique=CUSTOMER)
    first, second, third = (unique.enqueue(customer=1, value=value) for value in range(3))
    for handle in first, second, third:
        handle.cancel()

    again = second.retry()
    with pytest.raises(WrongState, match=f"Task {again.id} is a later call"):
        first.retry()
    third.retry()
    assert values(run_due()) == [2]

    later = unique.enqueue(customer=1, value=3)
    with pytest.raises(WrongState, match=f"Task {later.id} is a later call"):
        first.retry()
    assert (values(run_due()), later.wait(0)) == ([3], 3)
    first.retry()
    assert values(run_due()) == [0]


def test_retries_by_hand_are_as_old_as_their_first_calls():
    old, new = (work.using(unique=CUSTOMER).enqueue(value=value) for value in ("old", "new"))
    for handle in new, old:
        handle.cancel()
    (old := old.retry()).cancel()
    new = new.retry()
    with pytest.raises(WrongState, match="is a later call"):
        old.retry()
    new.cancel()

    old, new = (work.using(unique=CUSTOMER).enqueue(value=value) for value in ("old", "new"))
    for handle in new, old:
        handle.cancel()
    control.retry_many([new.run.pk, old.run.pk])
    assert values(run_due()) == ["new"]


def test_long_lines_of_duplicates_are_absorbed_and_ended_in_pieces(monkeypatch):
    monkeypatch.setattr(uniqueness, "MAX_ABSORBED", 6)
    monkeypatch.setattr(uniqueness, "MAX_WOKEN", 6)
    handles = work.using(unique=CUSTOMER).enqueue_many({"customer": n % 2, "value": n} for n in range(60))

    with round_trips() as sent:
        assert values(run_due()) == [58, 59]

    assert [handle.wait(0) for handle in handles] == [58, 59] * 30
    assert sum("INSERT INTO tasks_app_absorbedcall" in each for each in sent) >= 10
