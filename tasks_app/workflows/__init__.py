"""Workflows: a JSON document in the database that passes through named steps, or through a function.

The life of a run, in reading order:

    definition  `start` stores a message as a new run, and asks `running` for its first step.
    steps       Each step is a task that carries the message. It hands its function a `flow`.
    running     When that task ends, the run advances, waits or ends, in the same transaction.
    undoing     What a run that fails or is cancelled has to undo.
    handle      From the outside: follow a run, send it an event, cancel it, resume it.

Beneath them lie `messages` (their shape) and `storage` (the rows).
`functions` makes a workflow of a plain function, and `as_task` a task of a workflow.
`deploys` checks new code against the runs that are under way.
`jobqueue` is a second face on all of this, with messages and hooks in the place of functions.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tasks_app.exceptions import CallFailed
from tasks_app.workflows.definition import Workflow
from tasks_app.workflows.flow import Flow
from tasks_app.workflows.handle import WorkflowHandle
from tasks_app.workflows.jobqueue import JobQueue
from tasks_app.workflows.running import endings as endings
from tasks_app.workflows.running import router as router
from tasks_app.workflows.steps import Step

if TYPE_CHECKING:
    from tasks_app.workflows.functions.decorator import workflow
    from tasks_app.workflows.functions.flow import AsyncFunctionFlow, FunctionFlow

__all__ = [
    "AsyncFunctionFlow",
    "CallFailed",
    "Flow",
    "FunctionFlow",
    "JobQueue",
    "Step",
    "Workflow",
    "WorkflowHandle",
    "workflow",
]


def __getattr__(name: str) -> Any:
    """The admin imports this package in every web process, and only some projects have such workflows."""
    if name not in ("workflow", "FunctionFlow", "AsyncFunctionFlow"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.functions.decorator"), name)
