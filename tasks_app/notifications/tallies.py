"""Locking the hourly counters of subjects and of recipients."""

from collections.abc import Collection, Mapping
from datetime import datetime, timedelta

from django.db.models import Q

from tasks_app.models import AlertTally

HOUR = timedelta(hours=1)


def lock(scopes: Mapping[str, str], now: datetime, if_failing: Collection[str] = ()) -> dict[str, AlertTally]:
    """Return the tallies with these keys, in a new hour if theirs is over, and those others that are failing.

    Everybody locks in the order of the keys, so that no two writers deadlock.
    """
    fresh = [AlertTally(subject_key=key, scope=scopes[key], hour_ends_at=now) for key in sorted(scopes)]
    AlertTally.objects.bulk_create(fresh, ignore_conflicts=True)
    wanted = AlertTally.objects.filter(Q(pk__in=scopes) | Q(pk__in=if_failing, failing=True))
    # A fresh one stands in for any that a purge has removed since.
    locked = {tally.pk: tally for tally in [*fresh, *wanted.order_by("pk").select_for_update()]}
    for key, tally in locked.items():
        if key in scopes and tally.hour_ends_at <= now:
            tally.hour_ends_at, tally.alerts, tally.digest_sent_early = now + HOUR, 0, False
    return locked


def save(locked: Mapping[str, AlertTally]) -> None:
    state = ("failing", "hour_ends_at", "alerts", "digest_sent_early")
    AlertTally.objects.bulk_create(
        locked.values(), update_conflicts=True, unique_fields=["subject_key"], update_fields=state
    )
