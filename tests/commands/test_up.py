"""`manage.py up` in a project of the user's own."""

import signal
import sys

import django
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


BARE_SETTINGS = """
import os
SECRET_KEY = "for tests only"
INSTALLED_APPS = ["shop", "tasks_app"]
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": os.environ["SHOP_DATABASE"]}}
TASKS = {"default": {"BACKEND": "tasks_app.django_tasks_backend.BelfryBackend"}}
CELERY_BEAT_SCHEDULE = {"greet": {"task": "shop.tasks.greet", "schedule": 0.5}}
CELERY_TASK_ROUTES = {"shop.tasks.routed": {"queue": "gpu"}}
"""
BARE_TASKS = f"""
import logging
from celery import shared_task
from {"django.tasks" if django.VERSION >= (6, 0) else "django_tasks"} import task as django_task
from tasks_app import task

@shared_task
def greet():
    print("greeted")

@shared_task
def routed(number):
    return number + 1

@task(queue="mail")
def ours():
    logging.getLogger(__name__).info("a line at INFO")
    return "ours"

@django_task
def djangos():
    print("Django's task ran")
"""
BARE_CALLS = """
from shop.tasks import *
from tasks_app.models import TaskRun
djangos.enqueue()
routed.delay_on_commit(0)
print(ours.enqueue().wait(60), (routed.s(1) | routed.s().set(durable=False))().get(timeout=60))
print(TaskRun.objects.get(type=ours.type).log)
"""


def test_a_project_with_no_celery_app_and_no_broker_runs_every_kind_of_task(cluster, project):
    (project / "config/__init__.py").write_text("")
    (project / "config/settings.py").write_text(BARE_SETTINGS)
    (project / "apps/shop/tasks.py").write_text(BARE_TASKS)
    cluster.env |= {"CELERY_BROKER_URL": None}
    assert cluster.run(manage(project, "migrate"), cwd=project).stderr == ""

    up = cluster.start(
        "up", manage(project, "up", "-c", 1, "--max-tasks-per-child", 50, "-n", "a@b"), cwd=project
    )
    calls = cluster.run(manage(project, "shell", "-v0", "-c", BARE_CALLS), cwd=project)

    assert (calls.stderr, calls.stdout.splitlines()[0]) == ("", "ours 3")
    assert "a line at INFO" in calls.stdout
    for line in ("a@b ready.", "greeted", "Django's task ran"):
        up.wait_for_log(line)
    assert any("--max-tasks-per-child" in process.cmdline() for process in up.family())
    up.signal(signal.SIGTERM)
    assert up.wait() == 0
