"""What arrives at a real mail server."""

import re
import socket

import pytest
from django.db.models.functions import Now

from tasks_app import jobs
from tasks_app.engine.database import db
from tasks_app.exceptions import BelfryError
from tasks_app.models import Notification, Recipient
from tasks_app.notifications import (
    delivery,
    is_mail_configured,
    mailer,
    recipients,
    send_pending,
    send_test_mail,
)
from tasks_app.testing import run_due
from tests.sample.unruly import maybe_fail
from tests.support.servers import HOST, Smtp

pytestmark = [pytest.mark.once, pytest.mark.django_db]


def fail_job(command="exit 1", name="nightly", **definition):
    run = jobs.run(jobs.define(name, steps=[jobs.Shell(command)], **definition))
    run_due(allow_failures=True)
    return run


def text_of(message):
    return message.get_content().replace("\r\n", "\n")


def states():
    return list(Notification.objects.order_by("id").values_list("delivery", flat=True))


def test_the_default_mail_says_what_failed_and_links_to_the_run(smtp, settings):
    settings.SCHEDULER_BASE_URL = "https://jobs.example.com/"
    run = fail_job("echo Größe; exit 3", notify=["owner@example.com"])

    assert (send_pending(), send_pending()) == (1, 0)

    message, copy = smtp.messages
    assert message["Subject"] == copy["Subject"] == "Scheduler Run Failed: nightly"
    assert (message.recipients, copy.recipients) == (["ops@example.com"], ["owner@example.com"])
    assert "Command: echo Größe; exit 3\nExit code: 3\n" in text_of(message)
    assert "Output:\nGröße" in text_of(message)
    assert f"https://jobs.example.com/admin/tasks_app/jobrun/{run.pk}/change/" in text_of(message)


def test_the_link_of_a_plain_task_opens_its_run(admin_client):
    maybe_fail.enqueue("Out of paper.")
    run_due(allow_failures=True)

    assert "Out of paper." in admin_client.get(Notification.objects.get().link).text


@pytest.mark.parametrize("urlconf", [None, "needs.a.package.that.workers.lack"])
def test_mail_goes_out_with_no_link_if_there_are_no_urls(smtp, settings, urlconf):
    settings.ROOT_URLCONF = urlconf
    if urlconf is None:
        del settings.ROOT_URLCONF
    fail_job("echo last; exit 1")

    assert send_pending() == 1

    assert text_of(smtp.messages[0]).strip().endswith("last")


def test_every_placeholder_expands_once_and_the_subject_is_one_line(smtp, settings):
    settings.SCHEDULER_JOB_FAILURE_EMAIL = {
        "to": 'a@example.com; "Doe, Bea" <b@example.com>',
        "from": "belfry@example.com",
        "subject": "#name#: #output#",
        "body": "#id#|#cmd#|#returnvalue#|#starttime#|#endtime#|#other#",
    }
    run = fail_job(r"printf '#name#\nBcc: x@example.com'; exit 4")

    send_pending()

    message = smtp.messages[0]
    assert [each.recipients for each in smtp.messages] == [[f"{to}@example.com"] for to in ("a", "b", "ops")]
    assert (message["From"], message["Bcc"]) == ("belfry@example.com", None)
    assert message["Subject"] == "nightly: #name# Bcc: x@example.com"
    moment = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d \S+"
    assert re.match(rf"{run.job_id}\|printf '#name#.*\|4\|{moment}\|{moment}\|#other#", text_of(message))


def test_values_stay_text_in_html(smtp, settings):
    settings.SCHEDULER_JOB_FAILURE_EMAIL = '{"body": "<pre>#output#</pre>", "is_html": true}'
    fail_job("printf '<b>'; exit 1")

    send_pending()

    assert smtp.messages[0].get_content_type() == "text/html"
    assert text_of(smtp.messages[0]).strip() == "<pre>&lt;b&gt;</pre>"


def test_secrets_reach_neither_mail_nor_inbox(smtp):
    maybe_fail.enqueue_many([{"error": "Cannot log in with", "password": "hunter2\\"}] * 6)
    fail_job("DB_PASSWORD='hunter2 too' echo postgres://me:hunter2@db/shop --token=hunter2; exit 1")
    maybe_fail.enqueue()
    run_due()

    assert send_pending() == 8

    assert "hunter2" not in "".join(map(text_of, smtp.messages)) + str(list(Notification.objects.values()))
    assert "Cannot log in with '********'" in text_of(smtp.messages[0])


def test_admins_are_the_fall_back(smtp, settings):
    settings.ADMINS = [("Ada", "ada@example.com")]
    fail_job()
    send_pending()
    settings.SCHEDULER_JOB_FAILURE_EMAIL_TO = ""
    fail_job()
    send_pending()

    assert [message.recipients for message in smtp.messages] == [["ops@example.com"], ["ada@example.com"]]


