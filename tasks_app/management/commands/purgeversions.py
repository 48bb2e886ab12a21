from tasks_app import retention
from tasks_app.management.purging import PurgeCommand


class Command(PurgeCommand):
    help = "Remove the versions of jobs that were replaced more than CN_VERSIONAGE months ago."
    rule = staticmethod(retention.expired_versions)
