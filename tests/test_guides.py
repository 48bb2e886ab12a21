"""The tutorial and the guides, run as they are written. The one on webhooks is in limits/test_recipe.py."""

import re
import shlex
import shutil
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from django.contrib.auth.models import User
from django.core.management import call_command
from django.db import connection

from tasks_app.models import Beat, TaskRun, Worker, WorkerTask
from tasks_app.testing import run_due
from tests.support import journal
from tests.support.cluster import ROOT
from tests.support.waiting import wait_until
from tests.test_docs import blocks


def load(page):
    names = {"__name__": page.replace("-", "_")}
    exec("\n".join(blocks(f"docs/{page}.md", "python")), names)
    return SimpleNamespace(**names)


def commands(page):
    return [shlex.split(line) for line in "".join(blocks(f"docs/{page}.md", "sh")).splitlines()]


def installed(command):
    return [str(Path(sys.executable).with_name(command[0])), *command[1:]]


def output(cluster, command, env=None, cwd=None):
    ran = cluster.run(installed(command), env=env, cwd=cwd or cluster.folder)
    assert ran.returncode == 0, f"{command}\n{ran.stdout}{ran.stderr}"
    return ran.stdout + ran.stderr


@pytest.mark.once  # The shop has a database of its own.
def test_the_tutorial_builds_the_example(cluster):
    env, printed, services = {"DJANGO_SETTINGS_MODULE": None, "CELERY_BROKER_URL": None}, "", {}
    page = (ROOT / "docs/tutorial.md").read_text()
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", page, re.M | re.S):
        if language == "python":
            name, at_the_end, code = re.fullmatch(r"# (\S+)(, at the end)?\n(.*)", block, re.S).groups()
            assert (ROOT / "example" / name).read_text().endswith(code)
            with (cluster.folder / name).open("a" if at_the_end else "w") as file:
                file.write(code)
            continue
        for command in map(shlex.split, block.splitlines()):
            if command[0] == "celery":
                services[command[3]] = cluster.start(command[3], installed(command), env, cluster.folder)
            elif not {"pip", "createsuperuser", "runserver"}.intersection(command):
                printed += output(cluster, command, env)

    assert "Sent the receipt for order 1" in printed
    assert "Ran 1 test" in printed
    services["beat"].wait_for_log("beat: Starting")
    services["worker"].wait_for_log("Sales in 24 hours: 12.50")
    services["worker"].wait_for_log("Order matching query does not exist")
    services["worker"].wait_until(lambda: services["worker"].log.count("You paid 12.50.") == 2)

    example = shutil.copytree(ROOT / "example", cluster.folder / "example")
    output(cluster, ["python", "manage.py", "makemigrations", "--check", "shop"], env, example)


CELERY_PROJECT = {
    "manage.py": (ROOT / "example/manage.py").read_text(),
    "shop/__init__.py": (ROOT / "example/shop/__init__.py").read_text(),
    "shop/settings.py": """
import environ
SECRET_KEY = "test"
DATABASES = {"default": environ.Env().db()}
INSTALLED_APPS = ["django.contrib.auth", "django.contrib.contenttypes", "shop"]
""",
    "shop/tasks.py": """
from celery import shared_task

@shared_task
def greet(name):
    print(f"Hello, {name}")
""",
}


