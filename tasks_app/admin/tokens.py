"""API tokens. A token acts as its user, so only a superuser sees or makes those of others."""

from typing import Any

from django.contrib import admin
from django.http import HttpRequest, HttpResponse

from tasks_app.admin.base import BelfryAdmin, Context, offer
from tasks_app.models import ApiToken
from tasks_app.operations import access, actions


@admin.register(ApiToken)
class ApiTokenAdmin(BelfryAdmin):
    list_display = ("name", "hint", "user", "is_valid", "created_at", "last_used_at")
    list_select_related = ("user",)
    ordering = ("-id",)
    revoke = offer(actions.revoke_tokens, confirm=True, permission="revoke")
    actions = ("revoke",)
    raw_id_fields = ("user",)
    empty_text = "No tokens yet. One stands in for a password at the control API, /healthz and /metrics."

    @admin.display(description="Valid", boolean=True)
    def is_valid(self, token: ApiToken) -> bool:
        return token.revoked_at is None

    def has_add_permission(self, request: HttpRequest) -> bool:
        return access.may(request.user, "tasks_app.add_apitoken")

    def has_revoke_permission(self, request: HttpRequest) -> bool:
        return self.has_view_permission(request)

    def get_fields(self, request: HttpRequest, obj: ApiToken | None = None) -> list[Any]:
        if obj:
            return ["name", "hint", "user", "created_at", "last_used_at", "revoked_at"]
        return ["name", "user"] if access.is_superuser(request.user) else ["name"]

    def get_changeform_initial_data(self, request: HttpRequest) -> dict[str, str | list[str]]:
        return {"user": str(request.user.pk)}

    def save_model(self, request: HttpRequest, obj: ApiToken, form: Any, change: bool) -> None:
        obj.user = form.cleaned_data.get("user", request.user)
        vars(request)["belfry_secret"] = obj.issue()

    def response_add(
        self, request: HttpRequest, obj: ApiToken, post_url_continue: Any = None
    ) -> HttpResponse:
        # In the page itself, since a message would pass through a cookie or the session table.
        context: Context = {
            "title": f"The token “{obj}”",
            "token": obj,
            "secret": vars(request)["belfry_secret"],
        }
        return self.page(request, "token_issued.html", context)
