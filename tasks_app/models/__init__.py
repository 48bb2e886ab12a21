"""Belfry's tables and their constraints."""

from django.apps import apps

from tasks_app.exceptions import NotSetUp

if not apps.apps_ready:
    raise NotSetUp

from tasks_app.models.actions import LoggedAction, Submission
from tasks_app.models.agents import AgentCursor
from tasks_app.models.batches import TaskBatch
from tasks_app.models.broker import BrokerBinding, BrokerMessage
from tasks_app.models.canvases import CanvasPart, SharedSignatures, TaskCanvas
from tasks_app.models.celery import CeleryResult, Chord, ChordPart, Revocation
from tasks_app.models.counters import ArmedCounter, CounterShare
from tasks_app.models.endings import PendingEnding
from tasks_app.models.gate import AbsorbedCall, DeclaredLimits, FairClock, LimitOverride, RateBucket
from tasks_app.models.job_runs import JobRun, OpenSlot, Ping
from tasks_app.models.jobs import Departure, FollowUp, Job, JobVersion, Tenant
from tasks_app.models.notifications import AlertCounter, Notification, Recipient
from tasks_app.models.periodic import DeclaredRow
from tasks_app.models.runs import RunStatus, TaskRun
from tasks_app.models.services import Beat, Queue, Suspension, Worker
from tasks_app.models.statistics import StatisticsCursor, TypeStatistics
from tasks_app.models.tasks import CancelRequest, FutureTask, RecurrentTask, StartMark, WorkerTask
from tasks_app.models.tokens import ApiToken, IdempotencyKey
from tasks_app.models.workflows import RecordedStep, WorkflowEvent, WorkflowKey, WorkflowRun, WorkflowView

__all__ = [
    "AbsorbedCall",
    "AgentCursor",
    "AlertCounter",
    "ApiToken",
    "ArmedCounter",
    "Beat",
    "BrokerBinding",
    "BrokerMessage",
    "CancelRequest",
    "CanvasPart",
    "CeleryResult",
    "Chord",
    "ChordPart",
    "CounterShare",
    "DeclaredLimits",
    "DeclaredRow",
    "Departure",
    "FairClock",
    "FollowUp",
    "FutureTask",
    "IdempotencyKey",
    "Job",
    "JobRun",
    "JobVersion",
    "LimitOverride",
    "LoggedAction",
    "Notification",
    "OpenSlot",
    "PendingEnding",
    "Ping",
    "Queue",
    "RateBucket",
    "Recipient",
    "RecordedStep",
    "RecurrentTask",
    "Revocation",
    "RunStatus",
    "SharedSignatures",
    "StartMark",
    "StatisticsCursor",
    "Submission",
    "Suspension",
    "TaskBatch",
    "TaskCanvas",
    "TaskRun",
    "Tenant",
    "TypeStatistics",
    "Worker",
    "WorkerTask",
    "WorkflowEvent",
    "WorkflowKey",
    "WorkflowRun",
    "WorkflowView",
]
