"""Workflow functions, checkpoints, async calls, repair, parameters, encryption and erasing, on belfry://."""

import base64
import os
from collections.abc import Iterator
from functools import partial
from typing import Any

from ..figures import Figure
from ..lab import Lab
from ..site import Site
from ..sizes import at_each_size, milliseconds
from . import _web
from ._loads import NO_BROKER
from ._web import ADMIN
from .commands import manage

Timings = Iterator[tuple[str, float]]

REPEATS = 3
OLD_KEY, NEW_KEY = (base64.urlsafe_b64encode(os.urandom(32)).decode() for _ in range(2))


def run(lab: Lab) -> Iterator[Figure]:
    options = {"imports": [f"{__package__}._durability"], "SCHEDULER_ENCRYPTION_KEYS": OLD_KEY, **NO_BROKER}
    yield from at_each_size(lab, "steps or tasks", 1_000, timings, **options)


def timings(site: Site, size: int) -> dict[str, float]:
    site.start_workers()
    site.wait_until_quiet()
    from_python = site.call(time_from_python, size)
    given = site.call(fill, size)
    site.sql("ANALYZE")
    return from_python | dict([*over_http(site, given), *commands(site)])


def time_from_python(size: int) -> dict[str, float]:
    from . import _durability

    return _durability.time_all(size)


def fill(size: int) -> dict[str, Any]:
    from django.contrib.auth.models import User

    from tasks_app.models import ApiToken, Job

    from . import _durability

    operator = User.objects.create_superuser("operator", password=_web.PASSWORD)
    return {
        "token": ApiToken(name="bench", user=operator).issue(),
        "canvas": _durability.failed_chord(size),
        **_durability.waiting_run(size),
        "export": Job.objects.get(name="export").pk,
        "report": Job.objects.get(name="report 0").pk,
    }


def over_http(site: Site, given: dict[str, Any]) -> Timings:
    operator = _web.serve(site)
    call = partial(operator.api, given["token"])
    for name, page in {
        "the canvas": "taskcanvas/{canvas}/change/",
        "the function's run": "workflowrun/{row}/change/",
        "a job that waits for all": "job/{report}/change/",
        "search for an address": "taskrun/?q=customer77@example.org",
    }.items():
        visit = partial(operator.get, ADMIN + page.format(**given))
        visit()  # The first visit also loads the templates.
        yield f"admin: {name}", milliseconds(visit, REPEATS)
    for name, path, body, repeats in (
        ("list canvases", "canvases", None, REPEATS),
        ("read the canvas", "canvases/{canvas}", None, REPEATS),
        ("read the function's run", "workflow-runs/{run}", None, REPEATS),
        ("run a job with parameters", "jobs/{export}/run", {"params": {"region": "eu"}}, 1),
        ("send the function an event", "workflow-runs/{run}/events", {"name": "paid"}, 1),
        ("resume the canvas", "canvases/{canvas}/resume", {}, 1),
    ):
        yield f"API: {name}", milliseconds(partial(call, path.format(**given), body), repeats)


def commands(site: Site) -> Timings:
    """Each is a process of its own. The first does next to nothing else."""
    site.wait_until_quiet()
    site.environment["SCHEDULER_ENCRYPTION_KEYS"] = f"{NEW_KEY},{OLD_KEY}"
    for command in (
        "apitoken list",
        "jobs run export --param region=asia",
        "workflows check",
        "scheduler erase customer77@example.org",
        "scheduler reencrypt",
        "trimhistory",
    ):
        yield f"command: {' '.join(command.split()[:2])}", milliseconds(partial(manage, site, command))
