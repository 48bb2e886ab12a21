"""`tasks_app.testing`, used as people who write tasks use it."""

from datetime import timedelta
from decimal import Decimal

import pytest
from django.contrib.auth.models import Group
from django.test import TestCase
from django.utils import timezone

from tasks_app import Task, TaskFailed, jobs, signals
from tasks_app.engine.publisher import Publisher
from tasks_app.exceptions import InvalidInput, UnknownTaskType
from tasks_app.models import WorkerTask
from tasks_app.testing import assert_enqueued, assert_not_enqueued, enqueued, run_due
from tests.sample.adopted import double
from tests.sample.basics import add, echo, echo_later, fail
from tests.sample.flows import patient
from tests.sample.unruly import write_group


@pytest.mark.once
@pytest.mark.django_db
class TestAssertions:
    def test_enqueued_lists_due_and_later_tasks_in_order(self):
        later = add.using(run_after=timedelta(hours=1), name="n", queue="q", priority=3).enqueue(1)
        now = echo.enqueue("x")

        first, second = enqueued()

        assert (first.id, first.arguments, first.name) == (later.id, {"a": 1}, "n")
        assert (first.queue, first.priority) == ("q", 3)
        assert first.run_after > timezone.now() + timedelta(minutes=50)
        assert (second.id, second.run_after) == (now.id, None)
        assert enqueued(echo) == enqueued(echo.type) == [second]

    def test_a_call_matches_however_its_arguments_are_spelled(self):
        handle = add.enqueue(1)

        found = [assert_enqueued(add), assert_enqueued(add, 1, 0), assert_enqueued(add.type, a=1)]

        assert [each.id for each in found] == [handle.id] * 3
        assert_not_enqueued(add, 1, 2)
        assert_not_enqueued(echo)

    def test_a_celery_task_matches_by_the_values_that_it_will_get(self):
        Task.named(double.name).enqueue(Decimal("1.10"))

        assert assert_enqueued(double.name, Decimal("1.10")).arguments == {"amount": Decimal("1.10")}
        assert_not_enqueued(double.name, Decimal(2))

    def test_a_failed_assertion_shows_what_waits(self):
        add.enqueue_many([{"a": 1}, {"a": 1}])

        with pytest.raises(AssertionError, match=r"add\(a=2\) to be enqueued once.*0.*\n.*add\(a=1\)"):
            assert_enqueued(add, 2)
        with pytest.raises(AssertionError, match="found 2"):
            assert_enqueued(add, 1)
        with pytest.raises(AssertionError, match="found 2"):
            assert_not_enqueued(add)

    def test_a_typo_cannot_make_an_assertion_pass(self):
        with pytest.raises(UnknownTaskType):
            assert_not_enqueued("tests.sample.basics.ad")
        with pytest.raises(InvalidInput, match="no argument 'c'"):
            assert_not_enqueued(add, a=1, c=1)


@pytest.mark.django_db
class TestInATransaction:
    def test_retries_limits_and_priorities_apply(self):
        fail.using(attempts=2, priority=1).enqueue(until_attempt=2)
        limited = add.using(max_running=1).enqueue_many({"a": number} for number in range(3))
        coroutine = echo_later.enqueue("x")

        runs = run_due()

        assert runs[0].type == fail.type
        assert [run.status for run in runs if run.type == fail.type] == ["failed", "succeeded"]
        assert [handle.wait() for handle in limited] == [0, 1, 2]
        assert coroutine.wait() == ["x", coroutine.id]
        assert enqueued() == []

    def test_a_final_failure_is_raised_with_its_traceback_after_all_have_run(self):
        fail.enqueue("Oh no.")
        other = add.enqueue(1)

        with pytest.raises(TaskFailed, match=r"(?s)Oh no\..*basics\.py"):
            run_due()

        assert other.status == "succeeded"

    def test_writes_are_kept_or_undone_and_no_failed_query_breaks_the_test(self):
        write_group.enqueue("kept", then="fail")
        write_group.using(atomic=True).enqueue("undone", then="fail")
        write_group.enqueue("kept")
        write_group.using(atomic=True).enqueue("also undone", then="bad SQL")
        write_group.enqueue("bad", then="bad SQL")
        write_group.using(atomic=True).enqueue("atomic")

        runs = run_due(allow_failures=True)

        assert [run.status for run in runs] == ["failed"] * 5 + ["succeeded"]
        assert "IntegrityError" in runs[2].error
        assert set(Group.objects.exclude(name="bad").values_list("name", flat=True)) == {"kept", "atomic"}

    def test_later_tasks_and_other_queues_wait_until_asked_for(self):
        add.using(run_after=timedelta(hours=1)).enqueue(1)
        add.using(queue="other").enqueue(2)

        assert run_due("default") == []
        assert [run.result for run in run_due(after=timedelta(minutes=59))] == [2]
        assert [run.result for run in run_due(after=timedelta(minutes=1))] == [1]

    def test_a_job_runs_all_its_steps(self):
        run = jobs.run(jobs.define("sums", steps=[jobs.Call(add, a=1), jobs.Call(add, a=2)]))

        assert [each.result for each in run_due()] == [1, 2]
        assert jobs.get_run(run).status == "succeeded"

    def test_the_deadline_of_a_workflow_comes_nearer_too(self):
        handle = patient.start({"seconds": 14 * 86400, "on_deadline": "continue"})
        run_due()

        run_due(after=timedelta(days=13))
        assert handle.status == "pending"
        run_due(after=timedelta(days=1))
        assert handle.status == "done"

    def test_an_unknown_type_is_an_error(self):
        WorkerTask.objects.create(type="gone.away", data={})

        with pytest.raises(UnknownTaskType, match=r"gone\.away"):
            run_due()


class InADjangoTestCase(TestCase):
    def test_what_waits_for_the_commit_happens(self):
        heard = []

        def listen(sender, **_):
            heard.append(sender)

        signals.task_succeeded.connect(listen)
        self.addCleanup(signals.task_succeeded.disconnect, listen)
        write_group.enqueue("first", then="enqueue")

        assert [run.result for run in run_due()] == [None, 3]
        assert heard == [write_group.type, add.type]


def test_outside_a_transaction_it_runs_without_the_broker(transactional_db, monkeypatch):
    write_group.enqueue("first", then="enqueue")
    messages = []
    monkeypatch.setattr(Publisher, "send", lambda *arguments: messages.append(arguments))

    assert [run.result for run in run_due()] == [None, 3]
    assert messages == []
