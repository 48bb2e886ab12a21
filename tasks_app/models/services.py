"""The processes that serve Belfry, as they last reported, and what operators have paused."""

import os
import socket
from datetime import UTC, datetime, timedelta
from typing import Self, TypeVar

import psutil
from django.db import models
from django.db.models.functions import Now

from tasks_app import conf
from tasks_app.core.options import HOST_QUEUE_PREFIX, MAX_LABEL_LENGTH

S = TypeVar("S", bound="Service")

LONG_AGO = datetime(2000, 1, 1, tzinfo=UTC)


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
        return self.host == socket.gethostname() and (
            self.pid == os.getpid() or not psutil.pid_exists(self.pid)
        )


class Worker(Service):
    concurrency = models.IntegerField(default=1)
    queues = models.JSONField(default=list, help_text="Those that it was told to serve, if any.")
    excluded_queues = models.JSONField(default=list, help_text="Those that it leaves to other workers.")

    def serves(self, queue: str) -> bool:
        # A workflow's urgent and idle queues go with the plain one, unless they are named themselves.
        for name in queue, queue.removesuffix(".high").removesuffix(".low"):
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
    paused = models.BooleanField(default=False)

    def __str__(self) -> str:
        return self.name


class Pace(models.Model):
    """When the next task of a type with a rate limit may start, and when the last one in line is due."""

    type = models.CharField(primary_key=True, max_length=MAX_LABEL_LENGTH)
    next_start = models.DateTimeField(default=LONG_AGO)
    end_of_line = models.DateTimeField(default=LONG_AGO)

    def __str__(self) -> str:
        return self.type


class Suspension(models.Model):
    """A stretch of time in which no schedule fires. The scheduler is suspended while one is open."""

    began_at = models.DateTimeField(db_default=Now())
    ended_at = models.DateTimeField(null=True, blank=True)
    by = models.CharField(max_length=MAX_LABEL_LENGTH, blank=True)

    def __str__(self) -> str:
        return f"Suspended at {self.began_at}"
