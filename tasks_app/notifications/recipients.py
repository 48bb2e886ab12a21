"""Deciding who gets each notification. Past an hourly limit, a recipient gets one digest of the rest."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import datetime

from django.db.models import Max

from tasks_app import conf
from tasks_app.engine.database import db
from tasks_app.models import AlertCounter, Notification, Recipient
from tasks_app.notifications import alert_urls, counters, mail, sender, wording

Kind, Delivery = Notification.Kind, Notification.Delivery

MAILS_PER_HOUR = conf.Setting("SCHEDULER_MAILS_PER_RECIPIENT_PER_HOUR", conf.Positive, 20)
SCOPE = "recipient"
OVER_LIMIT = "Its recipients have had their mails for the hour, so their digests count it."
CHUNK_ROWS = 200


def assign(now: datetime) -> None:
    """Give the due notifications their recipients. A chunk takes a few statements, even in a storm."""
    due = Notification.objects.due(now).filter(addressed=False).order_by("pk").defer("body")
    while due.exists():
        with db.transaction():
            if not (chunk := list(due.select_for_update(skip_locked=True)[:CHUNK_ROWS])):
                return
            _assign(chunk, now)


def _assign(notifications: Sequence[Notification], now: datetime) -> None:
    wanted = {notification: _addresses_for(notification) for notification in notifications}
    limit = _HourlyLimit({address for addresses in wanted.values() for address in addresses}, now)
    incidents = _Incidents(notifications)
    recipients, by_cause = [], defaultdict(list)
    for notification, addresses in wanted.items():
        admitted = [
            to
            for to in addresses
            if incidents.is_resolved_by(notification, to) or limit.admit(notification, to)
        ]
        incidents.note(notification, admitted)
        recipients += [Recipient(notification=notification, address=to, send_after=now) for to in admitted]
        cause = "" if admitted else OVER_LIMIT if addresses else mail.NO_RECIPIENT
        by_cause[cause].append(notification.pk)
    limit.save()
    Recipient.objects.bulk_create(recipients)
    for cause, ids in by_cause.items():
        Notification.objects.filter(pk__in=ids).update(
            addressed=True, delivery=Delivery.NOT_MAILED if cause else Delivery.PENDING, delivery_error=cause
        )


def _addresses_for(notification: Notification) -> list[str]:
    if _is_overflow(notification):
        return list(notification.extra_recipients)
    return sender.everybody(notification.extra_recipients)


def _is_overflow(notification: Notification) -> bool:
    """Whether this is a recipient's own digest, which is for nobody else and is never held back."""
    return notification.subject_key.startswith(f"{SCOPE}:")


class _Incidents:
    """What each alert URL last heard of the subjects that have recovered.

    A pager keeps an incident open until its recovery comes, and no digest can stand in for that. Such
    recoveries cannot flood, since each follows an alert that was within the limit.
    """

    def __init__(self, notifications: Sequence[Notification]) -> None:
        recovered = {each.subject_key for each in notifications if each.kind == Kind.RECOVERY}
        told = Recipient.objects.filter(
            notification__subject_key__in=recovered, address__startswith=alert_urls.PREFIX
        )
        latest = told.values("notification__subject_key", "address").annotate(last=Max("pk")).values("last")
        alerts = Recipient.objects.filter(pk__in=latest).exclude(notification__kind=Kind.RECOVERY)
        self._open = set(alerts.values_list("notification__subject_key", "address")) if recovered else set()

    def is_resolved_by(self, notification: Notification, address: str) -> bool:
        return notification.kind == Kind.RECOVERY and (notification.subject_key, address) in self._open

    def note(self, notification: Notification, addresses: list[str]) -> None:
        told = {(notification.subject_key, address) for address in addresses if alert_urls.is_name(address)}
        if notification.kind == Kind.RECOVERY:
            self._open -= told
        else:
            self._open |= told


class _HourlyLimit:
    """The counters of some addresses, locked until the transaction ends."""

    def __init__(self, addresses: set[str], now: datetime) -> None:
        self._now = now
        self._counters = counters.lock(dict.fromkeys(map(_key, addresses), SCOPE), now)
        # What still waits from earlier hours counts too, or the end of a long outage would bring a flood.
        waiting = Recipient.objects.waiting().filter(address__in=addresses)
        self._waiting = Counter(map(_key, waiting.values_list("address", flat=True)))
        self._withheld: dict[str, list[Notification]] = defaultdict(list)

    def admit(self, notification: Notification, address: str) -> bool:
        if _is_overflow(notification):
            return True
        counter = self._counters[_key(address)]
        if max(counter.alerts, self._waiting[counter.pk]) >= MAILS_PER_HOUR.value:
            self._withheld[address].append(notification)
            return False
        counter.alerts += 1
        self._waiting[counter.pk] += 1
        return True

    def save(self) -> None:
        counters.save(self._counters)
        for address, withheld in self._withheld.items():
            digest = _open_digest(address, self._counters[_key(address)], self._now)
            wording.add_to_overflow(digest, withheld, self._now)
            digest.save()


def _open_digest(address: str, counter: AlertCounter, now: datetime) -> Notification:
    held = Notification.objects.filter(subject_key=counter.pk, delivery=Delivery.HELD, send_after__gt=now)
    return held.select_for_update(skip_locked=True).first() or Notification(
        kind=Kind.DIGEST,
        subject_key=counter.pk,
        count=0,  # Each of its alerts is in the inbox itself.
        extra_recipients=[address],
        delivery=Delivery.HELD,
        send_after=counter.hour_ends_at,
    )


def _key(address: str) -> str:
    return f"{SCOPE}:{address.lower()}"
