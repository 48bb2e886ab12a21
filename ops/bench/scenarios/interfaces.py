"""The JSON API's reads and writes, and the admin pages and commands for limits, batches and job files."""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from ..figures import Figure
from ..lab import Lab
from ..site import Site
from ..sizes import at_each_size, milliseconds, on_each
from . import _web
from ._web import ADMIN, Visitor
from .commands import manage

Timings = Iterator[tuple[str, float]]

REPEATS = 3
WORK = f"{__package__}._features.work"
LIMIT = "scope partner: concurrency"
LISTS = ("tasks", "jobs", "job-runs", "workflow-runs", "batches", "backfills", "queues", "limits")
PAGES = (
    *("limitoverride/", "taskbatch/", "taskbatch/{batch}/change/", "workertask/?batch={batch}"),
    *("workertask/{held}/change/", "workertask/all/", "taskrun/failures/", "taskrun/types/", "job/actions/"),
)


def run(lab: Lab) -> Iterator[Figure]:
    imports = [*_web.IMPORTS, f"{__package__}._features"]
    yield from at_each_size(
        lab, "jobs, and ten times as many members and slots", 100, timings, imports=imports
    )


def timings(site: Site, count: int) -> dict[str, float]:
    filled = site.call(_web.fill, count)
    given = filled.ids | site.call(fill, count)
    site.sql("ANALYZE")
    operator = _web.serve(site)
    call = partial(operator.api, filled.token)
    return dict([*api(call, given, count), *admin(operator, given), *commands(site, given)])


def fill(count: int) -> dict[str, Any]:
    from tasks_app import jobs, testing
    from tasks_app.engine.gate import overrides

    from . import _features

    overrides.set_size(LIMIT, 0)
    batch = _features.batch_of(_features.calls(10 * count), _features.call_partner.using(queue="held"))
    held = _features.call_partner.using(queue="held").enqueue()
    testing.run_due("held")
    jobs.load(_features.definitions(count))
    job, start, end = _features.hourly_job("hourly", 10 * count)
    return {
        "batch": batch.id,
        "held": held.id,
        "hourly": job.pk,
        "start": start.isoformat(),
        "end": end.isoformat(),
    }


def api(call: Any, given: dict[str, Any], count: int) -> Timings:
    def make(path: str, body: object, repeats: int = REPEATS) -> tuple[float, list[str]]:
        made = []
        return milliseconds(lambda: made.append(call(path, body)["id"]), repeats), made

    def act(paths: list[str], *verbs: str) -> Timings:
        name = f"API: {re.sub('/.*', '/ID', paths[0])}"
        yield name, on_each(call, paths)
        for verb in verbs:
            yield f"{name}/{verb}", on_each(partial(call, body={}), [f"{path}/{verb}" for path in paths])

    for path in LISTS:
        yield f"API: {path}", milliseconds(partial(call, path), REPEATS)
    members = [{"type": WORK, "arguments": {"customer": number}} for number in range(count)]
    period = {"job": given["hourly"], "start": given["start"], "end": given["end"]}
    for name, path, body, repeats, kind, verbs in (
        ("enqueue", "tasks", members[0], REPEATS, "tasks", ["cancel", "retry"]),
        ("run a job", f"jobs/{given['job']}/run", {}, 1, "job-runs", ["cancel", "resume"]),
        (
            "start a workflow",
            "workflow-runs",
            {"workflow": "sleeping"},
            REPEATS,
            "workflow-runs",
            ["cancel", "resume"],
        ),
        ("start a batch of as many as jobs", "batches", {"tasks": members}, 1, "batches", ["cancel"]),
        ("backfill", "backfills", period, 1, "backfills", ["cancel"]),
    ):
        duration, ids = make(path, body, repeats)
        yield f"API: {name}", duration
        yield from act([f"{kind}/{pk}" for pk in ids], *verbs)
    yield from act([f"jobs/{given['job']}"], "deactivate", "activate")
    keys = [f"order {number}" for number in range(REPEATS)]
    yield (
        "API: enqueue with a key",
        on_each(lambda key: call("tasks", members[0], **{"Idempotency-Key": key}), keys),
    )
    events = f"workflow-runs/{call('workflow-runs', {'workflow': 'sleeping'})['id']}/events"
    yield "API: send an event", on_each(lambda key: call(events, {"name": "paid", "data": key}), keys)
    yield (
        "API: pause or resume a queue",
        on_each(partial(call, body={}), ["queues/held/pause", "queues/held/resume"]),
    )
    yield "API: override a limit", milliseconds(partial(call, "limits/override", {"name": LIMIT, "size": 1}))


def admin(operator: Visitor, given: dict[str, Any]) -> Timings:
    def post(path: str, **fields: Any) -> None:
        if '<li class="success">' not in operator.post(ADMIN + path, **fields):
            raise RuntimeError(f"{path} did not succeed with {fields}.")

    for page in PAGES:
        visit = partial(operator.get, ADMIN + page.format(**given))
        visit()  # The first visit also loads the templates.
        yield f"admin: {re.sub('{.*}', 'ID', page)}", milliseconds(visit, REPEATS)
    yield "admin: override a limit", milliseconds(partial(post, "limitoverride/", name=LIMIT, size=0))
    cancel = {"action": "cancel", "_selected_action": given["batch"], "confirmed": ""}
    yield "admin: cancel a batch", milliseconds(partial(post, "taskbatch/", **cancel))
    path, period = f"job/{given['hourly']}/backfill/", {"start": given["start"], "end": given["end"]}
    preview = partial(operator.post, ADMIN + path, **period)
    shown = dict(re.findall(r'name="(previewed\w*|first_slot|last_slot)" value="([^"]*)"', preview()))
    yield "admin: preview a backfill", milliseconds(preview)
    yield "admin: backfill", milliseconds(partial(post, path, **period, **shown))


def commands(site: Site, given: dict[str, Any]) -> Timings:
    """Each is a process of its own. The first does next to nothing else."""
    [(backfill,)] = site.sql("SELECT max(backfill_id) FROM tasks_app_jobrun")
    for command in (
        "apitoken list",
        "workflows check",
        f"jobs cancel-backfill {backfill}",
        f"jobs backfill hourly {given['start']} {given['end']}",
    ):
        yield f"command: {' '.join(command.split()[:2])}", milliseconds(partial(manage, site, command))
    file = site.folder / "jobs.json"
    yield "command: jobs export", milliseconds(lambda: file.write_text(manage(site, "jobs export")))
    yield "command: jobs load", milliseconds(partial(manage, site, f"jobs load {file.name}"))