@pytest.mark.parametrize(
    ("setting", "value", "reason"),
    [
        ("SCHEDULER_JOB_FAILURE_EMAIL_TO", "", "nobody to mail"),
        ("EMAIL_BACKEND", "django.core.mail.backends.dummy.EmailBackend", "No mail server"),
    ],
)
def test_without_mail_the_failure_is_in_the_inbox_with_the_reason(settings, setting, value, reason):
    assert is_mail_configured()
    setattr(settings, setting, value)
    fail_job()

    assert send_pending() == 0

    assert not is_mail_configured()
    assert states() == ["not_mailed"]
    assert reason in Notification.objects.get().delivery_error
    with pytest.raises(BelfryError, match=reason):
        send_test_mail()


def test_a_bad_mail_setting_loses_neither_the_result_nor_the_mail(smtp, settings):
    settings.SCHEDULER_JOB_FAILURE_EMAIL = {"subjekt": "Oops"}
    run = fail_job("exit 7")

    assert send_pending() == 0

    assert jobs.get_run(run).exit_code == 7
    assert states() == ["pending"]
    assert "subjekt" in Notification.objects.get().delivery_error


def test_a_refused_mail_holds_up_no_other(smtp, settings):
    smtp.replies = {"gone@example.com": "550 No such user", "busy@example.com": "450 Later"}
    settings.SCHEDULER_JOB_FAILURE_EMAIL_TO = ""
    for name in ("gone", "busy", "fine"):
        fail_job(name=name, notify=[f"{name}@example.com"])

    assert send_pending() == 1

    assert states() == ["refused", "pending", "sent"]


def test_a_mail_that_cannot_be_written_holds_up_no_other(smtp):
    fail_job(name="damaged")
    Notification.objects.update(facts=1)
    fail_job(name="fine")

    assert send_pending() == 1

    assert states() == ["pending", "sent"]


def test_the_mail_of_a_dead_sender_is_taken_over_and_not_overtaken(smtp):
    fail_job()
    recipients.assign(db.now())
    delivery._claim_next(Recipient.objects.waiting())
    fail_job("true")
    assert send_pending() == 0

    Recipient.objects.update(send_after=Now())

    assert send_pending() == 2
    assert [message["Subject"].split()[2] for message in smtp.messages] == ["Failed:", "Recovered:"]


def test_a_mail_that_is_sent_again_has_the_same_id_and_no_other_has(smtp):
    fail_job()
    send_pending()
    Recipient.objects.update(delivery="pending", send_after=Now())
    fail_job()

    send_pending()

    first, again, other = (message["Message-ID"] for message in smtp.messages)
    assert first == again != other


def test_a_test_mail_arrives_or_says_why_not(smtp):
    assert send_test_mail() == ["ops@example.com"]
    assert send_test_mail("me@example.com") == smtp.messages[1].recipients == ["me@example.com"]

    smtp.stop()

    with pytest.raises(BelfryError, match=r"could not be sent.*refused"):
        send_test_mail()


@pytest.fixture
def use_mailers(settings):
    """With MAILERS, Django refuses to give any of the EMAIL_ settings."""

    def use(kind, alias="default", **options):
        backend = f"django.core.mail.backends.{kind}.EmailBackend"
        settings.MAILERS = {alias: {"BACKEND": backend, "OPTIONS": options}}

    return use


@pytest.mark.needs("django>=6.1")
def test_mail_goes_through_the_default_of_the_mailers(use_mailers, admin_client):
    with Smtp() as server:
        use_mailers("smtp", host=HOST, port=server.port)
        fail_job()

        assert send_pending() == 1
        assert server.messages[0]["Subject"] == "Scheduler Run Failed: nightly"
        assert "No mail is configured" not in admin_client.get("/admin/tasks_app/").text


@pytest.mark.needs("django>=6.1")
@pytest.mark.parametrize(("kind", "alias"), [("dummy", "default"), ("locmem", "marketing")])
def test_mailers_may_have_no_server_for_failures(use_mailers, kind, alias):
    use_mailers(kind, alias)

    assert not is_mail_configured()


@pytest.mark.needs("django>=6.1")
def test_a_mailer_without_a_timeout_gives_up_on_a_silent_server(use_mailers, monkeypatch):
    monkeypatch.setattr(mailer, "TIMEOUT_SECONDS", 0.1)
    with socket.create_server((HOST, 0)) as silent:
        use_mailers("smtp", host=HOST, port=silent.getsockname()[1])

        with pytest.raises(BelfryError, match="timed out"):
            send_test_mail()
