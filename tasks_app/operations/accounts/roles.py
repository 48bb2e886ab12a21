"""Three groups to start from, each with all that the one before it may do."""

from django.apps import apps
from django.db import DEFAULT_DB_ALIAS, transaction
from django.db.models import Q

from tasks_app.exceptions import WrongState

_OURS = Q(content_type__app_label="tasks_app")
_PERIODIC = Q(content_type__app_label="django_celery_beat")
_VIEWING = (_OURS | _PERIODIC) & Q(codename__startswith="view_")
_OPERATING = _VIEWING | _OURS & Q(codename__in=["operate", "add_apitoken"])
_WRITING = _OPERATING | _PERIODIC | _OURS & Q(codename__in=["add_job", "change_job", "delete_job"])

ROLES = {"Belfry Viewer": _VIEWING, "Belfry Operator": _OPERATING, "Belfry Author": _WRITING}


def create_groups(using: str = DEFAULT_DB_ALIAS) -> list[str]:
    """Make those that do not exist, and return their names. One that exists is left as its owners made it."""
    if not apps.is_installed("django.contrib.auth"):
        raise WrongState("Groups need 'django.contrib.auth' in INSTALLED_APPS.")
    from django.contrib.auth.models import Group, Permission

    made = []
    with transaction.atomic(using):
        for name, permissions in ROLES.items():
            group, is_new = Group.objects.using(using).get_or_create(name=name)
            if is_new:
                group.permissions.set(Permission.objects.using(using).filter(permissions))
                made.append(name)
    return made


def delete_groups(using: str = DEFAULT_DB_ALIAS) -> None:
    """One that has been given permissions of the project's own stays, since its members need those."""
    from django.contrib.auth.models import Group, Permission

    others = Permission.objects.using(using).exclude(_OURS | _PERIODIC)
    Group.objects.using(using).filter(name__in=ROLES).exclude(permissions__in=others).delete()
