"""API tokens. A token acts as its user, so only a superuser sees or makes those of others."""

from typing import Any

from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse

from tasks_app.admin.access import may
from tasks_app.admin.base import BelfryAdmin, operation
from tasks_app.exceptions import WrongState
from tasks_app.models import ApiToken


def _is_superuser(request: HttpRequest) -> bool:
    return bool(getattr(request.user, "is_superuser", False))


@admin.register(ApiToken)
class ApiTokenAdmin(BelfryAdmin):
    list_display = ("name", "hint", "user", "is_valid", "created_at", "last_used_at")
    list_select_related = ("user",)
    ordering = ("-id",)
    actions = ("revoke",)
    raw_id_fields = ("user",)
    empty_text = "No tokens yet. One stands in for a password at the control API, /healthz and /metrics."

    @admin.display(description="Valid", boolean=True)
    def is_valid(self, token: ApiToken) -> bool:
        return token.revoked_at is None

    @operation("Revoke", done="Revoked", confirm=True, permission="revoke")
    def revoke(self, request: HttpRequest, token: ApiToken) -> None:
        if not ApiToken.objects.filter(pk=token.pk).revoke():
            raise WrongState(f"“{token}” is revoked already.")

    def admits(self, request: HttpRequest) -> bool:
        return True

    def get_queryset(self, request: HttpRequest) -> QuerySet[ApiToken]:
        tokens = ApiToken.objects.order_by("-id")
        return tokens if _is_superuser(request) else tokens.filter(user=request.user.pk)

    def has_add_permission(self, request: HttpRequest) -> bool:
        return may(request, "tasks_app.add_apitoken")

    def has_revoke_permission(self, request: HttpRequest) -> bool:
        return self.has_view_permission(request)

    def get_fields(self, request: HttpRequest, obj: ApiToken | None = None) -> list[Any]:
        if obj:
            return ["name", "hint", "user", "created_at", "last_used_at", "revoked_at"]
        return ["name", "user"] if _is_superuser(request) else ["name"]

    def get_changeform_initial_data(self, request: HttpRequest) -> dict[str, Any]:
        return {"user": request.user.pk}

    def save_model(self, request: HttpRequest, obj: ApiToken, form: Any, change: bool) -> None:
        obj.user = form.cleaned_data.get("user", request.user)
        vars(request)["belfry_secret"] = obj.issue()

    def response_add(
        self, request: HttpRequest, obj: ApiToken, post_url_continue: Any = None
    ) -> HttpResponse:
        # In the page itself, since a message would pass through a cookie or the session table.
        context = {"title": f"The token “{obj}”", "token": obj, "secret": vars(request)["belfry_secret"]}
        return self.page(request, "token_issued.html", context)
