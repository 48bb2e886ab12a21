"""Locking the hourly counters of subjects and of recipients."""

from collections.abc import Collection, Mapping
from datetime import datetime, timedelta

from django.db.models import Q

from tasks_app.models import AlertCounter

HOUR = timedelta(hours=1)


def lock(
    scopes: Mapping[str, str], now: datetime, if_failing: Collection[str] = ()
) -> dict[str, AlertCounter]:
    """Return the counters with these keys, in a new hour if theirs is over, and the others that are failing.

    Everybody locks in the order of the keys, so that no two writers deadlock.
    """
    fresh = [AlertCounter(subject_key=key, scope=scopes[key], hour_ends_at=now) for key in sorted(scopes)]
    AlertCounter.objects.bulk_create(fresh, ignore_conflicts=True)
    wanted = AlertCounter.objects.filter(Q(pk__in=scopes) | Q(pk__in=if_failing, failing=True))
    # A fresh one stands in for any that a purge has removed since.
    locked = {counter.pk: counter for counter in [*fresh, *wanted.order_by("pk").select_for_update()]}
    for key, counter in locked.items():
        if key in scopes and counter.hour_ends_at <= now:
            counter.hour_ends_at, counter.alerts, counter.digest_sent_early = now + HOUR, 0, False
    return locked


def save(locked: Mapping[str, AlertCounter]) -> None:
    state = ("failing", "hour_ends_at", "alerts", "digest_sent_early")
    AlertCounter.objects.bulk_create(
        locked.values(), update_conflicts=True, unique_fields=["subject_key"], update_fields=state
    )
