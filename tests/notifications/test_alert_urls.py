"""Alerts through Apprise, to a server on loopback."""

import json
import logging
import re
import sys
from datetime import timedelta

import apprise
import pytest
from django.core.checks import run_checks
from django.db.models.functions import Now

from tasks_app.exceptions import BelfryError
from tasks_app.models import Notification, Recipient
from tasks_app.notifications import (
    Subject,
    alert_urls,
    report_failure,
    report_lasting,
    send_pending,
    send_test_mail,
)
from tasks_app.operations.monitoring import health
from tests.sample.basics import fail
from tests.support.jobs import work
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.django_db, pytest.mark.once]

SECRET = "s3cr3tpath"
NAME = "Alert URL 1 (json)"


@pytest.fixture(autouse=True)
def url(settings, webhook):
    settings.EMAIL_BACKEND = "django.core.mail.backends.dummy.EmailBackend"
    settings.SCHEDULER_ALERT_URLS = f"json://{webhook.address}/{SECRET}"
    return settings.SCHEDULER_ALERT_URLS


def messages(webhook):
    return [json.loads(body) for _, body in webhook.requests]


def report(name="backup", error="Broken.", **subject):
    report_failure("job", Subject(name, name, **subject), error)
    return Notification.objects.latest("id")


def test_a_url_gets_masked_failures_and_recoveries_without_a_mail_server(webhook, settings):
    settings.SCHEDULER_BASE_URL = "https://jobs.example.com"
    fail.enqueue(message="password=hunter2")
    work()
    fail.enqueue(until_attempt=1)
    work()

    assert send_pending() == 2

    failure, recovery = messages(webhook)
    assert (failure["title"], failure["type"]) == (f"Scheduler Run Failed: {fail.type}", "failure")
    assert failure["message"].startswith("https://jobs.example.com/admin/tasks_app/taskrun/")
    assert "password=********" in failure["message"]
    assert "hunter2" not in failure["message"]
    assert (recovery["type"], webhook.requests[1][0]) == ("success", f"/{SECRET}")


def test_a_url_is_tried_again_or_refused_and_never_shows(webhook, caplog):
    caplog.set_level(logging.DEBUG)
    webhook.status = 503
    notification = report()
    send_pending()
    assert health.database_problems() == [f"Failure mail cannot be sent: {NAME}: The service answered 503"]

    webhook.status = 404
    Recipient.objects.update(send_after=Now() - timedelta(seconds=1))
    send_pending()

    notification.refresh_from_db()
    assert notification.delivery == "refused"
    assert notification.delivery_error == f"{NAME}: The service answered 404"
    seen = repr([*Notification.objects.values(), *Recipient.objects.values(), caplog.text])
    assert NAME in caplog.text
    assert SECRET not in seen
    assert webhook.address not in seen


def test_a_mail_server_that_is_down_holds_up_no_url_and_a_digest_follows(webhook, smtp, settings):
    settings.EMAIL_BACKEND = "django.core.mail.backends.smtp.EmailBackend"
    settings.SCHEDULER_MAILS_PER_RECIPIENT_PER_HOUR = 1
    smtp.stop()
    for name in "abc":
        report(name)

    send_pending()
    Notification.objects.filter(delivery="held").update(send_after=Now() - timedelta(seconds=1))
    send_pending()

    titles = [message["title"] for message in messages(webhook)]
    assert titles == ["Scheduler Run Failed: a", "Scheduler Digest, 2 more notifications"]
    assert set(Recipient.objects.waiting().values_list("address", flat=True)) == {"ops@example.com"}


@pytest.mark.parametrize(("query", "is_whole"), [("", False), ("?overflow=upstream", True)])
def test_a_long_message_is_cut_to_the_services_limit(webhook, settings, query, is_whole):
    settings.SCHEDULER_ALERT_URLS = url = f"mmost://{webhook.address}/{SECRET}{query}"
    report(error="The disk is full.\n" + "A line of the traceback\n" * 400)

    send_pending()

    [message] = messages(webhook)
    assert (len(message["text"]) > apprise.Apprise.instantiate(url).body_maxlen) == is_whole
    assert "The disk is full" in message["text"]


