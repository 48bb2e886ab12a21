"""Noting who leaves a tenant, whether through the admin or the project's code. `tenants_of` reads it."""

from collections.abc import Iterable
from typing import Any

from django.db.models.signals import m2m_changed, pre_delete

from tasks_app.core.accounts import exist as accounts_exist
from tasks_app.models import Departure, Tenant
from tasks_app.models.jobs import ALL_TENANTS


def _members_changed(instance: Any, action: str, pk_set: set[Any] | None, using: str, **_: Any) -> None:
    if action not in ("pre_remove", "pre_clear"):
        return
    is_tenant = isinstance(instance, Tenant)
    others = (instance.members if is_tenant else instance.belfry_tenants).using(using)
    leaving = others if pk_set is None else others.filter(pk__in=pk_set)
    if is_tenant:
        _note(leaving, using)
    elif leaving.exists():
        _note([instance], using)


def _tenant_deleted(instance: Tenant, using: str, **_: Any) -> None:
    _note(instance.members.using(using), using)
    Departure.objects.using(using).get_or_create(account=Departure.ANYBODY)


def _note(accounts: Iterable[Any], using: str) -> None:
    """The permission did nothing for a member. It is taken away, so that only a new grant can wake it."""
    app, _, codename = ALL_TENANTS.partition(".")
    for account in accounts:
        Departure.objects.using(using).get_or_create(account=str(account.pk))
        if own := getattr(account, "user_permissions", None):
            own.remove(*own.filter(content_type__app_label=app, codename=codename))


if accounts_exist():
    m2m_changed.connect(_members_changed, sender=Tenant.members.through)
    pre_delete.connect(_tenant_deleted, sender=Tenant)