@pytest.mark.postgres
def test_moving_a_celery_project(cluster):
    env = {"DJANGO_SETTINGS_MODULE": None}
    (cluster.folder / "shop").mkdir()
    for name, code in CELERY_PROJECT.items():
        (cluster.folder / name).write_text(code)
    add_belfry, go_back = blocks("docs/moving-from-celery.md", "python")
    migrate, *checks = commands("moving-from-celery")

    def greet(name, settings=""):
        with (cluster.folder / "shop/settings.py").open("a") as file:
            file.write(settings)
        call = f"from shop.tasks import greet; greet.delay({name!r})"
        output(cluster, ["python", "manage.py", "shell", "-c", call], env)

    greet("before")
    greet("stored", add_belfry)
    output(cluster, migrate, env)
    greet("after", go_back)
    assert WorkerTask.objects.count() == 1

    command = installed(["celery", "-A", "shop", "worker", "--concurrency=1", "--without-mingle"])
    worker = cluster.start("worker", command, env, cluster.folder)
    for name in "before", "stored", "after":
        worker.wait_for_log(f"Hello, {name}")
    wait_until(TaskRun.objects.filter(type="shop.tasks.greet", status="succeeded").exists)
    for check in checks:
        output(cluster, check, env)


@pytest.mark.once
def test_fanning_out(db, mailoutbox):
    guide = load("fan-out")
    *_, gone = [User.objects.create(username=name, email=f"{name}@example.com") for name in "abc"]
    guide.send_to_all()
    gone.delete()
    counting = guide.word_count.start({"pages": ["one two", "three"]})

    run_due(allow_failures=True)

    assert [mail.body for mail in mailoutbox] == ["We have moved.", "We have moved.", "2 sent, 1 failed"]
    assert counting.wait(0) == 3


@pytest.mark.once
def test_a_long_workflow(db, mailoutbox):
    guide = load("long-workflow")
    users = [
        User.objects.create(username=name, email=f"{name}@example.com", is_active=False) for name in "abc"
    ]
    paying, silent, leaving = map(guide.sign_up, users)
    assert guide.sign_up(users[0]).id == paying.id
    run_due()
    assert User.objects.filter(is_active=True).count() == 3

    guide.record_payment(users[0], "pay_1")
    guide.withdraw(users[2])
    call_command(*commands("long-workflow")[0][2:])
    run_due(after="11d")
    assert silent.status == "pending"
    run_due(after="3d")

    assert (paying.wait(0), silent.wait(0), leaving.status) == ("paid", "expired", "cancelled")
    assert list(User.objects.filter(is_active=True)) == users[:1]
    assert [mail.subject for mail in mailoutbox] == ["Welcome"] * 3 + ["Three days left"] * 2


SLOW_ROWS = """
from tasks_app.engine.tasks import cursors
from tests.support import journal

def note_done(cursor, key, note_done=cursors.Cursor._note_done):
    journal.note("row", key=key)
    if len(journal.entries("row")) == 3:
        journal.wait_at("deploy")
        cursor._save_at = 0  # As if that had taken a second.
    return note_done(cursor, key)

cursors.Cursor._note_done = note_done
"""


def test_a_data_migration_survives_a_deploy(cluster):
    (cluster.folder / "migrating.py").write_text("\n".join(blocks("docs/data-migration.md", "python")))
    (cluster.folder / "slow_rows.py").write_text(SLOW_ROWS)
    env = {"SCHEDULER_IMPORTS": "migrating,slow_rows", "PYTHONPATH": f"{ROOT}:{cluster.folder}"}
    users = User.objects.bulk_create(User(username=n, email=f"User{n}@Example.com") for n in range(10))
    old = cluster.worker(concurrency=1, env=env)
    output(cluster, ["python", "-c", "import scheduler_project.setup, migrating; migrating.start()"], env)
    journal.wait_for("row", 3)

    old.signal(signal.SIGTERM)
    wait_until(Worker.objects.filter(is_stopping=True).exists)
    journal.open_gate("deploy")
    assert (old.wait(), len(journal.entries("row"))) == (0, 3)
    cluster.worker(concurrency=1, env=env)

    run = wait_until(TaskRun.objects.filter(final=True).first)
    assert (run.status, run.attempt, run.progress) == ("succeeded", 1, [users[-1].pk] * 2)
    assert [int(entry.key) for entry in journal.entries("row")] == [user.pk for user in users]
    assert sorted(user.email for user in User.objects.all()) == [f"user{n}@example.com" for n in range(10)]