@pytest.mark.parametrize("is_sent_between", [True, False])
def test_a_recovery_resolves_its_incident_past_the_hourly_limit(webhook, settings, is_sent_between):
    settings.SCHEDULER_MAILS_PER_RECIPIENT_PER_HOUR = 1
    notices = [(Subject(name, name), "News.") for name in ("told", "withheld")]
    for _ in range(2):
        for notice in notices:
            report_lasting("job", [notice], [])
        if is_sent_between:
            send_pending()
        report_lasting("job", [], notices)

    send_pending()

    titles = [message["title"] for message in messages(webhook)]
    assert titles == ["Scheduler Warning: told", "Scheduler Recovered: told"]


def test_text_mentions_nobody_and_a_job_names_no_url(webhook, settings):
    settings.SCHEDULER_ALERT_URLS = [f"mmost://{webhook.address}/{SECRET}"]
    text = "@channel x@everyone <!here> <@U123> <at>Ada</at> <users/all> @**all** from ada@example.com"
    report("@all", text, recipients=[f"json://{webhook.address}/other"])

    send_pending()

    [message] = messages(webhook)
    shown = message["text"].replace("\\", "")
    assert set(re.findall(r"@\w+|<[!au]\w*|@\*", shown)) == {"@example"}
    assert text in shown.replace("\N{ZERO WIDTH SPACE}", "")


def test_the_test_mail_says_which_url_failed(webhook, settings, url):
    settings.SCHEDULER_ALERT_URLS = f" {url}?:to=a,b ,\nnosuch://{SECRET},"
    with pytest.raises(BelfryError) as refusal:
        send_test_mail()
    assert str(refusal.value) == (
        "The test mail could not be sent to Alert URL 2 (nosuch): Apprise cannot read the URL. "
        f"It went to {NAME}."
    )
    assert messages(webhook)[0]["to"] == "a,b"


def test_checks_name_the_fault_and_not_the_url(settings, monkeypatch, url):
    def faults():
        return [message.msg for message in run_checks(tags=["belfry"])]

    settings.SCHEDULER_ALERT_URLS = {url: 1}
    assert "SCHEDULER_ALERT_URLS cannot be ********" in faults()[0]
    assert SECRET not in faults()[0]
    settings.SCHEDULER_ALERT_URLS = [url, SECRET]
    monkeypatch.setitem(sys.modules, "apprise", None)
    assert faults() == [
        "SCHEDULER_ALERT_URLS needs Apprise: pip install 'django-belfry[alerts]'",
        "Entry 2 of SCHEDULER_ALERT_URLS is not a URL.",
    ]


@pytest.mark.parametrize(("query", "action"), [("", "map"), ("?action=trigger", "trigger")])
def test_pagerduty_has_one_incident_for_a_subject(query, action):
    service = apprise.Apprise.instantiate(alert_urls.for_subject(f"pagerduty://key@api{query}", "job:12"))
    assert (service.action, service.dedup) == (action, "belfry:job:12")


@pytest.mark.django_db(transaction=True)
def test_a_worker_sends_alerts_and_no_report_of_the_settings_has_the_url(cluster, webhook, url):
    env = {"SCHEDULER_ALERT_URLS": url}
    worker = cluster.worker(env=env)
    fail.enqueue()
    wait_until(lambda: webhook.requests)
    reports = cluster.python(
        "import scheduler_project.setup, celery, django.views.debug as debug\n"
        "print(debug.SafeExceptionReporterFilter().get_safe_settings(), celery.current_app.bugreport())",
        env,
    )
    assert reports.stdout.count("SCHEDULER_ALERT_URLS") == 2, reports.stderr
    assert SECRET not in reports.stdout + worker.log
