"""Alerts for what did not happen, and pings for when nothing does."""

import json
from datetime import timedelta

import holidays
import pytest
from django.db import transaction
from django.db.models import F
from django.db.models.functions import Now

from tasks_app import jobs
from tasks_app.engine.database import db
from tasks_app.exceptions import InvalidInput
from tasks_app.jobs.monitoring import expectations, pings, unknown_holidays
from tasks_app.models import Beat, Job, Notification, Ping, Tenant, Worker
from tasks_app.operations.monitoring import absences, diagnosis
from tasks_app.schedules import Cron
from tests.sample.basics import echo, fail
from tests.support.jobs import STEPS, Clock, work
from tests.support.waiting import wait_until

pytestmark = pytest.mark.django_db


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch)


def news():
    """What has been said since the last call, after two workers have looked."""
    for _ in range(2):
        expectations.watch()
        absences.watch()
    said = list(Notification.objects.unread().order_by("id").values_list("kind", "body"))
    Notification.objects.update(read_at=Now())
    return said


def test_a_job_that_does_not_succeed_in_time_is_reported_once_and_so_is_its_success(clock):
    tenant = Tenant.objects.create(name="acme")
    job = jobs.define(
        "load", steps=STEPS, expect_success_every="25h", tenant=tenant, notify="dba@example.com"
    )
    jobs.run(job)
    work()
    clock.advance(hours=24)
    assert news() == []

    clock.advance(hours=2)
    jobs.update(job, description="An edit is no success.")
    [(kind, text)] = news()

    assert kind == "warning"
    assert text.startswith(
        "load (acme) has not succeeded for 1 day 1 hour. Its last success was at 2027-01-04"
    )
    warning = Notification.objects.get()
    assert (warning.tenant, warning.extra_recipients) == (tenant, ["dba@example.com"])
    assert warning.link == f"/admin/tasks_app/job/{job.pk}/change/"
    clock.advance(days=3)
    assert news() == []
    jobs.run(job)
    work()
    assert [(kind, text[:25]) for kind, text in news()] == [("recovery", "load (acme) has succeeded")]


def test_a_failure_is_no_success_and_time_spent_inactive_does_not_count(clock):
    job = jobs.define("load", steps=[jobs.Call(fail)], expect_success_every=3600, is_active=False)
    clock.advance(days=1)
    jobs.activate(job)
    clock.advance(minutes=59)
    jobs.run(job)
    work()
    assert [kind for kind, _ in news()] == ["failure"]
    clock.advance(minutes=2)
    assert news() == [("warning", "load has not succeeded for 1 hour. It never has.")]
    jobs.delete(job)
    assert news() == [("recovery", "load has been changed, and no success is overdue now.")]


def test_missed_slots_are_reported_once_however_their_stretch_grows(clock):
    jobs.define("load", schedule="*/10 * * * *", steps=STEPS, missed="skip")
    clock.fire_at("16:35")
    [(kind, text)] = news()
    assert (kind, text[:22]) == ("warning", "load missed 27 slots, ")
    clock.fire_at("16:45")
    assert [text[:20] for _, text in news()] == ["load missed 1 slot, "]
    clock.fire_at("16:50")
    assert news() == []


def test_a_queue_without_a_worker_is_reported_once_that_has_lasted(settings):
    echo.using(queue="mail").enqueue()
    assert news() == []
    settings.SCHEDULER_HEALTH_MAX_QUEUE_WAIT = 1e-6
    assert news() == [("warning", "Tasks wait in the queue 'mail', and no worker serves it.")]
    assert news() == []
    Worker.objects.create(id="w", host="h", pid=1, queues=["mail"])
    assert news() == [("recovery", "The queue 'mail' no longer waits for a worker.")]


def test_no_beat_is_no_news_while_none_has_died_and_no_slot_is_overdue(settings, monkeypatch):
    monkeypatch.setattr(absences, "_changes", lambda scope, troubled, patience: (troubled, set()))
    jobs.define("load", schedule=timedelta(days=1), steps=STEPS)
    assert news() == []
    Beat.objects.create(id="b", host="h", pid=1, last_seen=Now() - timedelta(minutes=5))
    assert news() == [("warning", "No beat is running, so no schedule fires.")]


@pytest.mark.once
@pytest.mark.django_db(transaction=True)
def test_workers_tell_that_beat_is_down_and_back_and_send_pings(cluster, smtp, webhook):
    jobs.define(
        "often",
        schedule=timedelta(seconds=1),
        steps=STEPS,
        ping_urls={"success": f"http://{webhook.address}/ok"},
    )
    env = {"SCHEDULER_HEALTH_MAX_SCHEDULE_DELAY": 1, "SCHEDULER_LOCK_TIMEOUT": 3}
    for _ in range(2):
        cluster.worker(env=env | {"SCHEDULER_JOB_FAILURE_EMAIL_TO": "ops@example.com"})

    def titles():
        return sorted(message["Subject"] for message in smtp.messages)

    wait_until(titles)
    assert "'often'. No beat is running." in smtp.messages[0].get_content()
    cluster.beat(env=env)

    wait_until(lambda: len({*titles()}) >= 3 and webhook.requests)
    recovery, warning, *others = titles()
    assert (recovery, warning) == ("Scheduler Recovered: beat", "Scheduler Warning: beat")
    assert {*others} == {"Scheduler Warning: often"}  # On a busy machine it goes on missing slots.


