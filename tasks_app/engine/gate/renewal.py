"""Giving waiting tasks the limits that the code declares now."""

from collections.abc import Sequence

import msgspec

from tasks_app.core import codec, encryption, registry
from tasks_app.core.limits import key_value
from tasks_app.core.options import TaskOptions
from tasks_app.engine.database import bulk, db
from tasks_app.engine.database.dialects import TASKS
from tasks_app.engine.gate.declarations import needs_arguments
from tasks_app.engine.gate.rules import DueTask
from tasks_app.engine.tasks import keys
from tasks_app.models import WorkerTask

PAYLOADS_AT_A_TIME = 100


def renew(tasks: Sequence[tuple[DueTask, TaskOptions, TaskOptions]]) -> None:
    """Change tasks, whose rows the caller has locked, from their stored options to the `renewed` ones."""
    rows = []
    for start in range(0, len(tasks), PAYLOADS_AT_A_TIME):
        some = tasks[start : start + PAYLOADS_AT_A_TIME]
        ids = [task.id for task, stored, options in some if needs_arguments(task.type, stored, options)]
        reading_data = f"SELECT id, data FROM {TASKS} WHERE id {db.among(ids)}"
        payloads: dict[int, str] = dict(db.query(reading_data)) if ids else {}
        for task, stored, options in some:
            try:
                task.keys = _renewed_keys(task.type, task.keys, stored, options, payloads.get(task.id))
            except Exception:  # Its arguments do not make the new key. Its old limits are better than none.
                options = msgspec.structs.replace(stored, inherited=())
            task.options = options.to_json()
            rows.append(
                {
                    "id": task.id,
                    "options": task.options,
                    "keys": task.keys,
                    "max_running": options.running_limit,
                }
            )
    bulk.update_rows(WorkerTask, rows)


def _renewed_keys(
    task_type: str, stored_keys: str | None, stored: TaskOptions, options: TaskOptions, data: str | None
) -> str | None:
    numbers = keys.decode(stored_keys or "[]")
    earlier = dict(zip(keys.named(task_type, stored), numbers, strict=False))
    data = encryption.decrypt(data) if options.encrypt else data
    arguments = registry.require(task_type).key_arguments(codec.decode(data)) if data else {}
    of_limits = [
        earlier.get((name, key)) or db.digest(name, key_value(key, arguments) if key else None)
        for name, key in keys.named(task_type, options)
    ]
    numbers[: len(stored.limits)] = of_limits  # Those of `ordered` and `unique` follow, and stay.
    return keys.encode(numbers) if numbers else None
