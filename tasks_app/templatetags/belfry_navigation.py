"""The admin's sections, by what people look for. A user gets the pages that are open to it."""

from typing import NamedTuple
from urllib.parse import urlencode

from django import template
from django.conf import settings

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


class Link(NamedTuple):
    label: str
    url: str
    is_current: bool


@register.inclusion_tag("admin/tasks_app/parts/tabs.html", takes_context=True)
def belfry_tabs(context: template.Context) -> dict[str, list[Link]]:
    from tasks_app.operations import access

    request, apps = context["request"], context.get("available_apps") or []
    lists = {page["model"]._meta.label: page["admin_url"] for app in apps for page in app["models"]}
    paths = {
        tab: lists[tab.model] + tab.below
        for tabs in SECTIONS.values()
        for tab in tabs
        if lists.get(tab.model) and (tab.below != "actions/" or access.may_read_log(request.user))
    }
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
