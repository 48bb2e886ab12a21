"""The kinds of step. Each is a task type of its own, so a step runs, retries and ends like any task.

`Pause` and `Resume` change other jobs, so they are in `defining.switches`.
"""

from tasks_app.jobs.steps.agent import GenericAgent
from tasks_app.jobs.steps.base import Call, Step, StepFailed
from tasks_app.jobs.steps.nats import NatsPublish
from tasks_app.jobs.steps.programs import Command, Shell
from tasks_app.jobs.steps.sql import SQL

__all__ = [
    "SQL",
    "Call",
    "Command",
    "GenericAgent",
    "NatsPublish",
    "Shell",
    "Step",
    "StepFailed",
]
