"""Sending what is due, to one recipient at a time. Any number of processes may do so side by side."""

import logging
from collections.abc import Iterator
from contextlib import closing
from datetime import datetime, timedelta
from functools import partial

from django.db.models import Exists, OuterRef, Q, QuerySet

from tasks_app import conf
from tasks_app.engine import duties
from tasks_app.engine.database import db
from tasks_app.models import Notification, Recipient
from tasks_app.notifications import alert_urls, mail, recipients, sender
from tasks_app.notifications.mailer import Mailer, Refused, ServerUnavailable, describe

Delivery = Notification.Delivery

RETRY_SECONDS = conf.Setting("SCHEDULER_MAIL_RETRY_SECONDS", conf.Seconds, 30.0)
POLL_SECONDS = 2.0
# If a sender dies, another takes over its mail after this long.
LEASE = timedelta(minutes=5)
# How long a server may put off one mail. RFC 5321 advises four to five days.
GIVE_UP_AFTER = timedelta(days=5)
OLDEST_EXAMINED = 1000
TO_A_URL = Q(address__startswith=alert_urls.PREFIX)

logger = logging.getLogger("belfry")


def send_pending() -> int:
    """Send what is due, and return how many notifications went out to anybody."""
    return len(_send_due(~TO_A_URL) | _send_due(TO_A_URL))


# Each duty has a thread, so a service that does not answer holds up no mail.
@duties.every(POLL_SECONDS, if_any=[Notification.objects.unsent()])
def _poll_for_mail() -> None:
    _send_due(~TO_A_URL)


@duties.every(POLL_SECONDS, if_any=[Notification.objects.unsent()])
def _poll_for_urls() -> None:
    _send_due(TO_A_URL)


def _send_due(which: Q) -> set[int]:
    now = db.now()
    due = Notification.objects.due(now)
    if not due.exists():
        return set()
    unaddressed = due.filter(addressed=False)
    try:
        if not sender.can_send():
            unaddressed.update(delivery=Delivery.NOT_MAILED, delivery_error=mail.NO_SERVER)
            return set()
        recipients.assign(now)
    except conf.InvalidSetting as error:
        unaddressed.update(send_after=_next_try(error), delivery_error=str(error))
    return set(_send_all(Recipient.objects.waiting().filter(which, send_after__lte=now)))


def problems(patience: timedelta, now: datetime) -> Iterator[str]:
    """Say why mail does not go out. A notification that has reached somebody is not a problem."""
    waiting = Notification.objects.due(now).filter(sent_at=None)
    errors = waiting.order_by("send_after").values_list("delivery_error", flat=True)[:OLDEST_EXAMINED]
    if cause := next(filter(None, errors), None):
        yield f"Failure mail cannot be sent: {cause}"
    elif waiting.filter(send_after__lt=now - patience).exists():
        yield "Failure mail is overdue. No worker has tried to send it."
    answered = Recipient.objects.exclude(delivery=Delivery.PENDING).order_by("-pk")
    latest = Notification.objects.filter(pk__in=answered.values("notification")[:1])
    for refused in latest.unread_by_operators().filter(delivery=Delivery.REFUSED).only("delivery_error"):
        yield f"The latest failure mail was refused: {refused.delivery_error}"


def _send_all(due: QuerySet[Recipient]) -> Iterator[int]:
    """Yield the notification's id for each mail that the server takes."""
    with closing(Mailer()) as mailer:
        while recipient := _claim_next(due):
            try:
                sender.send(mailer, recipient.notification, recipient.address)
            except ServerUnavailable as error:
                _postpone_all(due | Recipient.objects.filter(pk=recipient.pk), error)
                return
            except Exception as error:  # Each mail back end has errors of its own.
                _note_failure(recipient, error)
            else:
                recipient.delivery, recipient.error = Delivery.SENT, ""
            db.retry_through_outages(partial(_save, recipient))
            if recipient.delivery == Delivery.SENT:
                yield recipient.notification_id


def _claim_next(due: QuerySet[Recipient]) -> Recipient | None:
    """Each address gets a subject's mails in order, so that no recovery notice overtakes its failure."""
    earlier = Notification.objects.unsent().filter(
        Q(addressed=False)
        | Q(recipients__address=OuterRef("address"), recipients__delivery=Delivery.PENDING),
        subject_key=OuterRef("notification__subject_key"),
        pk__lt=OuterRef("notification"),
    )
    in_order = due.filter(~Exists(earlier)).select_related("notification").order_by("notification", "pk")
    while recipient := in_order.first():
        if due.filter(pk=recipient.pk).update(send_after=db.now() + LEASE):
            return recipient
    return None


def _note_failure(recipient: Recipient, error: Exception) -> None:
    notification, recipient.error = recipient.notification, describe(error)
    if isinstance(error, Refused) or db.now() - notification.created_at > GIVE_UP_AFTER:
        logger.error("The mail %r to %r was refused: %s", notification.title, recipient.address, error)
        recipient.delivery = Delivery.REFUSED
    else:
        recipient.send_after = _next_try(error)


def _save(recipient: Recipient) -> None:
    """Record how a try ended, and sum up all the recipients on their notification."""
    with db.transaction():
        row = Notification.objects.filter(pk=recipient.notification_id)
        if not row.select_for_update().values_list("pk"):
            return  # It was purged meanwhile.
        recipient.save()
        everybody = Recipient.objects.filter(notification=recipient.notification_id).order_by("pk")
        errors = "; ".join(f"{each.address}: {each.error}" for each in everybody if each.error)
        sent = {"sent_at": db.now()} if recipient.delivery == Delivery.SENT else {}
        row.update(delivery=_overall({each.delivery for each in everybody}), delivery_error=errors, **sent)


def _overall(states: set[str]) -> str:
    if Delivery.PENDING in states:
        return Delivery.PENDING
    return states.pop() if len(states) == 1 else Delivery.PARTLY_SENT


def _postpone_all(waiting: QuerySet[Recipient], error: ServerUnavailable) -> None:
    Notification.objects.unsent().filter(recipients__in=waiting).update(delivery_error=describe(error))
    waiting.update(send_after=_next_try(error))


def _next_try(error: Exception) -> datetime:
    logger.warning("Mail cannot be sent; trying again in %g s: %s", RETRY_SECONDS.value, error)
    return db.now() + timedelta(seconds=RETRY_SECONDS.value)
