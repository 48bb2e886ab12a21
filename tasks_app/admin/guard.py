"""One rule for every page, whoever wrote it.

A page is for operators, unless it confines others to their own rows. Seeing a page allows none of its
actions. Whatever is changed on a page is in the action log. A form acts once, and a refusal gets a page.
No link leads to a page that the account may not open.
"""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import replace
from functools import cache, cached_property, partial, wraps
from typing import TYPE_CHECKING, Any

from django.contrib import admin, messages
from django.contrib.admin.models import LogEntry
from django.contrib.admin.options import IncorrectLookupParameters
from django.contrib.admin.views.main import ChangeList
from django.core.exceptions import PermissionDenied
from django.db import connection, transaction
from django.db.models import Model, QuerySet
from django.forms import Script
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseBase
from django.middleware.csrf import get_token
from django.template.response import TemplateResponse
from django.urls import URLPattern, reverse
from django.utils.text import capfirst

from tasks_app.admin import changes
from tasks_app.admin.catalogue import ROUTES
from tasks_app.admin.once import once, pending_messages
from tasks_app.operations.accounts import access
from tasks_app.operations.acting import action_log
from tasks_app.templatetags.belfry_navigation import is_on_home_page, without_closed_links

if TYPE_CHECKING:
    ModelAdmin = admin.ModelAdmin[Any]
else:
    ModelAdmin = admin.ModelAdmin

AdminAction = Callable[[Any, HttpRequest, QuerySet[Any]], HttpResponseBase | None]
Context = dict[str, object]
View = Callable[..., HttpResponseBase]

FORBIDDEN = "Your account lacks the permission for this. Whoever manages the accounts can give it to you."


def require(permission: object) -> None:
    if not permission:
        raise PermissionDenied


class ForgivingChangeList(ChangeList):
    """An action may leave no rows for the page that it came from. Django would then drop every filter."""

    def get_results(self, request: HttpRequest) -> None:
        try:
            super().get_results(request)
        except IncorrectLookupParameters:
            self.page_num = self.model_admin.get_paginator(
                request, self.queryset, self.list_per_page
            ).num_pages
            super().get_results(request)


@cache
def _forgiving(theirs: Any) -> type[ChangeList]:
    return (
        ForgivingChangeList
        if theirs is ChangeList
        else type(theirs.__name__, (ForgivingChangeList, theirs), {})
    )