def paths(webhook):
    return [path for path, _ in webhook.requests]


def test_pings_keep_their_order_through_an_outage_of_the_monitor(webhook, caplog):
    url = f" http://{webhook.address}/s3cret/?a=1 "
    job = jobs.define("load", steps=STEPS * 2, ping_urls=url)
    with transaction.atomic():
        jobs.run(job)
        transaction.set_rollback(True)
    jobs.run(job)
    work()
    jobs.run(jobs.define("load", steps=[jobs.Call(fail)]))
    work()
    webhook.status = 503
    pings.send_due()
    webhook.status = 200
    pings.send_due()
    assert paths(webhook) == []

    Ping.objects.update(tried_at=F("tried_at") - pings.RETRY_AFTER)
    pings.send_due()

    assert paths(webhook) == [f"/s3cret{end}?a=1" for end in ("/start", "", "/start", "/fail")]
    assert "answered 503" in caplog.text
    assert "s3cret" not in caplog.text
    assert not Ping.objects.exists()


def test_a_ping_that_is_refused_or_too_late_is_dropped(webhook):
    job = jobs.define("load", steps=STEPS, ping_urls=f"http://{webhook.address}/x")
    jobs.run(job)
    webhook.status = 404
    pings.send_due()
    assert not Ping.objects.exists()
    webhook.status = 200
    work()
    assert Ping.objects.update(created_at=Now() - timedelta(hours=1)) == 1
    pings.send_due()
    assert (paths(webhook), Ping.objects.count()) == ([], 0)


@pytest.mark.quick_on_sqlite
@pytest.mark.parametrize(
    "given",
    [
        "file:///s3cret",
        "s3cret",
        "http://h/s3 cret",
        "http://u:s3cret@h/",
        "http://h:s3cret/",
        {"end": "s3cret"},
        5,
    ],
)
def test_a_wrong_ping_url_is_refused_and_not_repeated(given):
    with pytest.raises(InvalidInput, match="ping") as refusal:
        jobs.define("load", steps=STEPS, ping_urls=given)
    assert "cret" not in str(refusal.value)


@pytest.mark.quick_on_sqlite
def test_ping_urls_stay_out_of_pages_and_files(admin_client):
    job = jobs.define(
        "load", steps=STEPS, ping_urls="https://monitor.invalid/s3cret", expect_success_every="1h"
    )
    exported = jobs.export([job])
    pages = [
        admin_client.get(f"/admin/tasks_app/job/{job.pk}/{page}/").text for page in ("change", "history")
    ]
    assert [text for text in [json.dumps(exported), *pages] if "s3cret" in text] == []
    assert [each.change for each in jobs.load(exported)] == ["unchanged"]
    assert Job.objects.get().ping_urls["start"] == "https://monitor.invalid/s3cret/start"


def test_a_year_whose_holidays_are_unknown_is_reported_a_month_ahead(monkeypatch, admin_user):
    last_known = holidays.country_holidays("LK").end_year
    clock = Clock(monkeypatch, f"{last_known}-11-15 12:00:00")
    job = jobs.define("payroll", steps=STEPS, schedule=Cron("0 9 * * *", "UTC", holidays="LK"))
    jobs.define("dates", steps=STEPS, schedule=Cron("0 9 * * *", "UTC", holidays="weekends, 2027-12-24"))
    jobs.define(
        "ends", steps=STEPS, schedule=Cron("0 9 * * *", "UTC", end=f"{last_known}-12-30", holidays="LK")
    )
    unknown_holidays.watch()
    assert not Notification.objects.exists()

    clock.advance(days=20)
    for _ in range(2):
        unknown_holidays.watch()
    warning = Notification.objects.get()
    assert warning.title == "Scheduler Warning: payroll"
    assert f"lacks holidays of LK in {last_known + 1}" in warning.body
    monkeypatch.setattr("tasks_app.operations.clock.now", db.now)  # The pages keep a clock of their own.
    assert warning.body in diagnosis.of_job(jobs.get(job), admin_user)

    jobs.update(job, schedule=Cron("0 9 * * *", "UTC", holidays="weekends"))
    unknown_holidays.watch()
    assert Notification.objects.latest("id").title == "Scheduler Recovered: payroll"


@pytest.mark.parametrize(("code", "is_known"), [("UA", False), ("DE-BY", True), ("NYSE", True)])
def test_a_calendar_that_is_empty_is_reported(monkeypatch, code, is_known):
    Clock(monkeypatch, "2024-03-01 12:00:00")
    jobs.define("payroll", steps=STEPS, schedule=Cron("0 9 * * *", "UTC", holidays=code))
    unknown_holidays.watch()
    assert Notification.objects.exists() != is_known


@pytest.mark.parametrize(("code", "is_known"), [("NP", False), ("MU", False), ("CN", True), ("AE", True)])
def test_a_year_that_is_known_only_in_part_is_reported(monkeypatch, code, is_known):
    Clock(monkeypatch, "2060-03-01 12:00:00")
    jobs.define("payroll", steps=STEPS, schedule=Cron("0 9 * * *", "UTC", holidays=code))
    unknown_holidays.watch()
    assert Notification.objects.exists() != is_known
