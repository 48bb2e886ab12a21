"""Waiting tasks follow the limits that the code declares now, and keep those that their calls chose."""

from datetime import timedelta

import pytest
from django.db.models import F

from tasks_app import Concurrency, Rate, jobs, scheduler_db
from tasks_app.admin.forms.tasks import EnqueueForm
from tasks_app.api.tasks import Task
from tasks_app.core.options import TaskOptions
from tasks_app.engine.gate import declarations
from tasks_app.models import WorkerTask
from tasks_app.models.gate import DeclaredLimits
from tasks_app.testing import run_due
from tasks_app.workflows import Step, Workflow
from tests.sample.flow_control import rebuild, work
from tests.support.waiting import wait_until

pytestmark = pytest.mark.django_db

CUSTOMER = "{customer}"
HOURLY = [Rate(1, "1h")]


@pytest.fixture
def deploy(monkeypatch):
    """Declare `work` with other options in this process, and return that task."""

    def deploy(**options):
        monkeypatch.setattr(work.task_type, "options", TaskOptions().replace(**options).as_declared())
        return Task(work.task_type)

    yield deploy
    forget_worker()


def forget_worker():
    declarations._all_of_this_code.cache_clear()
    declarations._start_of_this_worker.cache_clear()


def start_worker():
    forget_worker()
    declarations.publish()


def lock(handles):
    return [scheduler_db.task_lock(handle.id, 1, 1) for handle in handles]


@pytest.mark.parametrize(
    ("limits", "more"), [([], 4), ([Rate(3, "1h")], 2), ([Rate(3, "1m")], 3), (HOURLY, 0)], ids=str
)
def test_held_tasks_follow_a_rate_that_is_removed_or_changed(deploy, limits, more):
    deploy(limits=HOURLY).enqueue_many([{}] * 5)
    assert len(run_due()) == 1
    deploy(limits=limits)
    assert len(run_due()) == more


@pytest.mark.parametrize(
    ("options", "started"),
    [
        ({}, [True, True, True]),
        ({"max_running": 1}, [True, False, False]),
        ({"limits": [Concurrency(1, key=CUSTOMER)]}, [True, False, True]),
        ({"limits": [Concurrency(1, key=lambda customer: customer % 2)]}, [True, False, False]),
        (
            {"limits": [Concurrency(1, key="{customer[id]}")]},
            [True, True, False],
        ),
    ],
)
def test_a_limit_that_replaces_another_holds(deploy, options, started):
    handles = deploy(max_running=2).enqueue_many({"customer": number} for number in (1, 1, 3))
    deploy(**options)
    assert lock(handles) == started


@pytest.mark.parametrize("chosen", [{}, {"priority": 1}, {"max_running": 9}], ids=str)
def test_a_first_limit_holds_for_waiting_tasks_until_it_is_removed_again(deploy, chosen):
    deploy().using(**chosen).enqueue_many({"customer": number} for number in (1, 1, 1, 2))
    deploy(limits=[Rate(1, "1h", key=CUSTOMER)])
    assert len(run_due()) == 2
    deploy()
    assert len(run_due()) == 2


def test_a_call_that_chose_no_limit_gets_none(deploy):
    unlimited = {"limits": [], "max_running": None, "maximum_parallel_instances": None}
    deploy(limits=HOURLY).using(**unlimited).enqueue_many([{}] * 3)
    assert len(run_due()) == 3


def test_a_first_limit_that_the_arguments_cannot_key_holds_no_task_up(deploy):
    deploy().enqueue_many([{"customer": 1}] * 2)
    deploy(limits=[Rate(1, "1h", key="{customer[id]}")])
    assert len(run_due()) == 2


def test_order_and_uniqueness_stay_when_a_limit_goes(deploy):
    declared = deploy(limits=[Concurrency(9)], ordered=CUSTOMER, unique="{value}")
    declared.enqueue_many({"value": value} for value in "aab")
    deploy()
    assert [run.result for run in run_due()] == ["a", "b"]


def test_what_a_call_chose_stays_with_it(deploy):
    deploy(limits=HOURLY, max_running=1).using(limits=HOURLY).enqueue_many([{}] * 3)
    deploy()
    assert len(run_due()) == 1
    assert [task.max_running for task in WorkerTask.objects.all()] == [None, None]


def test_a_job_s_step_follows_its_task(deploy):
    job = jobs.define("job", steps=[jobs.Call(deploy(limits=HOURLY))], overlap="allow")
    jobs.run(job), jobs.run(job)
    deploy()
    assert len(run_due()) == 2


def test_a_row_of_the_last_release_keeps_its_limits(deploy):
    deploy(limits=HOURLY).enqueue_many([{}] * 2)
    WorkerTask.objects.update(options={"limits": [{"size": 1, "per": 3600}]})
    deploy()
    assert len(run_due()) == 1


def test_the_worker_that_started_last_decides_until_it_is_gone(deploy, monkeypatch):
    old = deploy(limits=HOURLY)
    start_worker()
    old_start = declarations._start_of_this_worker() - 1
    DeclaredLimits.objects.update(worker_started=old_start)
    deploy()
    start_worker()

    deploy(limits=HOURLY)  # From here on, this process is the old worker again.
    declarations._all_of_this_code.cache_clear()
    with monkeypatch.context() as patch:
        patch.setattr(declarations, "_start_of_this_worker", lambda: old_start)
        declarations.publish()
        old.enqueue_many([{}] * 3)
        assert len(run_due()) == 3

        DeclaredLimits.objects.update(renewed=F("renewed") - timedelta(hours=1).total_seconds())
        declarations.publish()
        old.enqueue_many([{}] * 3)
        assert len(run_due()) == 1


def test_a_real_worker_lifts_a_limit_that_its_code_does_not_have(cluster, deploy):
    handles = deploy(limits=HOURLY).enqueue_many([{}] * 4)
    start_worker()
    assert len(run_due()) == 1

    cluster.worker()

    wait_until(lambda: all(handle.status == "succeeded" for handle in handles))


def test_enqueueing_again_in_the_admin_chooses_no_declared_limit(deploy, rf, admin_user):
    deploy(limits=HOURLY).using(max_running=3).enqueue()
    [run] = run_due()
    request = rf.get("/")
    request.user = admin_user
    assert EnqueueForm(request, run).options.initial == {"max_running": 3}


def test_a_workflow_s_waiting_step_follows_its_limit():
    def run_three(size):
        limited = Workflow("deployed", [Step(rebuild, limits=[Rate(size, "1h", key="{edit}")])])
        return [limited.start({"edit": "a"}) for _ in range(3)]

    runs = run_three(1)
    run_due()
    assert [run.status == "done" for run in runs] == [True, False, False]

    runs += run_three(5)
    run_due()
    assert [run.status == "done" for run in runs] == [True] * 5 + [False]
