"""Each recipient's mail has its own fate, and the inbox and the health check tell it."""

from datetime import timedelta

import pytest
from django.db.models import F
from django.db.models.functions import Now

from tasks_app.exceptions import BelfryError
from tasks_app.models import Notification, Recipient
from tasks_app.notifications import Subject, report_failure, send_pending, send_test_mail
from tasks_app.operations.monitoring import health

pytestmark = pytest.mark.django_db

OPS, BUSY, GONE = "ops@example.com", "busy@example.com", "gone@example.com"
REPLIES = {BUSY: "451 Try later", GONE: "550 No such user"}


def fail(*recipients, error="Broken."):
    report_failure("job", Subject(1, "backup", recipients=recipients), error)
    return Notification.objects.latest("id")


def try_again():
    Recipient.objects.update(send_after=Now() - timedelta(seconds=1))
    return send_pending()


def fate(notification):
    notification.refresh_from_db()
    return notification.get_delivery_display(), notification.delivery_error


def received(smtp):
    return [address for message in smtp.messages for address in message.recipients]


def test_one_is_mailed_one_is_tried_again_and_one_is_refused(smtp):
    smtp.replies = dict(REPLIES)
    notification = fail(BUSY, GONE)
    refusal = f"{GONE}: The server answered 550 No such user"

    send_pending()

    assert fate(notification) == (
        "Waiting to be mailed",
        f"{BUSY}: The server answered 451 Try later; {refusal}",
    )
    assert health.database_problems() == []

    smtp.replies.clear()

    assert (send_pending(), try_again(), try_again()) == (0, 1, 0)
    assert received(smtp) == [OPS, BUSY]
    assert fate(notification) == ("Mailed to some", refusal)


def test_a_recipient_who_is_put_off_keeps_the_order_and_holds_up_nobody(smtp):
    smtp.replies = dict(REPLIES)
    fail(BUSY, error="First.")
    send_pending()
    smtp.replies.clear()
    fail(BUSY, error="Second.")

    send_pending()
    try_again()

    assert received(smtp) == [OPS, OPS, BUSY, BUSY]
    assert ["First." in message.get_content() for message in smtp.messages] == [True, False, True, False]


def test_a_recipient_who_is_put_off_for_five_days_is_given_up(smtp):
    smtp.replies = REPLIES
    notification = fail(BUSY)
    Notification.objects.update(created_at=F("created_at") - timedelta(days=5, minutes=1))

    send_pending()

    assert fate(notification) == ("Mailed to some", f"{BUSY}: The server answered 451 Try later")


@pytest.mark.once
@pytest.mark.parametrize("bad", ["a@exämple..com", f"a@{'ä' * 70}.com", "a@b@example.com", "<", "\0@\0"])
def test_an_address_that_cannot_be_used_stops_no_other(smtp, settings, bad):
    settings.SCHEDULER_JOB_FAILURE_EMAIL = {"to": f"{bad}, first@example.com"}
    notification = fail()

    send_pending()

    assert received(smtp) == ["first@example.com", OPS]
    assert fate(notification)[0] == "Mailed to some"


def test_a_refused_sender_is_final_and_unhealthy_until_mail_goes_out_or_it_is_read(smtp, settings):
    smtp.replies = {settings.SERVER_EMAIL: "550 Not allowed"}
    notification = fail()
    cause = f"{OPS}: The server answered the sender {settings.SERVER_EMAIL} with 550 Not allowed"

    send_pending()

    assert fate(notification) == ("Refused", cause)
    assert health.database_problems() == [f"The latest failure mail was refused: {cause}"]
    Notification.objects.update(read_at=Now())
    assert health.database_problems() == []

    Notification.objects.update(read_at=None)
    smtp.replies.clear()
    fail()

    assert try_again() == 1
    assert health.database_problems() == []


def test_it_is_unhealthy_while_the_server_is_down(smtp, admin_client):
    smtp.stop()
    fail()
    assert health.database_problems() == []

    send_pending()

    [problem] = health.database_problems()
    assert problem.startswith("Failure mail cannot be sent: ConnectionRefusedError")
    assert problem in admin_client.get("/admin/tasks_app/").text
    smtp.start()
    assert try_again() == 1
    assert health.database_problems() == []


@pytest.mark.once
@pytest.mark.parametrize(
    ("setting", "value"),
    [("EMAIL_BACKEND", "no.such.Backend"), ("SCHEDULER_JOB_FAILURE_EMAIL", {"from": "not\nan address"})],
)
def test_a_bad_setting_is_unhealthy_and_loses_no_mail(smtp, settings, setting, value):
    usual = getattr(settings, setting, None)
    setattr(settings, setting, value)
    fail()

    assert send_pending() == 0
    assert len(health.database_problems()) == 1

    setattr(settings, setting, usual)
    assert try_again() == 1


def test_mail_that_no_worker_takes_up_is_unhealthy():
    fail()
    Notification.objects.update(send_after=F("send_after") - timedelta(minutes=6))

    assert health.database_problems() == ["Failure mail is overdue. No worker has tried to send it."]


@pytest.mark.once
def test_the_test_mail_names_who_got_it_and_who_did_not(smtp):
    smtp.replies = REPLIES

    with pytest.raises(BelfryError, match=f"sent to {BUSY}: .*451.*; {GONE}: .*550.* It went to {OPS}"):
        send_test_mail([BUSY, GONE, OPS])

    assert received(smtp) == [OPS]
