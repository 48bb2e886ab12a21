"""Every admin page and action, the control API, /healthz and /metrics, through the web server of `up`."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from ..figures import Figure
from ..lab import Lab
from ..site import Site
from ..sizes import at_each_size, milliseconds
from . import _web
from ._web import ADMIN, Filled, Visitor

FEW = 20
ON_A_FEW = {
    "run jobs": ("job", "run_now"),
    "cancel job runs": ("jobrun", "cancel"),
    "resume job runs": ("jobrun", "resume"),
    "cancel resumed job runs": ("jobrun", "cancel"),
    "repeat job runs": ("jobrun", "run_again"),
    "cancel workflows": ("workflowrun", "cancel"),
    "resume workflows": ("workflowrun", "resume"),
}
ON_ALL = {
    "deactivate every job": ("job/", "deactivate"),
    "activate every job": ("job/", "activate"),
    "retry as many tasks": ("taskrun/?outcome=final", "retry"),
    "mark as many notifications read": ("notification/", "mark_read"),
    "cancel as many future tasks": ("futuretask/", "cancel"),
    "cancel ten times as many tasks": ("workertask/?type=tasks_app.hello", "cancel"),
}


def run(lab: Lab) -> Iterator[Figure]:
    yield from at_each_size(lab, "jobs", 100, timings, imports=_web.IMPORTS)


def timings(site: Site, count: int) -> dict[str, float]:
    filled = site.call(_web.fill, count)
    operator = _web.serve(site)
    return dict([*pages(operator, filled), *calls(operator, filled), *actions(site, operator, filled)])


def pages(operator: Visitor, filled: Filled) -> Iterator[tuple[str, float]]:
    member = Visitor(operator.url, "member")
    groups = [(group, operator, paths) for group, paths in _web.PAGES.items()]
    for group, visitor, paths in [*groups, ("page of a member", member, _web.MEMBERS_PAGES)]:
        yield f"slowest {group}", max(_web.open_pages(visitor, paths, filled, repeats=1).values())


def calls(operator: Visitor, filled: Filled) -> Iterator[tuple[str, float]]:
    def get(path: str) -> None:
        operator.get(path, Authorization=f"Bearer {filled.token}")

    for path in "/healthz", "/metrics", "/jobs/status", "/jobs/instances":
        yield path, milliseconds(partial(get, path), 3)
    for action, value in _web.call_the_api(operator, filled, filled.token, _web.CALLS).items():
        yield f"control API: {action}", value
    by_password = _web.call_the_api(operator, filled, _web.PASSWORD, ["status"])
    yield "control API: status, by password", by_password["status"]


def actions(site: Site, operator: Visitor, filled: Filled) -> Iterator[tuple[str, float]]:
    def act(path: str, **fields: Any) -> float:
        def post() -> None:
            if '<li class="success">' not in operator.post(ADMIN + path, **fields):
                raise RuntimeError(f"{path} did not succeed with {fields}.")

        return milliseconds(post)

    def confirm(model: str, action: str, ids: list[int]) -> float:
        counted = ",".join(map(str, ids))
        return act(f"{model}/", action=action, _selected_action=ids, counted=counted, confirmed="")

    job = filled.ids["job"]
    form = {"name": "first", "is_active": "on", "missed": "latest", "overlap": "wait", "max_parallel_runs": 1}
    form |= {"schedule-kind": "cron", "schedule-expression": "0 4 * * *"}
    form |= {"steps": "0 belfry.shell", "step-0-command": "date"}
    [(version,)] = site.sql(f"SELECT version FROM tasks_app_job WHERE id = {job}")
    yield "preview a schedule", milliseconds(partial(operator.post, f"{ADMIN}job/preview/schedule/", **form))
    yield "save a job", act(f"job/{job}/edit/", **form, expected_version=version)
    yield "restore a version", act(f"job/{job}/restore/1/from/{version + 1}/")
    yield "delete a job", confirm("job", "delete", [job])
    yield "enqueue a task", act("workertask/add/", type="tasks_app.hello")
    switches = ("pause", "unpause", "suspend", "resume")
    yield "slowest switch", max(act("queue/", switch=switch, queue="default") for switch in switches)
    for name, (model, action) in ON_A_FEW.items():
        newest = [pk for (pk,) in site.sql(f"SELECT id FROM tasks_app_{model} ORDER BY id DESC LIMIT {FEW}")]
        yield f"{name}, {FEW}", confirm(model, action, newest)
    for name, (path, action) in ON_ALL.items():
        yield name, _web.act_on_all(operator, path, action)
