"""One application's trial: the same work without Belfry and with it, and then the way out."""

import json
import re
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ops.hosts.applications import Application
from ops.hosts.installation import SITES, Environment, Servers, Site

# All that `migrate` can add to a database, each by a name that is the same in every copy of it.
INVENTORY = """
    SELECT 'relation ' || relname FROM pg_class WHERE relnamespace = 'public'::regnamespace
    UNION SELECT 'function ' || proname FROM pg_proc WHERE pronamespace = 'public'::regnamespace
    UNION SELECT 'migration ' || app || '.' || name FROM django_migrations
    UNION SELECT 'content type ' || app_label || '.' || model FROM django_content_type
    UNION SELECT 'permission ' || codename FROM auth_permission
    UNION SELECT 'group ' || name FROM auth_group
"""


@dataclass
class Result:
    application: str
    added_packages: list[str] = field(default_factory=list)
    calls: int = 0
    stored: int = 0
    tests: str = "none ship"
    harms: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Day:
    """What a day's work has brought about."""

    observed: dict[str, Any]
    call_ids: set[str]


def run(application: Application, folder: Path, python: str, wheel: Path, servers: Servers) -> Result:
    result = Result(application.requirements[0])
    folder.mkdir(exist_ok=True)
    environment = Environment(application, folder / "env", python)
    template = _set_up_once(Site(application, environment, servers, "new", belfry=False), servers)

    alone = Site(application, environment, servers, "alone", belfry=False)
    expected = _observe(alone, template, servers)

    own_versions = environment.versions()
    environment.install(wheel)
    versions = environment.versions()
    result.added_packages = sorted(versions.keys() - own_versions.keys())
    result.harms += _differences(own_versions, {name: versions.get(name) for name in own_versions})

    joined = Site(application, environment, servers, "joined", belfry=True)
    day = _observe(joined, template, servers)
    result.harms += _differences(expected.observed, day.observed)
    result.calls = len(day.call_ids)
    result.stored = len(day.call_ids.intersection(joined.column("SELECT external_id FROM tasks_app_taskrun")))
    if result.stored < result.calls:
        result.harms.append(f"{result.calls - result.stored} calls were not stored")
    result.tests = day.observed.get("tests", result.tests)
    if "FAILED" in result.tests:  # Two runs that both fail would compare as equal, and show nothing.
        result.harms.append("its tests fail")

    joined.manage("scheduler", "uninstall", "--yes")
    environment.restore()
    result.harms += [
        f"left: {each}" for each in sorted({*joined.column(INVENTORY)} - {*alone.column(INVENTORY)})
    ]
    Site(application, environment, servers, "joined", belfry=False).manage("migrate", "--check")
    return result


def _set_up_once(site: Site, servers: Servers) -> str:
    """Return the name of a database as the application's first start leaves it."""
    template = f"{site.application.name}_template"
    if not servers.postgres.execute("SELECT 1 FROM pg_database WHERE datname = %s", [template]):
        site.create()
        for command in site.application.set_up:
            site.manage(*command)
        site.copy_database(site.database, template)
    return template


def _observe(site: Site, template: str, servers: Servers) -> Day:
    application = site.application
    servers.redis.flush()
    servers.smtp.messages.clear()
    site.create(template)
    site.manage("migrate", "--no-input")  # Without Belfry too, since some applications do work at each.
    site.copy_database(site.database, f"test_{site.database}")  # This spares the tests all migrations.
    checks = site.manage("check", check=False)

    with ExitStack() as running:
        worker = site.celery("worker", "--concurrency=2", *application.worker_options)
        running.callback(worker.kill)
        if application.has_beat:
            beat = site.celery("beat")
            running.callback(beat.kill)
        worker.wait_for_log("mingle: all alone", timeout=300)  # Weblate does not log "ready".
        work = SITES / application.name / "work.py"
        site.manage(*application.shell, "--command", f"import runpy; runpy.run_path({str(work)!r})")
        if application.has_beat:
            beat.stop()
        exit_status = worker.stop()

    entries = [json.loads(line) for line in (site.folder / "journal.jsonl").read_text().splitlines()]
    ends = [entry for entry in entries if "state" in entry]
    # Which schedules come due depends on the time of day. Each work waits for the one that it has made.
    periodic = {entry["id"] for entry in entries if entry.get("sent_by") == "beat"}
    periodic |= {entry["id"] for entry in entries if entry.get("root") in periodic}
    observed = {
        **json.loads((site.folder / "outcome.json").read_text()),
        "checks": sorted(re.findall(r"\(\w+\.[EWC]\d+\)", checks)),
        "tasks": sorted({f"{end['task']} {end['state']}" for end in ends if end["id"] not in periodic}),
        "recipients of mail": sorted(each for mail in servers.smtp.messages for each in mail.recipients),
        "tracebacks in the worker's log": worker.log.count("Traceback (most recent call last)"),
        "each call is logged as received": all(f"[{end['id']}] received" in worker.log for end in ends),
        "the worker's exit status": exit_status,
    }
    if application.tests:
        log = site.manage("test", "--keepdb", "--no-input", *application.tests, check=False)
        [(count, verdict)] = re.findall(r"^Ran (\d+) tests? in .*\n\n(.*)", log, re.MULTILINE)
        observed["tests"] = f"{count}: {verdict}"
    (site.folder / "observed.json").write_text(json.dumps(observed, indent=2))
    return Day(observed, {end["id"] for end in ends})


def _differences(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    return [f"{name}: {value} became {after[name]}" for name, value in before.items() if after[name] != value]
