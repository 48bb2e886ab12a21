"""The applications. Each has its settings and its work in the folder of its name under `sites`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Application:
    name: str
    requirements: tuple[str, ...]
    celery_app: str
    has_beat: bool
    manage: tuple[str, ...] = ("python", "-m", "django")
    celery: tuple[str, ...] = ("celery",)
    set_up: tuple[tuple[str, ...], ...] = (("migrate", "--no-input"),)
    shell: tuple[str, ...] = ("shell",)
    worker_options: tuple[str, ...] = ()
    tests: tuple[str, ...] = ()  # Arguments of its `test` command, where its package has tests.


APPLICATIONS = [
    Application(
        "weblate",
        ("weblate[postgres]==2026.10.1",),
        "weblate.utils",
        has_beat=True,
        worker_options=("--queues=celery,notify,memory,translate,backup",),
    ),
    Application("pretix", ("pretix==2026.10.1",), "pretix.celery_app", has_beat=False),
    Application(
        "nautobot",
        ("nautobot==3.3.0", "factory-boy", "time-machine"),
        "nautobot.core.celery",
        has_beat=True,
        manage=("nautobot-server",),
        celery=("nautobot-server", "celery"),
        tests=(
            "nautobot.extras.tests.test_jobs.JobButtonReceiverTransactionTest",
            "nautobot.extras.tests.test_jobs.JobFileOutputTest",
            "nautobot.extras.tests.test_jobs.JobResultEnqueueJobCase",
            "nautobot.extras.tests.test_jobs.RunJobManagementCommandTest",
            "nautobot.extras.tests.test_jobs.ScheduledJobIntervalTestCase",
        ),
    ),
    Application(
        "pretalx",
        ("pretalx[postgres]==2026.2.1", "faker", "freezegun", "redis"),
        "pretalx.celery_app",
        has_beat=False,
        shell=("shell", "--unsafe-disable-scopes"),
    ),
    Application(
        "mayan",
        ("mayan-edms==4.12.2", "psycopg[binary]", "redis"),
        "mayan",
        has_beat=True,
    ),
]
