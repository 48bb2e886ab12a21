"""The sign of life of a worker or a beat."""

import time
from datetime import datetime, timedelta

from django.db.models.functions import Now

from tasks_app import conf
from tasks_app.engine.database import db
from tasks_app.models.services import Service
from tasks_app.models.tasks import RUNNING, WorkerTask

FORGET_AFTER = timedelta(hours=1)


class Heartbeat:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._due = 0.0
        self._last: datetime | None = None
        self._unbroken_since: datetime | None = None

    @property
    def has_begun(self) -> bool:
        return self._last is not None

    @property
    def seconds_until_due(self) -> float:
        return max(self._due - time.monotonic(), 0)

    def beat_if_due(self) -> None:
        if not self.seconds_until_due:
            self.beat()

    def beat(self) -> None:
        service, timeout = self._service, conf.LOCK_TIMEOUT.value
        rows = type(service).objects
        if not rows.filter(pk=service.pk).update(last_seen=Now()):
            # A worker's row tells how it ended, for as long as tasks wait to be rescued from it.
            holding = WorkerTask.objects.filter(RUNNING, worker__isnull=False).values("worker")
            rows.filter(last_seen__lt=Now() - FORGET_AFTER).exclude(pk__in=holding).delete()
            rows.bulk_create([service], ignore_conflicts=True)
        # By the database's clock, which also shows a gap that this machine slept through.
        now = db.now()
        if self._last is None or (now - self._last).total_seconds() > timeout / 2:
            self._unbroken_since = now
        self._last = now
        self._due = time.monotonic() + timeout / 6

    @property
    def may_rescue_others(self) -> bool:
        """After an outage every worker looks silent, so each first gives the rest a timeout to report."""
        if self._last is None or self._unbroken_since is None:
            return False
        timeout = conf.LOCK_TIMEOUT.value
        # Only `beat` notices a gap, on its own thread. Just after an outage, upkeep's rounds may get here
        # first, and would rescue the tasks of workers that have had no chance to report yet.
        is_overdue = time.monotonic() > self._due + timeout / 6
        return not is_overdue and (self._last - self._unbroken_since).total_seconds() >= timeout

    def sign_off(self) -> None:
        type(self._service).objects.filter(pk=self._service.pk).delete()
