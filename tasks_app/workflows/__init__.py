"""Workflows: a JSON document in the database that passes through named steps.

A `workflow` is declared from `steps`, and followed through a `handle`; `jobqueue` is the same machinery as
messages and hooks. Both send `messages` as tasks, whose endings `progress` turns into the next task and a
write to the `store`. What cannot be decided on the spot goes to the `router`.
"""

from tasks_app.workflows import router as router
from tasks_app.workflows.flow import Flow
from tasks_app.workflows.handle import WorkflowHandle
from tasks_app.workflows.jobqueue import JobQueue
from tasks_app.workflows.steps import Step
from tasks_app.workflows.workflow import Workflow

__all__ = ["Flow", "JobQueue", "Step", "Workflow", "WorkflowHandle"]
