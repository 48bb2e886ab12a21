"""The processes that serve Belfry, as they last reported, and what operators have paused."""

import os
from datetime import timedelta
from typing import Self, TypeVar

from django.db import models
from django.db.models.functions import Now

from tasks_app import conf
from tasks_app.core import registry
from tasks_app.core.notation import time_with_zone
from tasks_app.core.options import DEFAULT_QUEUE, HOST_QUEUE_PREFIX, MAX_LABEL_LENGTH
from tasks_app.models.fields import JSONTextField

S = TypeVar("S", bound="Service")


class ServiceQuerySet(models.QuerySet[S]):
    def alive(self) -> Self:
        return self.filter(last_seen__gte=Now() - timedelta(seconds=conf.LOCK_TIMEOUT.value))


class Service(models.Model):
    id = models.CharField(primary_key=True, max_length=400, help_text="New at every start.")
    host = models.CharField(max_length=255)
    pid = models.IntegerField()
    started_at = models.DateTimeField(db_default=Now())
    last_seen = models.DateTimeField(db_default=Now())

    objects = ServiceQuerySet.as_manager()

    class Meta:
        abstract = True

    def __str__(self) -> str:
        return self.id

    def is_gone(self) -> bool:
        """Whether this machine knows the process to be dead, without waiting for its silence to last."""
        import psutil  # A web process has no other use for it.

        return self.host == conf.host_name() and (self.pid == os.getpid() or not psutil.pid_exists(self.pid))


def _served_with(queue: str) -> str:
    """A `JobQueue`'s urgent and idle queues go with its plain one, unless they are named themselves."""
    plain, _, level = queue.rpartition(".")
    return plain if level in ("high", "low") and registry.lookup(f"jobqueue.{plain}") else queue


class Worker(Service):
    concurrency = models.IntegerField(default=1)
    is_stopping = models.BooleanField(default=False, db_default=False)
    queues = models.JSONField(default=list, help_text="Those that it was told to serve, if any.")
    excluded_queues = models.JSONField(default=list, help_text="Those that it leaves to other workers.")
    celery_queues = models.JSONField(null=True, blank=True, help_text="Those that it consumes at the broker.")
    workflow_code = models.TextField(
        default="", db_default="", help_text="Digests of its @workflow functions."
    )

    def would_take(self, queue: str, *, is_celery_call: bool = False) -> bool:
        """Whether its next claim could get such a task. One that is stopping makes no further claim."""
        return not self.is_stopping and (self.takes_celery_calls if is_celery_call else self.serves)(queue)

    def takes_celery_calls(self, queue: str) -> bool:
        """Without `-Q` it serves almost any queue, but Celery would give it the calls of only some."""
        given = [DEFAULT_QUEUE, *self.queues] if self.celery_queues is None else self.celery_queues
        return self.serves(queue) and queue in given

    def serves(self, queue: str) -> bool:
        for name in queue, _served_with(queue):
            if name in self.excluded_queues:
                return False
            if name in self.queues:
                return True
        is_another_hosts = queue.startswith(HOST_QUEUE_PREFIX) and queue != HOST_QUEUE_PREFIX + self.host
        return not self.queues and not is_another_hosts


class Beat(Service):
    pass


class Queue(models.Model):
    """A queue needs no row to exist. It has one from the first time that it is paused."""

    name = models.CharField(primary_key=True, max_length=MAX_LABEL_LENGTH)
    # The first release knows the column as `paused`, so its workers cannot read the head of a queue.
    paused = models.BooleanField(default=False, db_column="is_paused")

    def __str__(self) -> str:
        return self.name


class Suspension(models.Model):
    """A stretch of time in which no schedule fires. The scheduler is suspended while one is open."""

    began_at = models.DateTimeField(db_default=Now())
    ended_at = models.DateTimeField(null=True, blank=True)
    by = models.CharField(max_length=MAX_LABEL_LENGTH, blank=True)
    exempt_jobs = JSONTextField(null=True, blank=True, help_text="The ids of jobs that fire all the same.")

    def __str__(self) -> str:
        return f"Suspended at {time_with_zone(self.began_at)}"
