"""API tokens. A token acts as its user, so only a superuser sees or makes those of others."""

from typing import Any

from django.http import HttpRequest, HttpResponse

from tasks_app.admin.base import BelfryAdmin, Context, offer
from tasks_app.admin.columns import column
from tasks_app.admin.once import has_acted
from tasks_app.models import ApiToken
from tasks_app.operations.accounts import access
from tasks_app.operations.acting import action_log, actions
from tasks_app.templatetags.belfry_admin import badge, list_url, url_of

SHOWN_ONCE = "A token is shown only once. If you did not copy it, revoke it and issue another."


class ApiTokenAdmin(BelfryAdmin):
    list_display = ("name", "hint", "user", column("state", "state", badge), "created_at", "last_used_at")
    list_select_related = ("user",)
    ordering = ("-id",)
    revoke = offer(actions.revoke_tokens, confirm=True, permission="revoke")
    actions = ("revoke",)
    detail_template = "token.html"
    raw_id_fields = ("user",)
    empty_text = "No tokens yet. One stands in for a password at the APIs, /healthz and /metrics."

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        """A token is revoked, not deleted. But Django asks this too before it deletes the token's user."""
        return obj is not None and not request.path.startswith(list_url("apitoken"))

    def has_add_permission(self, request: HttpRequest) -> bool:
        return access.may(request.user, "tasks_app.add_apitoken")

    def has_revoke_permission(self, request: HttpRequest) -> bool:
        return self.has_view_permission(request)

    def get_fields(self, request: HttpRequest, obj: ApiToken | None = None) -> list[Any]:
        return ["name", "user"] if access.is_superuser(request.user) else ["name"]

    def get_changeform_initial_data(self, request: HttpRequest) -> dict[str, str | list[str]]:
        return {"user": str(request.user.pk)}

    def save_model(self, request: HttpRequest, obj: ApiToken, form: Any, change: bool) -> None:
        obj.user = form.cleaned_data.get("user", request.user)
        vars(request)["belfry_secret"] = obj.issue()

    def construct_change_message(self, request: HttpRequest, form: Any, *args: Any, **kwargs: Any) -> Any:
        message = super().construct_change_message(request, form, *args, **kwargs)
        vars(request)["belfry_changes"] = [action_log.whose(form.instance)]
        return message

    def response_add(
        self, request: HttpRequest, obj: ApiToken, post_url_continue: Any = None
    ) -> HttpResponse:
        # In the page itself, since a message would pass through a cookie or the session table.
        context: Context = {
            "title": f"The token “{obj}”",
            "token": obj,
            "secret": vars(request)["belfry_secret"],
        }
        response = self.page(request, "token_issued.html", context)
        has_acted(response, url_of("apitoken", obj.pk), SHOWN_ONCE)
        return response
