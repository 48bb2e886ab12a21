"""Mailing the notifications that are due. Any number of processes may do so at the same time."""

import logging
import math
import time
from contextlib import nullcontext, suppress
from datetime import timedelta
from smtplib import SMTPDataError, SMTPRecipientsRefused

from django.core.mail.backends.base import BaseEmailBackend
from django.db.models import Exists, OuterRef, QuerySet

from tasks_app import conf
from tasks_app.core import codec
from tasks_app.engine import db, hooks
from tasks_app.models import Notification
from tasks_app.notifications import allowance, mail

Delivery = Notification.Delivery

RETRY_SECONDS = conf.Setting("SCHEDULER_MAIL_RETRY_SECONDS", conf.Seconds, 30.0)
# If a sender dies, another takes over its mail after this long.
LEASE = timedelta(minutes=5)
CHORE_SECONDS = 2.0
STORM_ROWS = 200

logger = logging.getLogger("belfry")


def send_pending(seconds: float = math.inf) -> int:
    """Mail what is due, for about that long at most, and return how many mails went out."""
    deadline, sent = time.monotonic() + seconds, 0
    due = Notification.objects.unsent().filter(send_after__lte=db.now())
    if not due.exists():
        return 0
    if not mail.has_server():
        _give_up(due, mail.NO_SERVER)
        return 0
    connection = mail.connection()
    while time.monotonic() < deadline and (notification := _claim_next(due)):
        row = Notification.objects.filter(pk=notification.pk)
        try:
            was_sent = _send(notification, connection)
        except _ServerUnavailable as error:
            _postpone(row | due.filter(delivery=Delivery.PENDING), str(error))
            break
        except Exception as error:  # Each mail back end has errors of its own.
            _hang_up(connection)
            if _is_final(error):
                logger.error("The mail %r was refused: %s", notification.title, error)
                row.update(delivery=Delivery.REFUSED, delivery_error=_cause(error))
            else:
                _postpone(row, _cause(error))
        else:
            sent += was_sent
            if not was_sent:
                _pass_over_many(due)
    _hang_up(connection)
    return sent


@hooks.every(CHORE_SECONDS)
def _send_some() -> None:
    send_pending(CHORE_SECONDS)  # Other chores share the thread.


class _ServerUnavailable(Exception):
    """No other mail would fare better."""


def _claim_next(due: QuerySet[Notification]) -> Notification | None:
    """A subject's mails go in order, so that no recovery notice overtakes its failure."""
    earlier = Notification.objects.unsent().filter(subject_key=OuterRef("subject_key"), pk__lt=OuterRef("pk"))
    while pk := due.exclude(Exists(earlier)).order_by("send_after").values_list("pk", flat=True).first():
        if due.filter(pk=pk).update(delivery=Delivery.PENDING, send_after=db.now() + LEASE):
            return Notification.objects.filter(pk=pk).first()
    return None


def _send(notification: Notification, connection: BaseEmailBackend) -> bool:
    row = Notification.objects.filter(pk=notification.pk)
    message = mail.compose(notification)
    if allowance.is_overflow(notification):
        message.to = notification.extra_recipients
    if not (everybody := message.to):
        _give_up(row, mail.NO_RECIPIENT)
        return False
    try:
        connection.open()
    except Exception as error:
        raise _ServerUnavailable(_cause(error)) from error
    with nullcontext(everybody) if allowance.is_overflow(notification) else allowance.spent(everybody) as to:
        message.to = to
        if to:
            connection.send_messages([message])
    passed_over = [address for address in everybody if address not in to]
    db.persistently(lambda: _record(notification, passed_over, was_sent=bool(to)))
    return bool(to)


def _record(notification: Notification, passed_over: list[str], *, was_sent: bool) -> None:
    row = Notification.objects.filter(pk=notification.pk)
    with db.transaction():
        if passed_over:
            allowance.hold_back({notification: passed_over})
        if was_sent:
            row.update(delivery=Delivery.SENT, sent_at=db.now(), delivery_error="")
        else:
            _give_up(row, allowance.USED_UP)


def _pass_over_many(due: QuerySet[Notification]) -> None:
    """In a storm, a mail that nobody will get is followed by many like it. Those take one transaction."""
    ordinary = due.exclude(subject_key__startswith=f"{allowance.SCOPE}:").order_by("send_after", "pk")
    with db.transaction():
        mails = {}
        for notification in ordinary.defer("body").select_for_update(skip_locked=True)[:STORM_ROWS]:
            with suppress(Exception):  # One that is damaged says so when its own turn comes.
                mails[notification] = mail.recipients(notification.extra_recipients or ())
        if unaddressed := [notification.pk for notification, to in mails.items() if not to]:
            _give_up(Notification.objects.filter(pk__in=unaddressed), mail.NO_RECIPIENT)
        if surplus := allowance.beyond(mails):
            allowance.hold_back(surplus)
            _give_up(Notification.objects.filter(pk__in=[each.pk for each in surplus]), allowance.USED_UP)


def _give_up(notifications: QuerySet[Notification], cause: str) -> None:
    notifications.update(delivery=Delivery.NOT_MAILED, delivery_error=cause)


def _postpone(notifications: QuerySet[Notification], cause: str) -> None:
    pause = RETRY_SECONDS.value
    logger.warning("Mail cannot be sent; trying again in %g s: %s", pause, cause)
    notifications.update(send_after=db.now() + timedelta(seconds=pause), delivery_error=cause)


def _hang_up(connection: BaseEmailBackend) -> None:
    with suppress(OSError):
        connection.close()


def _cause(error: Exception) -> str:
    return codec.storable(f"{type(error).__name__}: {error}", edge=500)


def _is_final(error: Exception) -> bool:
    """Whether the server will never take this very mail."""
    if isinstance(error, SMTPRecipientsRefused):
        return all(code >= 500 for code, _ in error.recipients.values())
    return isinstance(error, SMTPDataError) and error.smtp_code >= 500
