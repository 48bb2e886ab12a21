import pytest

from tasks_app.engine import control
from tasks_app.exceptions import LimitReached, WrongState
from tasks_app.models import TaskRun, WorkerTask
from tasks_app.testing import run_due
from tests.sample.basics import add, fail


@pytest.mark.django_db
def test_each_run_gets_its_own_task_or_its_own_refusal(monkeypatch):
    monkeypatch.setattr(control, "RETRY_CHUNK", 4)
    single = fail.using(name="single", maximum_parallel_instances=1)
    runs = []
    for task in fail.using(queue="q", priority=3), single, single, fail, fail.using(name="n"):
        task.enqueue(f"Number {len(runs)}.")
        runs += run_due(allow_failures=True)
    add.enqueue(1)
    [success], crowded_out = run_due(), runs.pop(2)

    answers = control.retry_many([run.pk for run in (*runs, *runs, crowded_out, success)] + [0])

    refusals = [type(answers[run_id]) for run_id in (crowded_out.pk, success.pk, 0)]
    assert refusals == [LimitReached, WrongState, WrongState]
    assert {task.pk: (task.data, task.name, task.options) for task in WorkerTask.objects.all()} == {
        answers[run.pk]: (run.data, run.name, run.options) for run in runs
    }
    retried = TaskRun.objects.exclude(retried_as=None).values_list("id", "retried_as")
    assert dict(retried) == {run.pk: answers[run.pk] for run in runs}
