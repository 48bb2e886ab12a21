"""Who may see, do and write what."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any, TypeAlias, TypeVar

from django.apps import apps
from django.contrib.auth import get_user_model
from django.db.models import Model, Q, QuerySet

from tasks_app import conf
from tasks_app.core import codec, registry
from tasks_app.exceptions import InvalidInput
from tasks_app.jobs.steps.base import is_privileged, kinds
from tasks_app.models import ApiToken, Job, JobRun, Notification, TaskCanvas, TaskRun
from tasks_app.models.jobs import ALL_TENANTS, has_had_tenants, tenants_of
from tasks_app.operations.wording import stored_steps

User: TypeAlias = Any  # Of the project's own user model.
Rows = TypeVar("Rows", bound=QuerySet[Any])

# The lookup that leads from a row to its tenant.
TENANT_LOOKUPS: dict[type[Model], str] = {Job: "tenant", JobRun: "job__tenant", Notification: "tenant"}

OPERATE = "tasks_app.operate"
USE_CONTROL_API = "tasks_app.use_control_api"
READ_CONTROL_API = "tasks_app.read_control_api"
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


def tenants(user: User) -> list[int] | None:
    """The tenants that the user is confined to, or None for an operator. Cached, as permissions are."""
    if not hasattr(user, "belfry_confined_to"):
        user.belfry_confined_to = tenants_of(user)
    confined_to: list[int] | None = user.belfry_confined_to
    return confined_to


def is_operator(user: User) -> bool:
    return tenants(user) is None


def may(user: User, permission: str) -> bool:
    return bool(user.has_perm(permission))


def admits(user: User, model: type[Model]) -> bool:
    """Rows that belong to no tenant and no account are for operators, whatever permissions others hold."""
    return model in TENANT_LOOKUPS or model is ApiToken or is_operator(user)


def may_view(user: User, model: type[Model]) -> bool:
    """As in Django's admin, whoever may change a row may view it."""
    model = TaskRun if model is TaskCanvas else model
    names = (f"{model._meta.app_label}.{verb}_{model._meta.model_name}" for verb in ("view", "change"))
    return admits(user, model) and any(may(user, name) for name in names)


def visible(user: User, rows: Rows) -> Rows:
    """Those of the rows that are the user's to see, if it has the permission to view their kind."""
    if rows.model is ApiToken:  # A token acts as its user.
        return rows if is_superuser(user) else rows.filter(user=user.pk)
    if is_operator(user):
        return rows
    lookup = TENANT_LOOKUPS.get(rows.model)
    return rows.filter(**{f"{lookup}__in": tenants(user)}) if lookup else rows.none()


def shut_out_by_a_tenant(most: int = 50) -> list[User]:
    """The accounts that are operators only for as long as there is no tenant."""
    if not apps.is_installed("django.contrib.auth"):
        return []
    from django.contrib.auth.models import Permission, PermissionsMixin

    users = get_user_model()
    if has_had_tenants() or not issubclass(users, PermissionsMixin):
        return []
    ours = Permission.objects.filter(content_type__app_label="tasks_app")
    all_tenants = ours.filter(codename=ALL_TENANTS.partition(".")[2])
    permitted = users._default_manager.filter(Q(user_permissions__in=ours) | Q(groups__permissions__in=ours))
    others = permitted.exclude(user_permissions__in=all_tenants).exclude(groups__permissions__in=all_tenants)
    return [user for user in others.exclude(is_superuser=True).distinct()[:most] if user.is_active]


def is_superuser(user: User) -> bool:
    return bool(getattr(user, "is_superuser", False))


def may_monitor(user: User) -> bool:
    """Health and metrics name the jobs and queues of every tenant."""
    return may(user, "tasks_app.view_job") and is_operator(user)


def may_read_log(user: User) -> bool:
    return is_operator(user) and may(user, "admin.view_logentry")


def may_write(user: User, task_types: Iterable[str]) -> bool:
    """Whether the user may decide what steps of these types are given to do."""
    return not any(objection(user, task_type) for task_type in task_types)


def may_enqueue(user: User, task_type: str) -> bool:
    """Outside a job, no tenant confines a step."""
    return may_write(user, [task_type]) and (task_type not in kinds or may(user, WRITE_PRIVILEGED))


def objection(user: User, task_type: str) -> str | None:
    """Why the user may not write a step of this type."""
    if may(user, WRITE_PRIVILEGED):
        return None
    if _is_guarded(task_type):
        return NOT_PRIVILEGED
    if is_operator(user) or _is_open_to_tenants(task_type):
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


def suggested_types(user: User) -> list[str]:
    """The task types to suggest in a form. The kinds of step have forms of their own."""
    plain = (name for name in registry.names() if not (name in kinds or _is_guarded(name)))
    return [name for name in plain if may_write(user, [name])]


def may_set(user: User, option: str) -> bool:
    """With a queue, a priority, a timeout or a limit of its choice, one tenant could crowd out the rest."""
    return is_operator(user) or may(user, WRITE_PRIVILEGED) or option in TENANT_OPTIONS.value


def may_set_urls(user: User) -> bool:
    """A worker requests them from inside the network."""
    return is_operator(user) and may(user, WRITE_PRIVILEGED)


def reserved(user: User, options: object) -> codec.Object:
    """Those of the stored options that the user may not change."""
    stored = options if isinstance(options, dict) else {}
    return {name: value for name, value in stored.items() if not may_set(user, name)}


def check_definition(user: User, steps: object, options: object, job: Job | None) -> None:
    """Refuse stored steps and options that the user may not write. What an operator gave the job may stay."""
    granted = [
        (step["type"], reserved(user, step.get("options"))) for step in stored_steps(job and job.steps)
    ]
    if reserved(user, options) != reserved(user, job and job.options):
        raise InvalidInput(NOT_FOR_TENANTS)
    for step in stored_steps(steps):
        if reason := objection(user, step["type"]):
            raise InvalidInput(reason)
        if wanted := reserved(user, step.get("options")):
            if (step["type"], wanted) not in granted:
                raise InvalidInput(NOT_FOR_TENANTS)
            granted.remove((step["type"], wanted))
