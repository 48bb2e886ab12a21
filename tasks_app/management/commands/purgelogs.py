from datetime import datetime

from tasks_app import retention
from tasks_app.management.purging import PurgeCommand


def expired(now: datetime) -> list[retention.PastKeep | retention.Expired]:
    return [*retention.past_keep(now), *retention.expired_logs(now)]


class Command(PurgeCommand):
    help = (
        "Remove the runs and logged actions that are older than CN_KEEPLOGS months, and old successes. "
        "A record with keep or keep_failed goes by that instead."
    )
    rule = staticmethod(expired)