@pytest.mark.once
def test_the_examples_of_checkpoints(db):
    page = load("checkpoints")
    handle = page.export.enqueue(3)
    page.create_teams.enqueue(2)

    run_due()

    assert (handle.wait(0), handle.progress, page.Group.objects.count()) == (3, (3, 3), 2)


@pytest.mark.once
def test_business_calendars(db):
    guide = load("business-calendars")
    table = re.findall(r"\| `(Cron.*)` \|", (ROOT / "docs/business-calendars.md").read_text())
    after = guide.datetime(2026, 12, 31, 12, tzinfo=guide.UTC)
    assert [str(eval(cell, vars(guide)).next_after(after).date()) for cell in table] == ["2027-01-04"] * 3

    guide.define_jobs()
    for command in commands("business-calendars"):
        call_command(*command[2:])

    assert sorted(run.result for run in run_due()) == [
        f"{what} for 2025-0{month}" for what in ("Paid", "Sent payslips") for month in (1, 2, 3)
    ]


WAITING_TASK = """
import time
from pathlib import Path

from django.db import connection
from tasks_app import current_task, task

@task(per_process=5)
def query_and_wait():
    connection.cursor().execute("SELECT 1")
    Path(f"started-{current_task().id}").touch()
    while not Path("go").exists():
        time.sleep(0.02)
"""


def start_waiting_tasks(cluster, command, count):
    """Start a worker, and return it once it runs that many tasks. They end when the file `go` exists."""
    (cluster.folder / "waiting.py").write_text(WAITING_TASK)
    env = {"SCHEDULER_IMPORTS": "waiting"}
    worker = cluster.start("worker", installed(command), env, cluster.folder)
    enqueue = (
        f"import scheduler_project.setup, waiting; waiting.query_and_wait.enqueue_many([{{}}] * {count})"
    )
    output(cluster, ["python", "-c", enqueue], env)
    worker.wait_until(lambda: len(list(cluster.folder.glob("started-*"))) == count)
    return worker


@pytest.mark.postgres
def test_kubernetes(cluster):
    manifests = yaml.safe_load_all("---\n".join(blocks("docs/kubernetes.md", "yaml")))
    migrate, *services = (each["spec"]["template"]["spec"]["containers"][0] for each in manifests)
    output(cluster, migrate["command"])
    beat = cluster.start("beat", installed(services[1]["command"]), cwd=cluster.folder)
    worker = start_waiting_tasks(cluster, services[0]["command"], 1)
    wait_until(Beat.objects.exists)  # Each probe is costly.
    for service in services:
        probe = installed(service["readinessProbe"]["exec"]["command"])
        wait_until(lambda probe=probe: cluster.run(probe).returncode == 0)

    worker.signal(signal.SIGTERM)
    beat.signal(signal.SIGTERM)
    worker.wait_for_log("Warm shutdown")
    assert worker.running
    (cluster.folder / "go").touch()

    assert (worker.wait(), beat.wait()) == (0, 0)
    assert TaskRun.objects.get().status == "succeeded"


@pytest.mark.postgres
def test_sizing_connections(cluster):
    estimate = load("connections").connections
    rows = re.findall(r"\| (\d+) \| (\d+) \| (\d+) \|", (ROOT / "docs/connections.md").read_text())
    assert [estimate(int(row[0]), int(row[1])) for row in rows] == [int(row[2]) for row in rows] != []

    def count():
        with connection.cursor() as cursor:
            cursor.execute(*blocks("docs/connections.md", "sql"))
            return cursor.fetchone()[0]

    before = count()
    worker = ["celery", "--app=scheduler_project", "worker", "--concurrency=2", "--without-mingle"]
    start_waiting_tasks(cluster, worker, 10)

    # The connection that enqueued them takes a moment to go.
    wait_until(lambda: 10 < count() - before <= estimate(processes=2, threads=5))
