"""An hourly allowance of mails for each recipient, for when one cause makes many subjects fail at once."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from email.utils import parseaddr
from itertools import chain

from django.db.models import F

from tasks_app import conf
from tasks_app.engine import db
from tasks_app.models import AlertTally, Notification
from tasks_app.notifications import tallies, wording

MAILS_PER_HOUR = conf.Setting("SCHEDULER_MAILS_PER_RECIPIENT_PER_HOUR", conf.Positive, 20)
SCOPE = "recipient"
USED_UP = "Its recipients have had their mails for the hour, so their digests count it."

# Notifications with their addresses.
Mails = dict[Notification, list[str]]


def is_overflow(notification: Notification) -> bool:
    """Whether this is a recipient's own digest, which is for nobody else and needs no allowance."""
    return notification.subject_key.startswith(f"{SCOPE}:")


@contextmanager
def spent(addresses: list[str]) -> Iterator[list[str]]:
    """Charge a mail to those who have room for it, and yield them. If sending fails, it costs nothing."""
    with db.transaction():
        locked = _lock(addresses)
        charged = _with_room(locked)
        for key in charged:
            locked[key].alerts += 1
        tallies.save(locked)
    try:
        yield [address for address in addresses if _key(address) in charged]
    except Exception:
        AlertTally.objects.filter(pk__in=charged, alerts__gt=0).update(alerts=F("alerts") - 1)
        raise


def beyond(mails: Mails) -> Mails:
    """Return the mails for which no recipient has room, in the caller's transaction."""
    free = _with_room(_lock(chain(*mails.values())))
    return {mail: to for mail, to in mails.items() if to and free.isdisjoint(map(_key, to))}


def hold_back(mails: Mails) -> None:
    """Count notifications in the digests of those who did not get them, in the caller's transaction."""
    addresses = {_key(address): address for address in chain(*mails.values())}
    withheld = defaultdict(list)
    for notification, to in mails.items():
        for key in set(map(_key, to)):
            withheld[key].append(notification)
    locked, now = _lock(addresses.values()), db.now()
    held = Notification.objects.filter(subject_key__in=locked, delivery=Notification.Delivery.HELD)
    digests = {digest.subject_key: digest for digest in held.select_for_update()}
    for key, address in addresses.items():
        digest = digests.get(key) or Notification(
            kind=Notification.Kind.DIGEST,
            subject_key=key,
            count=0,  # Each of its alerts is in the inbox itself.
            extra_recipients=[address],
            delivery=Notification.Delivery.HELD,
            send_after=locked[key].hour_ends_at,
        )
        wording.add_to_overflow(digest, withheld[key], now)
        digest.save()
    tallies.save(locked)


def _lock(addresses: Iterable[str]) -> dict[str, AlertTally]:
    return tallies.lock(dict.fromkeys(map(_key, addresses), SCOPE), db.now())


def _with_room(locked: dict[str, AlertTally]) -> set[str]:
    return {key for key, tally in locked.items() if tally.alerts < MAILS_PER_HOUR.value}


def _key(address: str) -> str:
    return f"{SCOPE}:{(parseaddr(address)[1] or address).lower()}"
