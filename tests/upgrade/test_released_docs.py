"""Programs that follow the docs of a release still work, but for what the changelog names."""

import ast
import json
import re
import sys

import pytest

from tests.support.cluster import ROOT
from tests.test_docs import blocks
from tests.upgrade.release import only_from, unpack

pytestmark = pytest.mark.once

# These need a project around them. The test of the tutorial's project runs the first, and uses the second.
NOT_ALONE = "tutorial.md", "testing.md"
IN_THE_CHANGELOG = {("tasks_app.beat", "Scheduler", "Model")}  # It came from django-celery-beat's scheduler.
# What the examples take for granted.
GIVEN = """
from datetime import UTC, datetime
from types import SimpleNamespace

from celery import shared_task
from django.contrib.auth.models import User
from django.urls import include, path

from tasks_app import Rate, current_task, jobs, task
from tasks_app.models import JobVersion
from tasks_app.schedules import After, Calendar

INSTALLED_APPS, request = [], SimpleNamespace(user="ada")


@shared_task(name="shop.tasks.send_invoice")
def send_invoice(order_id): ...


@task
def send_report(day): ...


def make_what_they_name():
    User.objects.create(username=request.user)
    for name in "sync", "extract":
        jobs.define(name, steps=[jobs.Call(send_report, day=name)])
    jobs.define("monthly", schedule="0 0 1 * *", steps=[jobs.Call(send_report, day="first")])
"""
# Where an example speaks of the reader's own project or history, it gets what the test has.
ADAPTED = {
    "from shop.tasks import": "from given import",
    'model="shop.Order"': 'model="auth.User"',
    '{"status": "open", "created": ': '{"is_active": True, "date_joined": ',
    '{"status": "closed", "closed_at": ': '{"is_active": False, "last_login": ',
    "expected_version=3": 'expected_version=jobs.get("nightly").version',
    "last_tuesday": "datetime.now(UTC)",
    '"2027-01-01", "2027-03-31"': '"2020-01-01", "2020-03-31"',
}
RUN_THE_PAGES = """
import json, sys, traceback, types
import scheduler_project.setup
import given

given.make_what_they_name()
for name, examples in json.load(open("pages.json")).items():
    page = sys.modules[name] = types.ModuleType(name)
    try:
        for code in examples:
            exec(compile(code, name, "exec"), vars(page))
            vars(page).pop("main", lambda: None)()
        print("Ran", name)
    except Exception:
        traceback.print_exc()
"""


@pytest.fixture
def pages(release, tmp_path):
    unpack(tmp_path, release, ["README.md", "docs"])
    return sorted(page for page in tmp_path.rglob("*.md") if page.name != "architecture.md")


def words(texts):
    return {word for text in texts for word in re.findall(r"--[\w-]+|\w+", text)}


def words_in_code(pages):
    return words(span for page in pages for span in re.findall(r"```.*?```|`[^`]+`", page.read_text(), re.S))


def sources(root):
    packages = "tasks_app", "scheduler_project"
    return [path.read_text() for package in packages for path in (root / package).rglob("*.py")]


def identifiers_in_strings(source):
    values = (node.value for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Constant))
    return words(value for value in values if isinstance(value, str) and " " not in value)


def test_each_name_argument_option_and_setting_in_the_docs_is_where_it_was(old, new, pages):
    documented = words_in_code(pages)
    before, now = ({*map(tuple, each.call("surface:describe"))} for each in (old, new))

    promised = {path for path in before if documented.issuperset(_names(path))}
    assert len(promised) > 500
    assert promised - now == IN_THE_CHANGELOG


def _names(path):
    return [word for word in path[1:] if not word.startswith(("argument ", "keyword"))]


def test_no_word_of_the_docs_has_left_the_source_without_the_changelog_naming_it(installed, release, pages):
    """This also covers what no signature shows, such as keys, statuses, metrics and the ids of checks."""
    in_release = set().union(*map(identifiers_in_strings, sources(installed(release).root)))
    promised = words_in_code(pages) & in_release

    assert len(promised) > 200
    assert sorted(promised - words(sources(ROOT)) - words_in_code([ROOT / "CHANGELOG.md"])) == []


def adapted(code):
    for theirs, ours in ADAPTED.items():
        code = code.replace(theirs, ours)
    return code


def definitions(code):
    """The part of a page that a worker imports. The rest is what its reader would type into a shell."""
    declares = re.compile(r"(from|import|def|async|class|@)|.*(Workflow|JobQueue|\.hooks|\.view)\(")
    statements = map(ast.unparse, ast.parse(code).body)
    return "\n".join(filter(declares.match, statements))


def test_the_examples_run(cluster, pages):
    examples = {
        f"page_{page.stem.replace('-', '_')}": ["from given import *", *map(adapted, found)]
        for page in pages
        if page.name not in NOT_ALONE and (found := blocks(page, "python"))
    }
    (cluster.folder / "given.py").write_text(GIVEN)
    (cluster.folder / "pages.json").write_text(json.dumps(examples))
    for name, found in examples.items():
        (cluster.folder / f"{name}.py").write_text(definitions("\n".join(found)))
    env = {"PYTHONPATH": f"{ROOT}:{cluster.folder}"}
    cluster.worker(env=env | {"SCHEDULER_IMPORTS": ",".join(examples)})

    ran = cluster.run([sys.executable, "-c", RUN_THE_PAGES], env=env, cwd=cluster.folder)

    assert ran.stdout.count("Ran page_") == len(examples) > 10, ran.stderr


@only_from("0.2.0")
def test_the_project_of_the_tutorial_passes_its_checks_and_its_tests(cluster, release, tmp_path):
    project = unpack(tmp_path, release, ["example"]) / "example"
    env = {"DJANGO_SETTINGS_MODULE": None, "CELERY_BROKER_URL": None}

    ran = cluster.run([sys.executable, "manage.py", "test"], env=env, cwd=project)

    assert ran.returncode == 0, ran.stderr
    assert "Ran 1 test" in ran.stderr
    assert "System check identified no issues" in ran.stdout + ran.stderr