class Guarded(ModelAdmin):
    list_title = ""  # If the name of the model is not what people look for.

    class Media:
        js = [Script("tasks_app/forms.js", type="module")]

    @property
    def title_of_list(self) -> str:
        return self.list_title or capfirst(str(self.opts.verbose_name_plural))

    @property
    def urls(self) -> list[URLPattern]:
        routes = ROUTES.get(self.model, ())
        patterns = [route.to(self.admin_site.admin_view(getattr(self, route.view))) for route in routes]
        patterns += self.get_urls()
        for pattern in patterns:
            if isinstance(pattern, URLPattern):
                pattern.callback = self._guarded(pattern.callback)
        return patterns

    @cached_property
    def views(self) -> dict[str, View]:
        """By their patterns, for `LazyPages`, which has given Django the addresses."""
        return {str(each.pattern): each.callback for each in self.urls if isinstance(each, URLPattern)}

    def _guarded(self, view: View) -> View:
        @wraps(view)
        def guarded(request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponseBase:
            def answer() -> HttpResponseBase:
                try:
                    # Django rolls a request back only for an exception that reaches it.
                    with (
                        transaction.atomic() if connection.settings_dict["ATOMIC_REQUESTS"] else nullcontext()
                    ):
                        return view(request, *args, **kwargs)
                except PermissionDenied as refusal:
                    return self.refusal(request, 403, "That is not open to you", str(refusal) or FORBIDDEN)
                except Http404 as refusal:
                    return self.refusal(request, 404, "That is not here", str(refusal))

            # forms.js asks before it sends what was typed. With no session, the view redirects to the login.
            if "Belfry-Session-Check" in request.headers and self.admin_site.has_permission(request):
                headers = {"Belfry-Token": get_token(request), "Cache-Control": "no-store"}
                return HttpResponse(status=204, headers=headers)
            if request.method == "POST" and self.admin_site.has_permission(request):
                response = once(
                    request, answer, home=reverse("admin:index", current_app=self.admin_site.name)
                )
            else:
                response = answer()
            if isinstance(response, TemplateResponse):
                response.add_post_render_callback(partial(_remove_closed_links, request))
            return response

        vars(guarded)["model_admin"] = self  # As Django marks its own views.
        return guarded

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> type[ChangeList]:
        theirs: Any = super().get_changelist(request, **kwargs)
        return _forgiving(theirs)

    def page(self, request: HttpRequest, template: str, context: Context) -> HttpResponse:
        request.current_app = self.admin_site.name
        shared = {
            **self.admin_site.each_context(request),
            "opts": self.opts,
            "list_title": self.title_of_list,
        }
        return TemplateResponse(request, f"admin/tasks_app/{template}", shared | context)

    def refusal(self, request: HttpRequest, status: int, title: str, reason: str) -> HttpResponse:
        opts = self.opts if self.has_view_permission(request) else None
        response = self.page(request, "refusal.html", {"title": title, "reason": reason, "opts": opts})
        response.status_code = status
        return response

    def admits(self, request: HttpRequest) -> bool:
        return access.admits(request.user, self.model)

    def has_view_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return self.admits(request) and super().has_view_permission(request, obj)

    def has_add_permission(self, request: HttpRequest) -> bool:
        return self.admits(request) and super().has_add_permission(request)

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return self.admits(request) and super().has_change_permission(request, obj)

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return self.admits(request) and super().has_delete_permission(request, obj)

    def get_model_perms(self, request: HttpRequest) -> dict[str, bool]:
        """With none, Django leaves the model off its home page and its sidebar."""
        return super().get_model_perms(request) if is_on_home_page(request, self.opts.label) else {}

    def has_operate_permission(self, request: HttpRequest) -> bool:
        return self.has_view_permission(request) and access.may(request.user, access.OPERATE)

    def get_actions(self, request: HttpRequest, action_location: Any = None) -> dict[str, Any]:
        """Django offers an action that names no permission to whoever sees the list, and logs none."""
        may_act = self.has_change_permission(request) or self.has_operate_permission(request)
        where = {"action_location": action_location} if action_location else {}  # From Django 6.1 on.
        actions = {}
        for name, action in super().get_actions(request, **where).items():
            function, label = action_parts(action)
            if hasattr(function, "allowed_permissions"):
                actions[name] = action
            elif may_act:
                actions[name] = _with_function(action, _logged(function, f"{label}."))
        return actions

    def construct_change_message(self, request: HttpRequest, form: Any, *args: Any, **kwargs: Any) -> Any:
        """Django calls this just before it logs, and only this gets the form."""
        vars(request)["belfry_changes"] = [*changes.described(form)]
        return super().construct_change_message(request, form, *args, **kwargs)

    def log_addition(self, request: HttpRequest, obj: Model, message: Any) -> LogEntry:
        action_log.append(request.user, [obj], _with_changes(request, "Added."))
        return super().log_addition(request, obj, message)

    def log_change(self, request: HttpRequest, obj: Model, message: Any) -> LogEntry:
        entry = super().log_change(request, obj, message)
        action_log.append(request.user, [obj], _with_changes(request, entry.get_change_message()))
        return entry

    def log_deletions(self, request: HttpRequest, queryset: Any) -> Any:
        action_log.append(request.user, queryset, "Deleted.")
        return super().log_deletions(request, queryset)


def _remove_closed_links(request: HttpRequest, response: Any) -> None:
    if response["Content-Type"].startswith("text/html"):
        response.content = without_closed_links(response.text, request)


def _with_changes(request: HttpRequest, message: str) -> str:
    return " ".join([message, *vars(request).pop("belfry_changes", ())])


def guard(site: admin.AdminSite, models: Iterable[type[Model]]) -> None:
    """Put the pages that other apps have registered for these models under the rule."""
    for model in filter(site.is_registered, models):
        pages = site.get_model_admin(model).__class__  # `type` would not look behind `LazyPages`.
        if not issubclass(pages, Guarded):
            site.unregister(model)
            site.register(model, type(pages.__name__, (Guarded, pages), {"__module__": pages.__module__}))


def action_parts(action: Any) -> tuple[AdminAction, str]:
    """An action's function and label. Before Django 6.1 it is a tuple, and from then on a dataclass."""
    return (action[0], action[2]) if isinstance(action, tuple) else (action.func, action.description)


def _with_function(action: Any, function: AdminAction) -> Any:
    return (function, *action[1:]) if isinstance(action, tuple) else replace(action, func=function)


def _logged(action: AdminAction, message: str) -> AdminAction:
    @wraps(action)
    def logged(page: Any, request: HttpRequest, queryset: QuerySet[Any]) -> HttpResponseBase | None:
        with transaction.atomic():
            # The action may delete its rows, or change what the list's filters find them by.
            subjects, earlier = list(queryset.all()), len(pending_messages(request))
            response = action(page, request, queryset)
            # One that answers with nothing but errors has refused.
            if {level for level, _ in pending_messages(request)[earlier:]} != {messages.ERROR}:
                action_log.record(request.user, subjects, message)
        return response

    return logged
