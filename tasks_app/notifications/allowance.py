"""An hourly allowance of mails for each recipient, for when one cause makes many subjects fail at once."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from email.utils import parseaddr

from django.db.models import F

from tasks_app import conf
from tasks_app.engine import db
from tasks_app.models import AlertTally, Notification
from tasks_app.notifications import ledger, wording

MAILS_PER_HOUR = conf.Setting("SCHEDULER_MAILS_PER_RECIPIENT_PER_HOUR", conf.Positive, 20)
SCOPE = "recipient"
USED_UP = "Its recipients have had their mails for the hour, so their digests count it."


def is_overflow(notification: Notification) -> bool:
    """Whether this is a recipient's own digest, which is for nobody else and needs no allowance."""
    return notification.subject_key.startswith(f"{SCOPE}:")


@contextmanager
def spent(addresses: list[str]) -> Iterator[list[str]]:
    """Charge a mail to those who have room for it, and yield them. If sending fails, it costs nothing."""
    with db.transaction():
        tallies = _lock_tallies(addresses, db.now())
        charged = [key for key, tally in tallies.items() if tally.alerts < MAILS_PER_HOUR.value]
        AlertTally.objects.filter(pk__in=charged).update(alerts=F("alerts") + 1)
    try:
        yield [address for address in addresses if _key(address) in charged]
    except Exception:
        AlertTally.objects.filter(pk__in=charged, alerts__gt=0).update(alerts=F("alerts") - 1)
        raise


def hold_back(notification: Notification, addresses: list[str]) -> None:
    """Count a notification in the digests of those who did not get it, in the caller's transaction."""
    now = db.now()
    tallies = _lock_tallies(addresses, now)
    held = Notification.objects.filter(subject_key__in=tallies, delivery=Notification.Delivery.HELD)
    digests = {digest.subject_key: digest for digest in held.select_for_update()}
    for key, address in {_key(address): address for address in addresses}.items():
        digest = digests.get(key) or Notification(
            kind=Notification.Kind.DIGEST,
            subject_key=key,
            count=0,  # Each of its alerts is in the inbox itself.
            extra_recipients=[address],
            delivery=Notification.Delivery.HELD,
            send_after=tallies[key].hour_ends_at,
        )
        wording.add_to_overflow(digest, notification, now)
        digest.save()


def _lock_tallies(addresses: list[str], now: datetime) -> dict[str, AlertTally]:
    keys = sorted(set(map(_key, addresses)))
    fresh = [AlertTally(subject_key=key, scope=SCOPE, hour_ends_at=now) for key in keys]
    AlertTally.objects.bulk_create(fresh, ignore_conflicts=True)
    tallies = {
        each.pk: each for each in AlertTally.objects.filter(pk__in=keys).order_by("pk").select_for_update()
    }
    for tally in tallies.values():
        if tally.hour_ends_at <= now:
            tally.hour_ends_at, tally.alerts = now + ledger.HOUR, 0
            tally.save()
    return tallies


def _key(address: str) -> str:
    return f"{SCOPE}:{(parseaddr(address)[1] or address).lower()}"
