"""The workers and beats of a campaign. Like a service manager, it replaces those that have ended."""

from tests.campaign.database import FEW_RIGHTS, OWNER
from tests.sample.campaign_project import WITH_RECEIVERS
from tests.sample.campaign_versions import OLD_CODE

LOCK_TIMEOUT = 4
POOL_PROCESSES = 2
WORKERS = BEATS = 3
WRONG_CLOCK_HOURS = 3
ENVIRONMENT = {
    "SCHEDULER_LOCK_TIMEOUT": LOCK_TIMEOUT,
    "SCHEDULER_STOP_GRACE": 1,
    "SCHEDULER_MAILS_PER_RECIPIENT_PER_HOUR": 1_000_000,
    "SCHEDULER_JOB_FAILURE_EMAIL_TO": "operators@example.com",
}
# What an earlier version of the project has: older code, and no key yet.
BEHIND = {OLD_CODE: 1, "SCHEDULER_ENCRYPTION_KEYS": None}


class Fleet:
    def __init__(self, cluster, workers=WORKERS, beats=BEATS, proxy=None, database=None):
        """The first worker and the first beat own the tables, and the others have few rights.

        The second of each has an earlier version of the project, and the last goes through the proxy.
        """
        self.database = database
        self.cluster = cluster
        self.proxy = proxy
        self.workers = [None] * workers
        self.beats = [None] * beats
        self.ended = []
        self.told_to_end = set()
        self.replace_the_dead()

    def replace_the_dead(self):
        for group, start in [(self.workers, self._worker), (self.beats, self._beat)]:
            for place, process in enumerate(group):
                if process is None or not process.running:
                    self.ended += [process] if process else []
                    group[place] = start(place)

    def _worker(self, place):
        # SQLite has no clock but that of the process that asks, so a wrong one would be a wrong database.
        skewed = place == 1 and self.cluster.postgres
        environment = self._environment(place) | ({"WRONG_CLOCK_HOURS": WRONG_CLOCK_HOURS} if skewed else {})
        return self.cluster.worker(POOL_PROCESSES, f"default,roll-call.{place}", env=environment, wait=False)

    def _beat(self, place):
        return self.cluster.beat(self._environment(place), wait=False)

    def _environment(self, place):
        environment = ENVIRONMENT | (BEHIND if place == 1 else {WITH_RECEIVERS: 1})
        if not self.database:
            return environment
        url = self.database.url_for(FEW_RIGHTS if place else OWNER)
        return environment | {"DATABASE_URL": self.proxy.in_front_of(url) if place == WORKERS - 1 else url}
