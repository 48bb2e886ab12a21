"""`manage.py up` in a project of the user's own."""

import signal
import sys

import pytest

from tests.support.waiting import wait_until

pytestmark = pytest.mark.postgres  # For its Redis.

TASKS = "from celery import shared_task\n\n@shared_task\ndef greet():\n    print({!r})\n"
FILES = {
    "manage.py": """
import os, sys
from django.core.management import execute_from_command_line
sys.path.append(os.path.join(os.path.dirname(__file__), "apps"))
os.environ["DJANGO_SETTINGS_MODULE"] = "config.settings"
execute_from_command_line()
""",
    "config/__init__.py": "from config.queue import celery_app",
    "config/queue.py": """
from celery import Celery
celery_app = Celery("not a module's name")
celery_app.config_from_object("django.conf:settings", namespace="CELERY")
celery_app.autodiscover_tasks()
""",
    "config/settings.py": """
import os
SECRET_KEY = "for tests only"
INSTALLED_APPS = ["django.contrib.auth", "django.contrib.contenttypes", "shop"]
INSTALLED_APPS += ["tasks_app", "django_celery_beat"]
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": os.environ["SHOP_DATABASE"]}}
CELERY_BEAT_SCHEDULER = "tasks_app.beat.Scheduler"
CELERY_BEAT_SCHEDULE = {"greet": {"task": "shop.tasks.greet", "schedule": 0.5}}
""",
    "apps/shop/__init__.py": "",
    "apps/shop/tasks.py": TASKS.format("first words"),
}


@pytest.fixture
def project(cluster):
    """The project lies below a folder whose name a watcher would ignore within it."""
    root = cluster.folder / "node_modules" / "project"
    for name, text in FILES.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    cluster.env |= {"SHOP_DATABASE": root / "db.sqlite3", "DJANGO_SETTINGS_MODULE": None}
    return root


def manage(project, *words):
    return [sys.executable, project / "manage.py", *words]


def test_it_runs_a_worker_and_a_beat_and_follows_the_code(cluster, project):
    unmigrated = cluster.run(manage(project, "up"), cwd=cluster.folder)
    assert (unmigrated.returncode, "Run the `migrate` command first" in unmigrated.stderr) == (1, True)
    assert cluster.run(manage(project, "migrate"), cwd=project).stderr == ""
    tasks = project / "apps/shop/tasks.py"

    up = cluster.start("up", manage(project, "up", "--reload", "--concurrency=1"), cwd=project)
    up.wait_for_log("first words")

    tasks.write_text("def broken(")
    up.wait_for_log("Waiting for a change of code")
    assert "SyntaxError" in up.log

    tasks.write_text(TASKS.format("second thoughts"))
    up.wait_for_log("second thoughts")

    up.signal(signal.SIGINT)
    assert up.wait() == 0
    wait_until(lambda: not up.family())


def test_what_is_missing_is_named(cluster, project):
    no_folder = cluster.run(manage(project, "up", "--reload", "nowhere"), cwd=project)
    assert "nowhere, which is not a folder" in no_folder.stderr

    (project / "config/__init__.py").write_text("")
    assert "has loaded no Celery app" in cluster.run(manage(project, "up"), cwd=project).stderr
