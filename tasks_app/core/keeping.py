"""For how long the record of finished work stays. `retention` removes it when that time is over."""

from datetime import datetime
from typing import Annotated

from dateutil.relativedelta import relativedelta
from django.utils import timezone
from msgspec import Meta

from tasks_app import conf
from tasks_app.core.durations import LONGEST_DURATION

KEEP_OPTIONS = ("keep", "keep_failed")
SHORTEST_KEEP_SECONDS = 60
SECONDS_PER_MONTH = 365.25 / 12 * 86_400

Keep = Annotated[float, Meta(ge=SHORTEST_KEEP_SECONDS, le=LONGEST_DURATION.total_seconds())]


def seconds_to_keep(keep: float | None, keep_failed: float | None, *, succeeded: bool) -> float | None:
    """Return None where the settings decide.

    `keep` alone may lengthen the life of a failure, but never shortens it: nobody may have looked at it yet.
    """
    if succeeded:
        return keep
    return keep_failed or (keep if keep and keep > conf.KEEP_LOGS.value * SECONDS_PER_MONTH else None)


def months_before(now: datetime, months: conf.Setting[int]) -> datetime:
    return now.astimezone(timezone.get_default_timezone()) - relativedelta(months=months.value)
