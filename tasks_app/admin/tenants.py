"""Tenants and their members, which only operators may see and change."""

from typing import Any

from django import forms
from django.contrib import admin
from django.contrib.auth import get_user_model
from django.core.exceptions import ValidationError
from django.http import HttpRequest
from django.utils.html import format_html

from tasks_app.admin.lists import BoundedList
from tasks_app.models import Job, JobRun, Tenant
from tasks_app.models.jobs import ALL_TENANTS
from tasks_app.operations.accounts import access
from tasks_app.templatetags.belfry_admin import list_url

MEMBERS_HELP = "One account on each line. Each sees only the jobs, runs and notifications of its tenants."


class Usernames(forms.CharField):
    """Accounts by name. That needs neither a list of every user nor an admin for the user model."""

    widget = forms.Textarea(attrs={"rows": 6})

    def prepare_value(self, value: Any) -> Any:
        return "\n".join(user.get_username() for user in value) if isinstance(value, list) else value

    def has_changed(self, initial: Any, data: Any) -> bool:
        return _lines(self.prepare_value(initial)) != _lines(data)

    def clean(self, value: Any) -> list[Any]:
        names, users = _lines(super().clean(value)), get_user_model()
        found = list(users._default_manager.filter(**{f"{users.USERNAME_FIELD}__in": names}))
        if unknown := names - {str(user.get_username()) for user in found}:
            raise ValidationError(f"There is no account {min(unknown)!r}.")
        return found


def _lines(text: str | None) -> set[str]:
    return {line.strip() for line in (text or "").splitlines()} - {""}


class TenantForm(forms.ModelForm):  # type: ignore[type-arg]
    understood = forms.BooleanField(required=False, label="Add it all the same")

    def clean(self) -> None:
        super().clean()
        members = self.cleaned_data.get("members", [])
        names = [user.get_username() for user in access.shut_out_by_a_tenant() if user not in members]
        if names and not self.cleaned_data["understood"]:
            raise ValidationError(
                f"With the first tenant, these accounts will see nothing here: {', '.join(names)}. "
                "To keep them as operators, first give them the permission "
                "“Can access system jobs, tasks and every tenant”."
            )


class TenantAdmin(BoundedList):
    form = TenantForm
    actions = None
    empty_text = (
        "There are no tenants. A tenant confines its members to its own jobs, runs and notifications."
    )
    list_display = ["name", "jobs"]
    ordering = ["name"]
    search_fields = ["name"]

    def get_fields(self, request: HttpRequest, obj: Tenant | None = None) -> list[Any]:
        is_warned = request.method == "POST" and access.shut_out_by_a_tenant()
        return ["name", "members", *(["understood"] if is_warned else [])]

    def formfield_for_dbfield(self, db_field: Any, request: HttpRequest, **kwargs: Any) -> Any:
        if db_field.name == "members":
            return Usernames(required=False, help_text=MEMBERS_HELP)
        return super().formfield_for_dbfield(db_field, request, **kwargs)

    @admin.display
    def jobs(self, tenant: Tenant) -> str:
        return format_html('<a href="{}">Show its jobs</a>', list_url("job", tenant=tenant.name))

    def get_deleted_objects(self, objs: Any, request: HttpRequest) -> Any:
        """Name a few of the jobs that keep a tenant from being deleted, where Django would list them all."""
        in_the_way = [
            f"Job: {job}" for job in Job.objects.filter(tenant__in=objs).select_related("tenant")[:10]
        ]
        # Its further steps would run as those of a system job.
        under_way = JobRun.objects.unfinished().filter(job__tenant__in=objs, job__deleted_at__isnull=False)
        in_the_way += [f"Run that is not over: {run}" for run in under_way[:10]]
        members = get_user_model()._default_manager.filter(belfry_tenants__in=objs)[:10]
        in_the_way += [f"Member: {user.get_username()}" for user in members]
        return [str(tenant) for tenant in objs], {}, set(), in_the_way

    def delete_model(self, request: HttpRequest, obj: Tenant) -> None:
        """Its notifications and the history of its deleted jobs stay, for operators."""
        Job.with_deleted.filter(tenant=obj, deleted_at__isnull=False).update(tenant=None)
        super().delete_model(request, obj)

    def has_add_permission(self, request: HttpRequest) -> bool:
        """Whoever adds the first tenant must still be an operator afterwards."""
        return access.may(request.user, ALL_TENANTS) and super().has_add_permission(request)
