"""Who may see, do and write what in the admin."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

from django.http import HttpRequest

from tasks_app import conf
from tasks_app.admin.diagnosis import stored_steps
from tasks_app.core import registry
from tasks_app.exceptions import InvalidInput
from tasks_app.jobs.steps.base import is_privileged, kinds
from tasks_app.models import Job
from tasks_app.models.jobs import tenants_of

OPERATE = "tasks_app.operate"
WRITE_PRIVILEGED = "tasks_app.write_privileged_steps"
NOT_PRIVILEGED = (
    "Shell, SQL, command and generic agent steps, and Belfry's own tasks, take a further permission."
)
NOT_FOR_TENANTS = "That would change an option, such as a queue or a priority, that only an operator may set."
MACHINERY = ("belfry.", "jobqueue.", "workflow.")
# These keep to the tenant of the job that they are a step of.
TENANT_SAFE = ("belfry.pause", "belfry.resume", "belfry.nats")

TENANT_OPTIONS: conf.Setting[list[str]] = conf.Setting(
    "SCHEDULER_TENANT_OPTIONS", list[str], ["attempts", "backoff", "expires"]
)
TENANT_TASK_TYPES: conf.Setting[list[str]] = conf.Setting("SCHEDULER_TENANT_TASK_TYPES", list[str], [])


def tenants(request: HttpRequest) -> list[int] | None:
    """The tenants that the user is confined to, or None for an operator. Asked once for each request."""
    known = vars(request)
    if "belfry_tenants" not in known:
        known["belfry_tenants"] = tenants_of(request.user)
    confined_to: list[int] | None = known["belfry_tenants"]
    return confined_to


def is_operator(request: HttpRequest) -> bool:
    return tenants(request) is None


def may(request: HttpRequest, permission: str) -> bool:
    user: Any = request.user
    return bool(user.has_perm(permission))


def may_write(request: HttpRequest, task_types: Iterable[str]) -> bool:
    """Whether the user may decide what steps of these types are given to do."""
    return not any(objection(request, task_type) for task_type in task_types)


def may_enqueue(request: HttpRequest, task_type: str) -> bool:
    """Outside a job, no tenant confines a step."""
    return may_write(request, [task_type]) and (task_type not in kinds or may(request, WRITE_PRIVILEGED))


def objection(request: HttpRequest, task_type: str) -> str | None:
    """Why the user may not write a step of this type."""
    if may(request, WRITE_PRIVILEGED):
        return None
    if _is_guarded(task_type):
        return NOT_PRIVILEGED
    if is_operator(request) or _is_open_to_tenants(task_type):
        return None
    return (
        f"The task type {task_type!r} is not open to tenants. {TENANT_TASK_TYPES.name} lists those that are."
    )


def _is_open_to_tenants(task_type: str) -> bool:
    """A project's tasks act on whatever their arguments name, whichever tenant that belongs to."""
    return any(fnmatchcase(task_type, pattern) for pattern in (*TENANT_SAFE, *TENANT_TASK_TYPES.value))


def _is_guarded(task_type: str) -> bool:
    """Belfry's own machinery trusts its arguments, and would pass them on to any task or tenant."""
    return is_privileged(task_type) or (task_type.startswith(MACHINERY) and task_type not in kinds)


def suggested_types(request: HttpRequest) -> list[str]:
    """The task types to suggest in a form. The kinds of step have forms of their own."""
    plain = (name for name in registry.names() if not (name in kinds or _is_guarded(name)))
    return [name for name in plain if may_write(request, [name])]


def may_set(request: HttpRequest, option: str) -> bool:
    """With a queue, a priority, a timeout or a limit of its choice, one tenant could crowd out the rest."""
    return is_operator(request) or may(request, WRITE_PRIVILEGED) or option in TENANT_OPTIONS.value


def reserved(request: HttpRequest, options: object) -> dict[str, Any]:
    """Those of the stored options that the user may not change."""
    stored = options if isinstance(options, dict) else {}
    return {name: value for name, value in stored.items() if not may_set(request, name)}


def check_definition(request: HttpRequest, steps: object, options: object, job: Job | None) -> None:
    """Refuse stored steps and options that the user may not write. What an operator gave the job may stay."""
    granted = [
        (step["type"], reserved(request, step.get("options"))) for step in stored_steps(job and job.steps)
    ]
    if reserved(request, options) != reserved(request, job and job.options):
        raise InvalidInput(NOT_FOR_TENANTS)
    for step in stored_steps(steps):
        if reason := objection(request, step["type"]):
            raise InvalidInput(reason)
        if wanted := reserved(request, step.get("options")):
            if (step["type"], wanted) not in granted:
                raise InvalidInput(NOT_FOR_TENANTS)
            granted.remove((step["type"], wanted))
