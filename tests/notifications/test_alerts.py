"""Which outcomes become which notifications, and what that costs."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta

import pytest
from django.contrib.auth.models import User
from django.db import connection, transaction
from django.db.models import F

from tasks_app import jobs, notifications
from tasks_app.engine import recurrence
from tasks_app.engine.database import db
from tasks_app.engine.settling.settle import settle
from tasks_app.engine.tasks import outcomes, task_locks
from tasks_app.engine.tasks.outcomes import Outcome
from tasks_app.models import (
    AlertCounter,
    Job,
    JobRun,
    Notification,
    RecurrentTask,
    RunStatus,
    Tenant,
    WorkerTask,
)
from tasks_app.notifications.observer import _observe
from tasks_app.operations.accounts import access
from tasks_app.schedules import Every
from tasks_app.testing import enqueued, run_due
from tests.sample.basics import add, fail
from tests.sample.unruly import maybe_fail
from tests.support.statements import round_trips
from tests.support.waiting import wait_until

pytestmark = pytest.mark.django_db


def inbox(**filters):
    return list(
        Notification.objects.filter(**filters).order_by("id").values_list("kind", "delivery", "count")
    )


def happen(*errors):
    maybe_fail.enqueue_many({"error": error} for error in errors)
    run_due(allow_failures=True)


def an_hour_passes():
    AlertCounter.objects.update(hour_ends_at=F("hour_ends_at") - timedelta(hours=1))
    Notification.objects.update(send_after=F("send_after") - timedelta(hours=1))


def claim(handles):
    ids = [handle.id for handle in handles]
    task_locks.lock(ids, 1, 1, "worker")
    return task_locks.read_claimed(ids, 1)


FAILURE, RECOVERY = ("failure", "pending", 1), ("recovery", "pending", 1)


def test_retries_cancels_and_plain_successes_say_nothing():
    fail.using(attempts=2).enqueue(until_attempt=2)
    fail.enqueue().cancel()
    add.enqueue(1)

    run_due()

    assert inbox() == []


def test_fifty_failures_and_a_success_are_five_alerts_a_digest_and_a_recovery():
    happen(*["Disk full."] * 40, *["No route."] * 10)
    assert inbox() == [FAILURE] * 5 + [("digest", "held", 45)]

    happen(None, None)

    assert inbox() == [FAILURE] * 5 + [("digest", "pending", 45), RECOVERY]
    assert "35 times: ValueError: Disk full.\n10 times: ValueError: No route." in (
        Notification.objects.get(kind="digest").body
    )


def test_the_digest_goes_when_the_hour_is_over_and_the_next_hour_starts_afresh(mailoutbox):
    happen(*"abcdefg")
    assert notifications.send_pending() == 5

    an_hour_passes()
    happen("h")

    assert notifications.send_pending() == 2
    assert [mail.subject for mail in mailoutbox[5:]] == [
        f"Scheduler Digest, 2 more alerts: {maybe_fail.type}",
        f"Scheduler Run Failed: {maybe_fail.type}",
    ]


def test_a_flapping_type_floods_nobody_and_every_failure_is_counted(mailoutbox):
    dice, failures = random.Random(1), 0
    for _ in range(30):
        errors = [dice.choice(["Flap.", None]) for _ in range(dice.randint(1, 3))]
        failures += errors.count("Flap.")
        happen(*errors)
        happen(None)
        notifications.send_pending()
    assert len(mailoutbox) <= 12

    an_hour_passes()

    assert notifications.send_pending() == 2
    assert mailoutbox[-1].subject.startswith("Scheduler Run Recovered")
    assert sum(count for kind, _, count in inbox() if kind != "recovery") == failures


def test_each_type_has_its_own_limit_and_recovery():
    happen(*"abcdef")
    fail.enqueue()
    add.enqueue(1)

    run_due(allow_failures=True)

    assert inbox(title__endswith=fail.type) == [FAILURE]
    assert inbox(kind="recovery") == []


def test_a_command_outside_a_job_recovers_only_by_its_own_success(tmp_path):
    def run(command):
        handle = jobs.Shell(command).as_task().enqueue(command=command)
        run_due(allow_failures=True)
        return handle

    failure = run(check := f"test -e {tmp_path}/a")
    run(f"touch {tmp_path}/a")
    alert = Notification.objects.get()
    assert alert.title.startswith("Scheduler Run Failed: test -e /")
    assert (alert.facts["cmd"], alert.facts["id"]) == (check, str(failure.id))

    run(check)

    assert inbox() == [FAILURE, RECOVERY]


def test_a_healthy_batch_costs_one_query_even_while_another_type_is_failing(monkeypatch):
    happen("Broken.")
    jobs.run(jobs.define("healthy", steps=[jobs.Call(add, a=1)]))
    add.enqueue_many({"a": number} for number in range(100))
    successes = [Outcome(task, RunStatus.SUCCEEDED) for task in claim(enqueued())]

    with round_trips(at_most=1):
        _observe(successes)


def test_a_flood_of_failures_takes_a_few_statements():
    tasks = claim(maybe_fail.enqueue_many([{}] * 1000))

    with round_trips(at_most=9):
        settle([outcomes.given_up(task, f"Error {task.id}") for task in tasks])

    assert inbox() == [FAILURE] * 5 + [("digest", "held", 995)]
    assert Notification.objects.get(kind="digest").body.endswith("985 times: other errors")


def endings(*errors):
    tasks = claim(maybe_fail.enqueue_many([{}] * len(errors)))
    return [
        outcomes.given_up(task, error) if error else Outcome(task, RunStatus.SUCCEEDED)
        for task, error in zip(tasks, errors, strict=True)
    ]


def test_in_an_outage_one_statement_follows_the_one_that_locks_the_counter():
    happen(*"abcdef")
    failures = endings("g", "h")

    with round_trips() as sent:
        settle(failures)

    assert [AlertCounter._meta.db_table in statement for statement in sent[-3:]] == [False, True, False]
    assert sum(AlertCounter._meta.db_table in statement for statement in sent) == 1
    assert inbox() == [FAILURE] * 5 + [("digest", "held", 3)]


@pytest.mark.postgres
@pytest.mark.parametrize("has_flapped", [False, True])
@pytest.mark.parametrize("errors", [("Down.", "Down."), ("Down.", None), (None, "Down.")])
def test_two_workers_report_what_one_would_in_the_order_of_their_commits(
    transactional_db, errors, has_flapped
):
    def reports(settle_both):
        Notification.objects.all().delete()
        AlertCounter.objects.all().delete()
        happen(*"abcdef")
        if has_flapped:  # From now on, a recovery leaves the digest held.
            happen(None)
            happen("g")
        settle_both(*endings(*errors))
        so_far = inbox()
        happen(None)
        return so_far, inbox()

    def one_by_one(first, second):
        settle([first])
        settle([second])

    def at_once(first, second):
        def settle_second():
            with closing(connection):
                settle([second])

        with ThreadPoolExecutor(1) as worker, transaction.atomic():
            settle([first])
            settling = worker.submit(settle_second)
            wait_until(
                lambda: db.query("SELECT 1 FROM pg_locks WHERE pg_backend_pid() = ANY(pg_blocking_pids(pid))")
            )
        settling.result()

    expected = reports(one_by_one)

    assert reports(at_once) == expected
    assert expected[1][-1][0] == "recovery"


def test_a_job_recovers_only_when_a_whole_run_succeeds():
    job = jobs.define("sync", steps=[jobs.Call(add, a=1), jobs.Call(maybe_fail, error="Broken.")])
    for _ in range(2):
        jobs.run(job)
        run_due(allow_failures=True)
    assert inbox() == [FAILURE, FAILURE]

    jobs.run(jobs.define("sync", steps=[jobs.Call(add, a=1), jobs.Call(maybe_fail)]))
    run_due()

    assert inbox(subject_key=f"job:{job.pk}") == [FAILURE, FAILURE, RECOVERY]


def test_a_failure_is_reported_even_if_its_owner_cannot_take_it():
    WorkerTask.objects.create(type=fail.type, data={}, owner_kind="uninstalled", owner_id=1)

    run_due(allow_failures=True)

    assert inbox() == [FAILURE]


def test_a_tenant_sees_only_its_own_notifications():
    tenant, member = Tenant.objects.create(name="acme"), User.objects.create(username="member")
    tenant.members.add(member)
    jobs.run(jobs.define("theirs", tenant=tenant, steps=[jobs.Call(fail)]))
    happen("Not theirs.")

    assert [each.title for each in access.visible(member, Notification.objects.all())] == [
        "Scheduler Run Failed: theirs (acme)"
    ]
    assert (
        access.visible(
            User.objects.create(username="operator", is_superuser=True), Notification.objects.all()
        ).count()
        == 2
    )


def fire_a_slot():
    RecurrentTask.objects.update(next_execution_time=F("next_execution_time") - timedelta(seconds=90))
    recurrence.fire_due()


def test_an_overrun_is_reported_once_and_needs_no_recovery():
    jobs.run(jobs.define("slow", schedule=Every(timedelta(minutes=1)), steps=[jobs.Call(add, a=1)]))
    JobRun.objects.update(admitted_at=F("admitted_at") - timedelta(minutes=5))

    fire_a_slot()
    run_due()

    assert inbox() == [("warning", "pending", 1)]
    assert "still going two slots later" in Notification.objects.get().body


def test_a_job_that_cannot_fire_is_reported():
    jobs.define("damaged", schedule=Every(timedelta(minutes=1)), steps=[jobs.Call(add, a=1)])
    Job.objects.update(steps=[{}])
    fire_a_slot()  # This one only puts the change on record.

    fire_a_slot()

    assert "damaged has failed: It cannot fire" in Notification.objects.get(kind="failure").body
