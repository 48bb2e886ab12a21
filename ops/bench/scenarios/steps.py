"""Shell, SQL, command and generic agent steps, and a storm of failures with its mail."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from ..figures import Figure
from ..lab import Lab
from ..site import Site
from ..sizes import at_each_size, milliseconds

REPEATS = 9
ROWS_PER_JOB = 50
MAILS = 20


def run(lab: Lab) -> Iterator[Figure]:
    yield from at_each_size(lab, f"failing jobs and {ROWS_PER_JOB} times as many rows", 100, time_all)


def time_all(site: Site, size: int) -> dict[str, float]:
    return site.call(time_steps, size * ROWS_PER_JOB) | site.call(time_a_storm, size)


def time_steps(rows: int) -> dict[str, float]:
    """From the request for a run to the end of its bookkeeping, in one process."""
    from django.contrib.auth.models import User
    from django.db import connection

    from tasks_app import jobs

    from ._rows import multiply

    User.objects.create(username="first", is_active=False)
    multiply(User, rows, username="'user' || n", is_active="true")
    with connection.cursor() as cursor:
        cursor.execute("ANALYZE")
    agent = partial(jobs.GenericAgent, "auth.User", {"is_active": True}, limit=rows)
    steps = {
        "a shell step": (jobs.Shell("true"), REPEATS),
        "a shell step that prints a line for each row": (jobs.Shell(f"seq {rows}"), REPEATS),
        "an SQL step": (jobs.SQL("SELECT 1"), REPEATS),
        "an SQL step that selects each row": (jobs.SQL("SELECT * FROM auth_user"), 1),
        "a command step": (jobs.Command("apitoken", ["list"]), 1),
        "an agent updates each row": (agent("update", changes={"last_login": "now"}), 1),
        "an agent deletes each row": (agent("delete"), 1),
    }
    times = {
        name: milliseconds(partial(_run, jobs.define(name, steps=[step])), repeats)
        for name, (step, repeats) in steps.items()
    }
    if User.objects.count() != 1:
        raise RuntimeError("The agent has left some rows.")
    return times


def _run(job: Any) -> None:
    from tasks_app import jobs, testing

    jobs.run(job)
    testing.run_due()


def time_a_storm(size: int) -> dict[str, float]:
    from django.conf import settings
    from django.db import transaction

    from tasks_app import notifications
    from tasks_app.models import Notification

    settings.EMAIL_BACKEND = "django.core.mail.backends.locmem.EmailBackend"
    settings.ADMINS = [("Operations", "ops@example.com")]

    def report() -> None:
        for number in range(size):
            with transaction.atomic():
                notifications.report_failure(
                    "job", notifications.Subject(number, f"job {number}"), "Disk full."
                )

    times = {"report each failure": milliseconds(report)}
    times["mail them, or count them in a digest"] = milliseconds(notifications.send_pending)
    failures = Notification.objects.filter(kind="failure")
    if failures.unsent().exists() or failures.filter(delivery="sent").count() != min(size, MAILS):
        raise RuntimeError("The storm's mail has gone astray.")
    return times
