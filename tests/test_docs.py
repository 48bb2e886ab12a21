"""The README's commands and the docs' examples, run as they are written."""

import re
import shlex
import sys

import pytest

from tasks_app import conf
from tasks_app.models import Job, TaskRun
from tests.support.cluster import MANAGE, ROOT

pytestmark = pytest.mark.once
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def run_commands(cluster, page, env):
    """Run those that do something and return. The test's own worker stands in for `./ops/run` alone."""
    programs = {"./ops/run": MANAGE, ".venv/bin/python": [sys.executable]}
    outputs = []
    for line in "".join(blocks(page, "sh")).splitlines():
        program, *arguments = shlex.split(line)
        if program in programs and arguments:
            ran = cluster.run([*programs[program], *arguments], env=env, cwd=cluster.folder)
            assert ran.returncode == 0, f"{line}\n{ran.stderr}"
            outputs.append(ran.stdout)
    return "".join(outputs)


def test_the_readme_the_standalone_guide_and_the_pages_on_tasks(cluster):
    _settings, *examples = (
        blocks("README.md", "python")
        + blocks("docs/tasks.md", "python")
        + blocks("docs/concurrency.md", "python")
    )
    modules = {f"example{number}": code for number, code in enumerate(examples)}
    for name, code in [*modules.items(), ("shop", *blocks("docs/standalone.md", "python"))]:
        (cluster.folder / f"{name}.py").write_text(code)
    env = {"SCHEDULER_IMPORTS": ",".join([*modules, "shop"]), "PYTHONPATH": f"{ROOT}:{cluster.folder}"}
    cluster.worker(env=env)

    assert "Filesystem" in run_commands(cluster, "README.md", env)
    standalone = run_commands(cluster, "docs/standalone.md", env)
    assert "Sent invoice 42" in standalone
    assert "Sent invoice 7" in standalone
    mains = "".join(f"; import {name}; {name}.main()" for name, code in modules.items() if "main()" in code)
    ran = cluster.python(f"import scheduler_project.setup{mains}", env)
    assert (ran.returncode, ran.stdout) == (0, "Sent invoice 42\n"), ran.stderr
    assert set(Job.objects.values_list("name", flat=True)) == {"clock", "invoices", "nightly"}
    assert not TaskRun.objects.filter(status="failed").exists()


def test_every_link_between_pages_leads_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\(([^)#:]+)[#)]", page.read_text())]
    assert links
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []


def test_the_reference_lists_every_setting_and_command():
    commands = [path.stem for path in ROOT.glob("*/management/commands/[a-z]*.py")]
    reference = (ROOT / "docs/reference.md").read_text()
    assert [name for name in [*conf.declared, *commands] if f"`{name}" not in reference] == []


def test_every_module_that_the_architecture_names_exists():
    page = (ROOT / "docs/architecture.md").read_text().partition("## Working on Belfry")[0]
    named = [ROOT / "tasks_app" / name for name in re.findall(r"`(\w+(?:/\w+)+)`", page)]
    assert named
    assert [path for path in named if not (path.is_dir() or path.with_suffix(".py").exists())] == []
