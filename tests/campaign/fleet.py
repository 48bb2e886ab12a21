"""The workers and beats of a campaign. Like a service manager, it replaces those that have ended."""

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


class Fleet:
    def __init__(self, cluster, workers=WORKERS, beats=BEATS, proxy=None):
        """The last worker and the last beat reach PostgreSQL through the proxy."""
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
        if not self.proxy or place < WORKERS - 1:
            return ENVIRONMENT
        return ENVIRONMENT | {"DATABASE_URL": self.proxy.in_front_of(self.cluster.postgres.url)}
