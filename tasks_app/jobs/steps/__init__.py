"""The kinds of step. Each is a task type of its own, so a step runs, retries and ends like any task."""

from tasks_app.jobs.steps.base import Call, Step, StepFailed
from tasks_app.jobs.steps.programs import Command, Shell

__all__ = ["Call", "Command", "Shell", "Step", "StepFailed"]
