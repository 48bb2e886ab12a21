"""Retrying a task with other arguments."""

from collections.abc import Mapping

from tasks_app.core import codec, registry
from tasks_app.core.masking import refuse_masks
from tasks_app.core.options import TaskOptions
from tasks_app.engine.tasks.new_tasks import NewTask
from tasks_app.models import TaskRun


def edited_call(run: TaskRun, changes: Mapping[str, object]) -> NewTask:
    """Return the run's call with some arguments changed. Raise InvalidInput if they do not fit its task."""
    refuse_masks(dict(changes))
    task_type, run = registry.require(run.type), run.decrypted()
    kept = task_type.arguments_in({name: value for name, value in run.data.items() if name not in changes})
    options = TaskOptions.from_json(codec.encode(run.options))
    return NewTask(run.type, task_type.encode({**kept, **changes}), options, run.name)
