"""The admin's sections, by what people look for. A user gets the pages that are open to it."""

import re
from typing import Any, NamedTuple
from urllib.parse import urlencode

from django import template
from django.apps import apps
from django.conf import settings
from django.contrib import admin
from django.db.models import Model
from django.http import HttpRequest
from django.urls import NoReverseMatch, reverse

register = template.Library()


class Tab(NamedTuple):
    label: str
    model: str  # Whoever may open its list may open the tab.
    below: str = ""  # The tab's path below that list.


SECTIONS = {
    "Tasks": [
        Tab("All", "tasks_app.WorkerTask", "all/"),
        Tab("Waiting and running", "tasks_app.WorkerTask"),
        Tab("For later", "tasks_app.FutureTask"),
        Tab("Ended", "tasks_app.TaskRun"),
        Tab("Failures", "tasks_app.TaskRun", "failures/"),
        Tab("Canvases", "tasks_app.TaskCanvas"),
        Tab("Types", "tasks_app.TaskRun", "types/"),
    ],
    "Schedules": [
        Tab("All", "tasks_app.RecurrentTask"),
        Tab("Jobs", "tasks_app.Job"),
        Tab("Job runs", "tasks_app.JobRun"),
        Tab("Periodic tasks", "django_celery_beat.PeriodicTask"),
    ],
    "Workflows": [Tab("Runs", "tasks_app.WorkflowRun")],
    "Batches": [Tab("Batches", "tasks_app.TaskBatch")],
    "Queues and workers": [
        Tab("Queues", "tasks_app.Queue"),
        Tab("Limits", "tasks_app.LimitOverride"),
        Tab("Workers", "tasks_app.Worker"),
        Tab("Beats", "tasks_app.Beat"),
    ],
    "Inbox": [Tab("Inbox", "tasks_app.Notification")],
    "Administration": [
        Tab("Action log", "tasks_app.Job", "actions/"),
        Tab("Tenants", "tasks_app.Tenant"),
        Tab("API tokens", "tasks_app.ApiToken"),
        Tab("Accounts", settings.AUTH_USER_MODEL),
        Tab("Groups", "auth.Group"),
    ],
}
# A search for a task goes along from one state to the next.
CARRIED = ("q", "type", "queue", "name")
_STATES = SECTIONS["Tasks"][:4]
_OUR_APPS = ("tasks_app.", "django_celery_beat.")
# Those in notifications begin with the site's own address.
_LINK = re.compile(
    r'<a(?P<before>(?: [^>]*?)?) href="(?:https?://[^/"]+)?(?P<path>/[^"?]*)[^"]*"'
    r"(?P<after>[^>]*)>(?P<text>.*?)</a>",
    re.DOTALL,
)


class Link(NamedTuple):
    label: str
    url: str
    is_current: bool


class Pages(NamedTuple):
    """A model's pages, and what the user may do with them."""

    url: str  # Of the list. The others are below it.
    may_view: bool
    may_add: bool


def pages_of(request: HttpRequest) -> dict[str, Pages]:
    """By their labels, the models that our pages link to, as far as the request's admin site has them."""
    if "belfry_pages" not in vars(request):
        view = getattr(request.resolver_match, "func", None)
        site = getattr(getattr(view, "model_admin", view), "admin_site", admin.site)
        models = filter(site.is_registered, filter(_is_linked_to, apps.get_models()))
        found = {each._meta.label: _pages(request, site.get_model_admin(each)) for each in models}
        vars(request)["belfry_pages"] = {label: pages for label, pages in found.items() if pages}
    return dict(vars(request)["belfry_pages"])


def _is_linked_to(model: type[Model]) -> bool:
    in_a_section = any(tab.model == model._meta.label for tabs in SECTIONS.values() for tab in tabs)
    return in_a_section or model._meta.app_label == "django_celery_beat"


def _pages(request: HttpRequest, model_admin: Any) -> Pages | None:
    name = f"admin:{model_admin.opts.app_label}_{model_admin.opts.model_name}_changelist"
    try:
        url = reverse(name, current_app=model_admin.admin_site.name)
    except NoReverseMatch:
        return None
    return Pages(
        url, model_admin.has_view_or_change_permission(request), model_admin.has_add_permission(request)
    )


def is_on_home_page(request: HttpRequest, label: str) -> bool:
    """Of each section, the admin's home page lists only the first of Belfry's lists that the user has."""
    usable = {each for each, pages in pages_of(request).items() if pages.may_view or pages.may_add}
    for tabs in SECTIONS.values():
        lists = [tab.model for tab in tabs if tab.model.startswith("tasks_app.") and not tab.below]
        if label in lists:
            return usable.isdisjoint(lists[: lists.index(label)])
    return True


def _open_tabs(request: HttpRequest) -> dict[Tab, str]:
    from tasks_app.operations.accounts import access

    lists = {label: pages.url for label, pages in pages_of(request).items() if pages.may_view}
    return {
        tab: lists[tab.model] + tab.below
        for tabs in SECTIONS.values()
        for tab in tabs
        if tab.model in lists and (tab.below != "actions/" or access.may_read_log(request.user))
    }


@register.filter
def without_closed_links(html: str, request: HttpRequest) -> str:
    """Leave only the text of each link to one of our lists that the user may not open, or to a row of it.

    Such a button goes altogether. Users' text is escaped by now, so each `<a` is one that a page has written.
    This only spares the user a refusal: each page checks its own permissions. Links to a project's accounts
    stay, as in its header: an account that may not see their list may still have a page of its own there.
    """
    known = {label: pages for label, pages in pages_of(request).items() if label.startswith(_OUR_APPS)}
    if not (closed := tuple(pages.url for pages in known.values() if not pages.may_view)):
        return html
    exceptions = {f"{pages.url}add/" for pages in known.values() if pages.may_add}
    all_tasks = _STATES[0]
    if all_tasks.model in known and any(tab in _STATES for tab in _open_tabs(request)):
        exceptions.add(known[all_tasks.model].url + all_tasks.below)

    def if_open(link: re.Match[str]) -> str:
        if link["path"] in exceptions or not link["path"].startswith(closed):
            return link[0]
        attributes = link["before"] + link["after"]
        return "" if 'class="button' in attributes else f"<a{attributes}>{link['text']}</a>"

    return _LINK.sub(if_open, html)


@register.inclusion_tag("admin/tasks_app/parts/tabs.html", takes_context=True)
def belfry_tabs(context: template.Context) -> dict[str, list[Link]]:
    request = context["request"]
    paths = _open_tabs(request)
    here = max(
        (tab for tab in paths if request.path.startswith(paths[tab])), key=paths.__getitem__, default=None
    )
    carried = urlencode(
        {name: request.GET[name] for name in CARRIED if name in request.GET and here in _STATES}
    )
    sections = [
        Link("Overview", app["app_url"], request.path == app["app_url"])
        for app in context.get("available_apps") or ()
        if app["app_label"] == "tasks_app"
    ]
    pages = []
    for label, tabs in SECTIONS.items():
        if offered := [tab for tab in tabs if tab in paths]:
            sections.append(Link(label, paths[offered[0]], here in offered))
        if here in offered and len(offered) > 1:
            queries = {tab: f"?{carried}" if carried and tab in _STATES else "" for tab in offered}
            pages = [Link(tab.label, paths[tab] + queries[tab], tab == here) for tab in offered]
    return {"sections": sections, "pages": pages}
