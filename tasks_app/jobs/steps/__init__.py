"""The kinds of step. Each is a task type of its own, so a step runs, retries and ends like any task."""

from tasks_app.jobs.steps.base import Call, Step

__all__ = ["Call", "Step"]
