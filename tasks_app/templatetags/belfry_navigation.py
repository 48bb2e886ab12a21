"""The admin's sections, by what people look for. A user gets the pages that are open to it."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple
from urllib.parse import urlencode

from django import template
from django.conf import settings
from django.http import HttpRequest

register = template.Library()

App = dict[str, Any]  # An item of `AdminSite.get_app_list`.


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
# A link to a page of one of our models. Those in notifications begin with the site's own address.
_LINK = re.compile(
    r'<a(?P<before>(?: [^>]*?)?) href="(?:https?://[^/"]+)?'
    r'(?P<path>(?:/[^"?]*?)?/(?:tasks_app|django_celery_beat)/\w+/[^"?]*)[^"]*"'
    r"(?P<after>[^>]*)>(?P<text>.*?)</a>",
    re.DOTALL,
)


class Link(NamedTuple):
    label: str
    url: str
    is_current: bool


def pages_in(apps: list[App]) -> list[dict[str, Any]]:
    """Django's entry for each of the user's models, also where sections stand in their place."""
    return [page for app in apps for page in app.get("pages") or app["models"]]


def _open_tabs(request: HttpRequest, apps: list[App]) -> dict[Tab, str]:
    from tasks_app.operations.accounts import access

    lists = {page["model"]._meta.label: page["admin_url"] for page in pages_in(apps)}
    return {
        tab: lists[tab.model] + tab.below
        for tabs in SECTIONS.values()
        for tab in tabs
        if lists.get(tab.model) and (tab.below != "actions/" or access.may_read_log(request.user))
    }


def listing_sections(get_app_list: Callable[..., list[App]]) -> Callable[..., list[App]]:
    """Wrap that method of an admin site, so that its home page lists Belfry's sections, not its tables."""

    def with_sections(request: HttpRequest, *args: Any, **kwargs: Any) -> list[App]:
        apps = get_app_list(request, *args, **kwargs)
        for app in apps:
            if app["app_label"] == "tasks_app":
                paths, urls = _open_tabs(request, [app]), {"Overview": app["app_url"]}
                for label, tabs in SECTIONS.items():
                    if offered := [tab for tab in tabs if tab in paths]:
                        urls[label] = paths[offered[0]]
                # Themes of the admin expect every key that Django gives an entry.
                usual = app["models"][0] | {"add_url": None, "view_only": True}
                app["pages"], app["models"] = (
                    app["models"],
                    [
                        usual | {"name": label, "object_name": label.replace(" ", ""), "admin_url": url}
                        for label, url in urls.items()
                    ],
                )
        return apps

    return with_sections


@register.filter
def without_closed_links(html: str, apps: list[App]) -> str:
    """Leave only the text of each link to one of our lists that the user may not open, or to a row of it.

    Such a button goes altogether. Users' text is escaped by now, so each `<a` is one that a page has written.
    """
    pages = pages_in(apps)
    opened = tuple(url for page in pages for url in (page["admin_url"], page["add_url"]) if url)
    sees_tasks = any(page["model"]._meta.label in (tab.model for tab in _STATES) for page in pages)

    def if_open(link: re.Match[str]) -> str:
        if link["path"].startswith(opened) or (sees_tasks and link["path"].endswith("/workertask/all/")):
            return link[0]
        attributes = link["before"] + link["after"]
        return "" if 'class="button' in attributes else f"<a{attributes}>{link['text']}</a>"

    return _LINK.sub(if_open, html)


@register.inclusion_tag("admin/tasks_app/parts/tabs.html", takes_context=True)
def belfry_tabs(context: template.Context) -> dict[str, list[Link]]:
    request, apps = context["request"], context.get("available_apps") or []
    paths = _open_tabs(request, apps)
    here = max(
        (tab for tab in paths if request.path.startswith(paths[tab])), key=paths.__getitem__, default=None
    )
    carried = urlencode(
        {name: request.GET[name] for name in CARRIED if name in request.GET and here in _STATES}
    )
    sections = [
        Link("Overview", app["app_url"], request.path == app["app_url"])
        for app in apps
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
