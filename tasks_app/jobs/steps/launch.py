"""The task that carries out a step of a run."""

from collections.abc import Sequence
from datetime import datetime
from functools import lru_cache

from msgspec.structs import replace

from tasks_app.core import codec, registry, retries
from tasks_app.core.masking import PARAMS_HEADER
from tasks_app.core.names import is_function
from tasks_app.core.options import DEFAULT_QUEUE, KEY_OPTIONS, TaskOptions
from tasks_app.engine.database.dialects import as_json
from tasks_app.engine.enqueueing import drafts
from tasks_app.engine.tasks.claimed import SLOT_HEADER
from tasks_app.engine.tasks.new_tasks import NewTask, Owner, encrypted_now, with_keys
from tasks_app.exceptions import InvalidInput, MissingKey
from tasks_app.jobs.steps.base import ChosenOptions, StoredStep
from tasks_app.models.jobs import JOB


def task_for(
    job_name: str, steps: Sequence[StoredStep], job_options: ChosenOptions, number: int, tenant_id: int | None
) -> NewTask:
    """A step's options come before the job's, and those before the ones that its task was declared with."""
    try:
        step = steps[number]
        task_type, chosen = step["type"], {**job_options, **step["options"]}
        given = {"job": job_name, "tenant": tenant_id, "options": chosen}
        task = _task(task_type, data := as_json(step["data"]), given)
    except MissingKey:
        # A worker that has the key completes it. Until then it shows no more than the job's definition does.
        options = TaskOptions().replace(queue=chosen.get("queue", DEFAULT_QUEUE))
        return NewTask(task_type, data, options, job_name, headers={drafts.HEADER: given})
    except (LookupError, TypeError, AttributeError) as error:
        raise InvalidInput(f"The job's steps are damaged: {error!r:.200}") from None
    return task if registry.lookup(task_type) else replace(task, headers={drafts.HEADER: given})


def _task(task_type: str, data: str, given: codec.Object) -> NewTask:
    chosen, known = {**given["options"]}, registry.lookup(task_type)
    name = chosen.pop("name", None)
    options = _options(known, as_json(known.route(data, chosen) if known and known.has_router else chosen))
    # A name narrows a limit, which must go on counting every task of the type.
    if name is None and not options.running_limit:
        name = given["job"]
    if given["tenant"] and not options.fair and "fair" not in chosen:
        options = replace(options, fair=f"tenant {given['tenant']}")
    return encrypted_now(with_keys(NewTask(task_type, data, options, name)))


drafts.makers[JOB] = _task


def for_run(task: NewTask, owner: Owner, slot: datetime, zone: str, params: codec.Object) -> NewTask:
    if (draft := task.headers.get(drafts.HEADER)) and "queue" not in draft["options"]:
        task = replace(task, options=task.options.replace(queue=drafts.queue()))
    headers = task.headers | slot_headers(slot, zone) | ({PARAMS_HEADER: params} if params else {})
    return replace(task, owner=owner, headers=headers)


def slot_headers(slot: datetime, zone: str) -> codec.Object:
    return {SLOT_HEADER: f"{slot.isoformat()} {zone}"}


def check_keys(steps: Sequence[StoredStep], job_options: ChosenOptions) -> None:
    """Refuse a job with a key or a pause that could not be worked out when its step is due."""
    for number, step in enumerate(steps):
        chosen = {**job_options, **step["options"]}
        if retries.names_a_function(chosen.get("backoff")):
            raise InvalidInput("A job is stored, so its backoff is a duration. Give a function to @task.")
        if not chosen.keys() & KEY_OPTIONS:
            continue
        own = TaskOptions().replace(**{name: chosen[name] for name in chosen.keys() & KEY_OPTIONS})
        if any(map(is_function, own.named_keys)):
            raise InvalidInput("A job is stored, so its keys are format strings. Give a function to @task.")
        registry.require(step["type"]).check_keys(task_for("", steps, job_options, number, None).options)


@lru_cache(maxsize=1024)
def _options(known: registry.TaskType | None, chosen: str) -> TaskOptions:
    declared = known.options if known else TaskOptions()
    usual = declared if known and known.is_safe_to_repeat else declared.replace(on_crash="fail")
    return usual.replace(**codec.decode(chosen))
