from tasks_app import retention
from tasks_app.management.purging import PurgeCommand


class Command(PurgeCommand):
    help = "Remove the notifications that are older than KEEP_INBOX_MESSAGES months."
    rule = staticmethod(retention.expired_messages)
