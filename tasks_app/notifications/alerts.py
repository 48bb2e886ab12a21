"""Deciding what to say: five alerts an hour for one subject, the rest in a digest, and then its recovery.

However many events and subjects there are, it takes the same few statements.
"""

from collections import defaultdict
from datetime import datetime

from django.db import transaction
from django.db.models import Subquery

from tasks_app import conf
from tasks_app.engine.database import db
from tasks_app.models import AlertCounter, Notification
from tasks_app.notifications import counters, wording
from tasks_app.notifications.wording import Event

Kind, Delivery = Notification.Kind, Notification.Delivery

ALERTS_PER_HOUR = conf.Setting("SCHEDULER_FAILURE_MAILS_PER_HOUR", conf.Positive, 5)

_CONTENT = ("title", "body", "count", "facts", "run_model", "run_id", "read_at")


def record(events: list[Event]) -> None:
    """Turn events, given in the order in which they happened, into notifications."""
    by_subject = defaultdict(list)
    for event in events:
        by_subject[event.subject_key].append(event)
    alerted = {event.subject_key: event.scope for event in events if event.kind != Kind.RECOVERY}
    with transaction.atomic(savepoint=False):
        now = db.now()
        if len(by_subject) == 1 and _add_to_digest(events, now):
            return
        if not (locked := counters.lock(alerted, now, if_failing=by_subject)):
            return
        held = Notification.objects.filter(subject_key__in=locked, delivery=Delivery.HELD)
        changes = _Changes(list(held.select_for_update()), now)
        for key, counter in locked.items():
            news = (event for event in by_subject[key] if not (event.lasts and counter.failing))
            if alerts := [event for event in news if event.kind != Kind.RECOVERY]:
                changes.alert(counter, alerts)
            if counter.failing and (last := by_subject[key][-1]).kind == Kind.RECOVERY:
                changes.recover(counter, last)
        changes.write()
        counters.save(locked)


def _add_to_digest(events: list[Event], now: datetime) -> bool:
    """Count one subject's failures, if that is all that they change. Return whether it is.

    In an outage every worker queues up for one counter, which it then holds until the commit. So here one
    statement locks the counter and reads the digest, and one more is all that the others wait for.
    """
    if any(event.kind != Kind.FAILURE for event in events):
        return False
    spent = AlertCounter.objects.filter(
        pk=events[0].subject_key, failing=True, alerts__gte=ALERTS_PER_HOUR.value, hour_ends_at__gt=now
    )
    key = Subquery(spent.select_for_update().values("pk")[:1])
    held = Notification.objects.filter(subject_key=key, kind=Kind.DIGEST, delivery=Delivery.HELD)
    earlier = held.select_for_update().first()
    if earlier is None or not _has_same_readers(earlier, events[-1]):
        return False
    digest = wording.digest(events, earlier, now)
    Notification.objects.filter(pk=earlier.pk).update(**{name: getattr(digest, name) for name in _CONTENT})
    return True


def _has_same_readers(digest: Notification, event: Event) -> bool:
    subject = event.subject
    return digest.tenant_id == subject.tenant_id and digest.extra_recipients == list(subject.recipients)


class _Changes:
    """Decides subject by subject, and then writes for all of them at once."""

    def __init__(self, held: list[Notification], now: datetime) -> None:
        self._now = now
        self._held = {(each.subject_key, each.kind): each for each in held}
        self._new: list[Notification] = []
        self._outdated: list[int] = []
        self._closed: list[Notification] = []

    def alert(self, counter: AlertCounter, alerts: list[Event]) -> None:
        if any(event.kind == Kind.FAILURE or event.lasts for event in alerts):
            counter.failing = True
            if premature := self._held.pop((counter.pk, Kind.RECOVERY), None):
                self._outdated.append(premature.pk)
        room = max(ALERTS_PER_HOUR.value - counter.alerts, 0)
        one_by_one, surplus = alerts[:room], alerts[room:]
        counter.alerts += len(one_by_one)
        self._new += [wording.alert(event, self._now) for event in one_by_one]
        if surplus:
            earlier = self._open_digest(counter, surplus[-1])
            digest = wording.digest(surplus, earlier, self._now)
            digest.pk = earlier.pk if earlier else None
            self._hold(digest, earlier.send_after if earlier else counter.hour_ends_at)

    def recover(self, counter: AlertCounter, event: Event) -> None:
        """A recovery brings the digest forward, but only once an hour, or a flapping subject would flood."""
        counter.failing = False
        notice = wording.recovery(event, self._now)
        digest = self._held.get((counter.pk, Kind.DIGEST))
        if digest and counter.digest_sent_early:
            self._hold(notice, digest.send_after)
            return
        if digest:
            counter.digest_sent_early = True
            digest.delivery, digest.send_after = Delivery.PENDING, self._now
        self._new.append(notice)

    def write(self) -> None:
        if self._outdated:
            Notification.objects.filter(pk__in=self._outdated).delete()
        stored = [each for each in (*self._held.values(), *self._closed) if each.pk]
        Notification.objects.bulk_create(
            stored,
            update_conflicts=True,
            unique_fields=["id"],
            update_fields=[*_CONTENT, "delivery", "send_after"],
        )
        Notification.objects.bulk_create(self._new)

    def _open_digest(self, counter: AlertCounter, event: Event) -> Notification | None:
        """If the job has moved to another tenant or has other recipients, the old ones' digest ends here."""
        digest = self._held.get((counter.pk, Kind.DIGEST))
        if digest is None or _has_same_readers(digest, event):
            return digest
        digest.delivery, digest.send_after = Delivery.PENDING, self._now
        self._closed.append(self._held.pop((counter.pk, Kind.DIGEST)))
        return None

    def _hold(self, notification: Notification, until: datetime) -> None:
        notification.delivery, notification.send_after = Delivery.HELD, until
        self._held[notification.subject_key, notification.kind] = notification
        if notification.pk is None:
            self._new.append(notification)
