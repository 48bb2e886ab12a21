from tasks_app import retention
from tasks_app.management.purging import PurgeCommand


class Command(PurgeCommand):
    help = "Remove the runs and logged actions that are older than CN_KEEPLOGS months, and old successes."
    rule = staticmethod(retention.expired_logs)
