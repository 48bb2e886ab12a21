"""The beat scheduler. It keeps no schedule in memory, so any number of beats can run, with no leader."""

import gc
import logging
import os
import secrets
import time
from functools import cached_property
from typing import Any

from celery import beat

from tasks_app import conf
from tasks_app.celery.periodic import declared, entries, rows
from tasks_app.celery.periodic.bookmarks import Watcher
from tasks_app.core import registry
from tasks_app.engine import recurrence
from tasks_app.engine.heartbeat import Heartbeat
from tasks_app.jobs.scheduling import service
from tasks_app.models import Beat
from tasks_app.worker.duty_threads import run_and_log_errors

# How soon a beat notices a schedule that is due earlier than any it knew of.
LOOK_SECONDS = 0.5
PAUSE_WHEN_CONTENDED = 0.05
REVIEW_SECONDS = 5.0
ENTRIES_SECONDS = 2.5

logger = logging.getLogger("belfry")


class Scheduler(beat.Scheduler):
    """Fires jobs, the beat schedule and, where django-celery-beat is installed, its periodic tasks."""

    _signed_on = _is_ticking = _is_closed = False

    def setup_schedule(self) -> None:
        registry.discover()
        self._reviewed_id = 0
        self._next_review = self._next_look_at_entries = time.monotonic()
        self._periodic_tasks = Watcher()

    @cached_property
    def _beat(self) -> Beat:
        host = conf.host_name()
        return Beat(id=f"beat@{host}/{secrets.token_hex(4)}", host=host, pid=os.getpid())

    @cached_property
    def _heartbeat(self) -> Heartbeat:
        return Heartbeat(self._beat)

    def tick(self, *_: Any, **__: Any) -> float:
        """Fire what is due, and return the seconds until the next tick. No failure ends the beat."""
        if self._is_closed:  # The signal handler's own SystemExit can land in code that swallows it.
            raise SystemExit
        self._is_ticking = True
        try:
            wait = run_and_log_errors(self._tick)
        finally:
            self._is_ticking = False
        return 2 * LOOK_SECONDS if wait is None else wait

    def _tick(self) -> float:
        if not self._signed_on:
            self._declare()
            service.sign_on(self._beat, self._heartbeat)
            self._signed_on = True
            # A burst of jobs sets off full collections, which need not walk through Django and Celery.
            gc.collect()
            gc.freeze()
        self._heartbeat.beat_if_due()
        service.contained(self._follow_schedules)
        wait = recurrence.seconds_until_due()
        # The review makes way for a slot that is near, but on a busy schedule not for ever.
        slot_is_near = wait is not None and wait < LOOK_SECONDS
        if time.monotonic() >= self._next_review + (REVIEW_SECONDS if slot_is_near else 0):
            self._next_review = time.monotonic() + REVIEW_SECONDS
            self._reviewed_id = service.review(self._reviewed_id)
            return 0
        if wait is not None and wait <= 0:
            return 0 if recurrence.fire_due() else PAUSE_WHEN_CONTENDED
        if self._periodic_tasks.is_behind:
            return 0
        return LOOK_SECONDS if wait is None else min(wait, LOOK_SECONDS)

    def _declare(self) -> None:
        service.declare()

    def _follow_schedules(self) -> None:
        if time.monotonic() >= self._next_look_at_entries:
            self._next_look_at_entries = time.monotonic() + ENTRIES_SECONDS
            entries.review()
        if rows.are_installed():
            self._periodic_tasks.keep_up()

    def sync(self) -> None:
        """There is nothing to save: each firing is stored by the transaction that makes it."""

    def close(self) -> None:
        # Celery calls this from its signal handler, perhaps in the middle of a statement, and then again.
        self._is_closed = True
        if self._signed_on and not self._is_ticking:
            run_and_log_errors(self._heartbeat.sign_off)

    @property
    def info(self) -> str:
        return "    . slots -> claimed in the database, so further beats are safe"


class JobScheduler(Scheduler):
    """Fires only jobs, so that it can run beside a beat of the project's own, which fires the rest."""

    def _declare(self) -> None:
        declared.leave_to_another_beat()
        for declarer in service.declarers:
            if declarer is not declared.store_beat_schedule:
                service.contained(declarer)

    def _follow_schedules(self) -> None:
        pass
