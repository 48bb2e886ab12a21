"""Mailing the notifications that are due. Any number of processes may do so at the same time."""

import logging
import math
import time
from contextlib import suppress
from datetime import timedelta
from smtplib import SMTPDataError, SMTPRecipientsRefused

from django.core.mail.backends.base import BaseEmailBackend
from django.db.models import Exists, OuterRef, QuerySet

from tasks_app import conf
from tasks_app.engine import db, hooks
from tasks_app.models import Notification
from tasks_app.notifications import mail

Delivery = Notification.Delivery

RETRY_SECONDS = conf.Setting("SCHEDULER_MAIL_RETRY_SECONDS", conf.Seconds, 30.0)
# If a sender dies, another takes over its mail after this long.
LEASE = timedelta(minutes=5)
CHORE_SECONDS = 2.0

logger = logging.getLogger("belfry")


def send_pending(seconds: float = math.inf) -> int:
    """Mail what is due, for about that long at most, and return how many mails went out."""
    deadline, sent = time.monotonic() + seconds, 0
    if not _due().exists():
        return 0
    if not mail.has_server():
        _due().update(delivery=Delivery.NOT_MAILED, delivery_error=mail.NO_SERVER)
        return 0
    connection = mail.connection()
    try:
        while time.monotonic() < deadline and (notification := _claim_next()):
            sent += _send(notification, connection)
    except _ServerUnavailable as error:
        _postpone(_due().filter(delivery=Delivery.PENDING), str(error))
    finally:
        with suppress(OSError):
            connection.close()
    return sent


@hooks.every(CHORE_SECONDS)
def _send_some() -> None:
    send_pending(CHORE_SECONDS)  # Other chores share the thread.


class _ServerUnavailable(Exception):
    pass


def _due() -> QuerySet[Notification]:
    return Notification.objects.unsent().filter(send_after__lte=db.now())


def _claim_next() -> Notification | None:
    """A subject's mails go in order, so that no recovery notice overtakes its failure."""
    earlier = Notification.objects.unsent().filter(subject_key=OuterRef("subject_key"), pk__lt=OuterRef("pk"))
    while pk := _due().exclude(Exists(earlier)).order_by("send_after").values_list("pk", flat=True).first():
        if _due().filter(pk=pk).update(delivery=Delivery.PENDING, send_after=db.now() + LEASE):
            return Notification.objects.filter(pk=pk).first()
    return None


def _send(notification: Notification, connection: BaseEmailBackend) -> bool:
    row = Notification.objects.filter(pk=notification.pk)
    is_open = False
    try:
        message = mail.compose(notification)
        if not message.to:
            row.update(delivery=Delivery.NOT_MAILED, delivery_error=mail.NO_RECIPIENT)
            return False
        connection.open()
        is_open = True
        connection.send_messages([message])
    except Exception as error:  # Each mail back end has errors of its own.
        cause = f"{type(error).__name__}: {error}"
        logger.warning("The mail %r was not sent: %s", notification.title, cause)
        if is_open and _is_final(error):
            row.update(delivery=Delivery.REFUSED, delivery_error=cause)
            return False
        _postpone(row, cause)
        if is_open and isinstance(error, SMTPRecipientsRefused | SMTPDataError):
            return False
        raise _ServerUnavailable(cause) from error
    db.persistently(lambda: row.update(delivery=Delivery.SENT, sent_at=db.now(), delivery_error=""))
    return True


def _postpone(notifications: QuerySet[Notification], cause: str) -> None:
    notifications.update(send_after=db.now() + timedelta(seconds=RETRY_SECONDS.value), delivery_error=cause)


def _is_final(error: Exception) -> bool:
    """Whether it is this very mail that can never be sent."""
    if isinstance(error, SMTPRecipientsRefused):
        return all(code >= 500 for code, _ in error.recipients.values())
    return error.smtp_code >= 500 if isinstance(error, SMTPDataError) else isinstance(error, ValueError)
