"""Each management command as a process of its own, a crontab's import, and the three purges."""

import subprocess
import sys
from collections.abc import Iterator
from datetime import timedelta
from functools import partial

from ..figures import Figure
from ..lab import Lab
from ..site import Site
from ..sizes import at_each_size, milliseconds

# The expired rows for each job.
TASK_RUNS = 200
OTHER_OLD_ROWS = 10

COMMANDS = (
    "schedule_task tasks_app.hello",
    "schedule_task --shell date --every 1h",
    "jobs list",
    "jobs history first",
    "scheduler summary",
    "scheduler tick",
    "apitoken list",
    "import_crontab crontab",
    "purgelogs",
    "purgeversions",
    "purgemessages",
)


def run(lab: Lab) -> Iterator[Figure]:
    yield from at_each_size(lab, "jobs and crontab lines", 200, time_commands)


def time_commands(site: Site, size: int) -> dict[str, float]:
    site.call(fill, size)
    site.sql("VACUUM ANALYZE")
    lines = (f"{n % 60} {n % 24} 29 2 * /srv/bin/report-{n} --all >>/tmp/report.log\n" for n in range(size))
    (site.folder / "crontab").write_text("MAILTO=ops@example.com\n" + "".join(lines))
    times = {command: milliseconds(partial(manage, site, command)) for command in COMMANDS}
    if left := site.call(count_expired):
        raise RuntimeError(f"The purges have left {left:,} rows.")
    return times


def manage(site: Site, command: str) -> str:
    program = [sys.executable, "-c", "from scheduler_project.cli import main; main()", *command.split()]
    ended = subprocess.run(program, env=site.environment, cwd=site.folder, capture_output=True, text=True)
    if ended.returncode:
        raise RuntimeError(f"`{command}` failed: {ended.stderr}")
    return ended.stdout


def fill(size: int) -> None:
    from django.db.models import F
    from django.utils import timezone

    from tasks_app import jobs, models, testing

    from ._rows import multiply

    first = jobs.define("first", steps=[jobs.Shell("exit 1")])
    jobs.run(first)
    testing.run_due(allow_failures=True)
    jobs.define_many(
        {"name": f"job {n}", "schedule": f"{n % 60} {n % 24} 29 2 *", "steps": [jobs.Shell(f"sync {n}")]}
        for n in range(size)
    )
    long_ago = f"'{timezone.now() - timedelta(days=400)}'::timestamptz + n * interval '1 ms'"
    unowned = {"owner_kind": "NULL", "owner_id": "NULL", "status": "'succeeded'", "traceback": "''"}
    multiply(models.TaskRun, size * TASK_RUNS, task_id="1000000 + n", finished_at=long_ago, **unowned)
    count = size * OTHER_OLD_ROWS
    multiply(models.JobRun, count, triggered_at=long_ago, started_at=long_ago, finished_at=long_ago)
    multiply(models.Notification, count, created_at=long_ago, delivery="'sent'")
    replaced = {"valid_from": long_ago, "valid_to": f"{long_ago} + interval '1 ms'"}
    multiply(models.JobVersion, count, job_id=str(first.pk), version="1 + n", **replaced)
    models.JobVersion.objects.filter(job=first, valid_to=None).update(version=F("version") + count + 1)
    models.Job.objects.filter(pk=first.pk).update(version=F("version") + count + 1)


def count_expired() -> int:
    from django.utils import timezone

    from tasks_app import retention

    rules = retention.expired_logs, retention.expired_versions, retention.expired_messages
    return sum(expired.count for rule in rules for expired in rule(timezone.now()))
