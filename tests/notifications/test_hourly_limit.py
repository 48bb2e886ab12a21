"""One cause that makes many subjects fail floods no inbox."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta

import pytest
from django.db import connection
from django.db.models import F

from tasks_app.models import AlertCounter, Notification, Recipient
from tasks_app.notifications import Subject, recipients, report_failure, send_pending
from tests.support.statements import round_trips

pytestmark = pytest.mark.django_db


def fail_jobs(numbers, recipients=()):
    for number in numbers:
        report_failure("job", Subject(number, f"job {number}", recipients=recipients), "The disk is full.")


def an_hour_passes():
    AlertCounter.objects.update(hour_ends_at=F("hour_ends_at") - timedelta(hours=1))
    Notification.objects.update(send_after=F("send_after") - timedelta(hours=1))
    Recipient.objects.update(send_after=F("send_after") - timedelta(hours=1))


def test_each_recipient_gets_twenty_mails_and_one_digest(smtp):
    fail_jobs(range(1, 80))
    fail_jobs([80], recipients=["dba@example.com", "Operations <OPS@example.com>"])

    assert send_pending() == 21
    assert [each.recipients for each in smtp.messages] == [["ops@example.com"]] * 20 + [["dba@example.com"]]
    assert Notification.objects.filter(kind="failure", delivery="not_mailed").count() == 59

    an_hour_passes()
    fail_jobs([81])

    assert send_pending() == 2
    digest, next_hour = smtp.messages[21:]
    assert digest["Subject"] == "Scheduler Digest, 60 more notifications"
    assert digest.recipients == ["ops@example.com"]
    assert "60 times: The disk is full." in digest.get_content()
    assert digest.get_content().count("Scheduler Run Failed: job") == 50
    assert next_hour["Subject"] == "Scheduler Run Failed: job 81"


@pytest.mark.parametrize("recipient", ["ops@example.com", ""])
def test_a_storm_takes_no_statement_for_each_mail_that_nobody_gets(settings, recipient):
    settings.SCHEDULER_MAILS_PER_RECIPIENT_PER_HOUR = 1
    settings.SCHEDULER_JOB_FAILURE_EMAIL_TO = recipient
    fail_jobs(range(60))

    with round_trips(at_most=55):
        assert send_pending() == bool(recipient)

    assert not Notification.objects.unsent().filter(kind="failure").exists()


@pytest.mark.postgres
def test_senders_side_by_side_count_each_failure_of_a_storm_once(transactional_db, mailoutbox, monkeypatch):
    def send(_):
        with closing(connection):
            return send_pending()

    monkeypatch.setattr(recipients, "CHUNK_ROWS", 7)
    fail_jobs(range(80))

    with ThreadPoolExecutor(3) as senders:
        assert sum(senders.map(send, range(3))) == len(mailoutbox) == 20

    assert Notification.objects.unsent().get().title == "Scheduler Digest, 60 more notifications"


@pytest.mark.once
def test_a_digest_goes_to_its_recipient_alone(smtp, settings):
    settings.SCHEDULER_MAILS_PER_RECIPIENT_PER_HOUR = 1
    fail_jobs([1, 2], recipients=["dba@example.com"])
    send_pending()
    an_hour_passes()

    send_pending()

    assert sorted(each.recipients for each in smtp.messages[2:]) == [["dba@example.com"], ["ops@example.com"]]


@pytest.mark.once
def test_the_end_of_a_long_outage_brings_no_flood(smtp, settings):
    settings.SCHEDULER_MAILS_PER_RECIPIENT_PER_HOUR = 2
    smtp.stop()
    for hour in range(3):
        fail_jobs([2 * hour, 2 * hour + 1])
        assert send_pending() == 0
        an_hour_passes()
    smtp.start()

    send_pending()

    headings = ["Run Failed: job 0", "Run Failed: job 1"] + ["Digest, 2 more notifications"] * 2
    assert [each["Subject"] for each in smtp.messages] == [f"Scheduler {heading}" for heading in headings]
