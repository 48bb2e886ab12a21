"""The worked examples give the results that their pages state, and the Python API's page fits the code."""

import doctest
import inspect
import re
from importlib import import_module

import pytest

from tasks_app.models import Job, JobRun, TaskRun
from tasks_app.testing import run_due
from tasks_app.workflows import WorkflowHandle
from tests.support.cluster import MANAGE, ROOT
from tests.support.waiting import wait_until
from tests.test_docs import blocks
from tests.test_guides import load

SESSIONS = blocks("docs/flow-control.md", "pycon")


@pytest.mark.parametrize("session", SESSIONS, ids=["rate", "order", "fairness", "uniqueness", "debounce"])
def test_flow_control(db, session):
    example = doctest.DocTestParser().get_doctest(session, vars(load("flow-control")), "the page", None, 0)

    assert doctest.DocTestRunner().run(example) == (0, session.count(">>>"))


CALLS_OF_THE_OLD_CODE = """
import scheduler_project.setup
from shop.tasks import checkout, make_thumbnail, refund, send_receipt
from tasks_app.testing import run_due

run = checkout.start({"order": 42})
run_due()
run.send_event("payment", {})
send_receipt.enqueue(42)
refund.enqueue(5)
make_thumbnail.enqueue(7)
print(run.id)
"""


@pytest.mark.once
def test_the_new_code_finishes_what_the_old_code_began(cluster):
    page = "docs/rolling-deploys.md"
    (cluster.folder / "shop").mkdir()
    env = {"SCHEDULER_IMPORTS": "shop.tasks", "PYTHONPATH": f"{ROOT}:{cluster.folder}"}

    def deploy(version):
        code = [block for block in blocks(page, "python") if block.startswith(f"# {version}\n")]
        (cluster.folder / "shop/tasks.py").write_text("\n".join(code))

    deploy("Before")
    began = cluster.python(CALLS_OF_THE_OLD_CODE, env)
    assert began.returncode == 0, began.stderr

    deploy("After")
    lines = map(str.split, (ROOT / page).read_text().splitlines())
    checks = [words[2:] for words in lines if words[:2] == ["python", "manage.py"]]
    assert len(checks) == 2
    for check in checks:
        ran = cluster.run([*MANAGE, *check], env=env)
        assert ran.returncode == 0, ran.stdout + ran.stderr
    cluster.worker(concurrency=1, env=env)

    assert WorkflowHandle(began.stdout.strip()).wait(60) == "Shipped stock for 42 with label 42"
    runs = TaskRun.objects.filter(type__startswith="shop.tasks.")
    wait_until(lambda: runs.count() == 3)
    assert {run.result for run in runs} == {"Receipt 42 in en", "Refunded 500 cents", "Resized 7"}


@pytest.mark.once
def test_the_examples_of_observability_and_of_the_python_api(db):
    handle = load("observability").import_rows.enqueue([4, 5, 6])
    load("python-api").main()

    assert [run.status for run in run_due()] == ["succeeded"] * 2
    assert (handle.progress, Job.objects.get().name) == ((3, 3), "sync")


def parameters_of(function):
    return [(each.name, each.kind, each.default) for each in inspect.signature(function).parameters.values()]


@pytest.mark.once
@pytest.mark.parametrize("module_name", ["", ".jobs", ".schedules", ".workflows", ".testing"])
def test_the_python_api_lists_every_public_name_with_its_parameters(module_name):
    module = import_module(f"tasks_app{module_name}")
    page = (ROOT / "docs/python-api.md").read_text()
    section = page.split(f"## `{module.__name__}`\n")[1].split("\n## ")[0]
    first_cells = "".join(re.findall(r"^\| (`.*?) \|", section, re.M))
    listed = dict(re.findall(r"`(\w+)(\(.*?\))?`", first_cells))

    assert sorted(listed) == sorted(module.__all__)
    for name, parameters in listed.items():
        if parameters:
            stated = eval(f"lambda {parameters[1:-1]}: None", {"JobRun": JobRun})
            assert parameters_of(stated) == parameters_of(getattr(module, name)), name
