from datetime import UTC, datetime, timedelta

import pytest
from django.utils import timezone

from tasks_app import InvalidInput, TaskHandle
from tasks_app import scheduler_db as tasks
from tasks_app.engine.tasks import task_locks
from tasks_app.models import FutureTask, Worker, WorkerTask
from tasks_app.scheduler_db import locks
from tests.sample.basics import add, echo, fail
from tests.sample.cron_entries import sweep

pytestmark = pytest.mark.django_db
LATER = "2040-01-01 09:00:00"


@pytest.fixture(autouse=True)
def new_process(monkeypatch):
    monkeypatch.setattr(locks, "_keys_used", {})


def backdate(task_id, **ages):
    times = {column: timezone.now() - timedelta(seconds=age) for column, age in ages.items()}
    WorkerTask.objects.filter(id=task_id).update(**times)


def expire(task_id):
    backdate(task_id, lock_update_time=301)
    assert tasks.task_unlock_expired()


def test_a_task_of_any_type_comes_back_as_it_was_added():
    data = {"text": "Zoë 🔔", "nested": {"list": [1, None]}}
    first, second = tasks.task_add("Unknown", data, name="n", attempts=0), tasks.task_add("Other", {})

    task = tasks.task_get(first)
    assert datetime.fromisoformat(task.pop("create_time"))
    unlocked = {"lock_key": 0, "lock_time": "", "lock_update_time": ""}
    assert task == {"task_id": first, "name": "n", "type": "Unknown", "data": data, "attempts": 1, **unlocked}
    assert tasks.task_list("Other") == [{"task_id": second, "name": None, "type": "Other"}]
    assert tasks.task_list_unlocked() == [first, second]
    assert tasks.task_delete(first)
    assert tasks.task_delete(first)
    assert tasks.task_get(first) == {}


def test_workers_run_what_is_added_but_not_what_is_locked_by_hand(run_due):
    free, taken = (tasks.task_add(add.type, {"a": 1, "b": 2}) for _ in range(2))
    tasks.task_lock(taken, 1, 1)
    run_due()
    assert (TaskHandle(free).wait(0), TaskHandle(taken).status) == (3, "running")


def test_a_known_type_keeps_its_options():
    assert WorkerTask.objects.get(id=tasks.task_add(sweep.type, {})).queue == "housekeeping"


@pytest.mark.once
@pytest.mark.parametrize(
    ("function", "arguments", "cause"),
    [
        (tasks.task_add, ("", {}), "type"),
        (tasks.task_add, ("T", None), "must be a mapping"),
        (tasks.task_add, ("T", {"when": timedelta()}), "'when'"),
        (tasks.task_add, (add.type, {}), "needs the argument 'a'"),
        (tasks.task_add, ("T", {}, None, -1), "attempts"),
        (tasks.task_get, (None,), "task_id"),
        (tasks.task_delete, ("first",), "task_id"),
        (tasks.task_lock, (1, 1000, 1), "node_id"),
        (tasks.task_lock, (1, 1, 0), "pid"),
        (tasks.task_lock_update, ([],), "at least one"),
        (tasks.task_lock_update, ("12",), "list"),
        (tasks.future_task_add, ("whenever", "T", {}), "not a time"),
        (tasks.future_task_add, (None, "T", {}), "execution_time"),
        (tasks.future_task_to_execute, (None, 1), "node_id"),
    ],
)
def test_bad_arguments_are_refused(function, arguments, cause):
    with pytest.raises(InvalidInput, match=cause):
        function(*arguments)
    assert tasks.task_list() == tasks.future_task_list() == []


def test_the_limit_counts_by_type_or_by_type_and_name():
    tasks.future_task_add(LATER, "T", {}, name="a")
    assert tasks.task_lock(tasks.task_add("T", {}, name="a", maximum_parallel_instances=1), 1, 1)
    assert tasks.task_add("T", {}, name="a", maximum_parallel_instances=1) == -1
    assert tasks.task_add("T", {}, name="b", maximum_parallel_instances=1) > 0
    assert tasks.task_add("T", {}, maximum_parallel_instances="2") == -1
    assert tasks.task_add("T", {}, maximum_parallel_instances="many") > 0
    assert tasks.future_task_add(LATER, "T", {}, maximum_parallel_instances=2) > 0
    assert tasks.future_task_add(LATER, "T", {}, maximum_parallel_instances=2) == -1


def test_a_waiting_retry_counts_and_can_be_deleted(run_due):
    retrying = fail.using(attempts=2, backoff=3600).enqueue()
    run_due()
    assert tasks.task_add(fail.type, {}, maximum_parallel_instances=1) == -1
    assert tasks.future_task_get(retrying.id)["attempts"] == 1
    tasks.task_delete(retrying.id)
    assert retrying.status == "cancelled"


def test_simultaneous_callers_share_neither_a_place_nor_a_lock(race):
    added = race(lambda _: tasks.task_add("T", {}, name="n", maximum_parallel_instances=2))
    assert added.count(-1) == 6
    assert race(lambda pid: tasks.task_lock(max(added), 1, pid)).count(True) == 1


def test_a_lock_by_hand_keeps_to_the_limit():
    first, second = echo.using(max_running=1).enqueue_many([{}, {}])
    assert tasks.task_lock(first.id, 1, 1)
    assert not tasks.task_lock(second.id, 1, 2)
    tasks.task_delete(first.id)
    assert tasks.task_lock(second.id, 1, 2)


def test_each_lock_costs_an_attempt_and_an_exhausted_task_fails_on_record():
    task_id = tasks.task_add("T", {}, attempts=2)
    assert tasks.task_lock(task_id, 7, 4321)
    assert tasks.task_lock(task_id, 7, 4321)
    assert not tasks.task_lock(task_id, 7, 1)
    assert not tasks.task_lock(task_id + 1, 7, 4321)
    assert tasks.task_get(task_id).items() >= {"lock_key": 100700004321, "attempts": 1}.items()

    expire(task_id)
    assert tasks.task_get(task_id).items() >= {"lock_key": 0, "lock_time": "", "attempts": 1}.items()
    assert tasks.task_lock(task_id, 7, 1)
    expire(task_id)
    assert tasks.task_get(task_id)["attempts"] == 0
    assert not tasks.task_lock(task_id, 7, 1)
    assert (tasks.task_get(task_id), TaskHandle(task_id).run.status) == ({}, "lost")


def test_a_heartbeat_keeps_a_lock():
    task_id = tasks.task_add("T", {})
    tasks.task_lock(task_id, 1, 1)
    backdate(task_id, lock_update_time=301)
    assert tasks.task_lock_update([task_id, task_id + 1])
    tasks.task_unlock_expired()
    assert tasks.task_list_unlocked() == []

    backdate(task_id, lock_update_time=240)
    tasks.task_unlock_expired()
    assert tasks.task_list_unlocked() == []


@pytest.mark.parametrize("holder", [{}, {"node_id": 1, "pid": 1}])
def test_a_former_holder_neither_renews_nor_deletes(holder):
    task_id = tasks.task_add("T", {}, attempts=2)
    tasks.task_lock(task_id, 1, 1)
    expire(task_id)
    task_locks.lock([task_id], task_locks.new_token(), task_locks.lock_key(2, 2), worker=None)
    backdate(task_id, lock_update_time=100)
    successors = tasks.task_get(task_id)

    tasks.task_lock_update([task_id], **holder)
    assert not tasks.task_delete(task_id, **holder)
    assert tasks.task_get(task_id) == successors


def test_a_task_that_is_deleted_while_it_runs_keeps_its_place_until_it_stops():
    task_id = tasks.task_add("T", {})
    task_locks.lock([task_id], task_locks.new_token(), 1, "worker")
    assert tasks.task_delete(task_id)
    assert (tasks.task_get(task_id), tasks.task_list()) == ({}, [])
    assert tasks.task_add("T", {}, maximum_parallel_instances=1) == -1


def test_cleanup_spares_what_is_free_young_or_still_beating():
    free, young, beating, at_work, dead = (tasks.task_add("T", {}) for _ in range(5))
    week = 7 * 86400 + 1
    for task_id in (young, beating, dead):
        tasks.task_lock(task_id, 1, 1)
    task_locks.lock([at_work], task_locks.new_token(), 1, Worker.objects.create(id="w", host="h", pid=1).id)
    backdate(free, create_time=week)
    backdate(young, lock_time=week - 3600, lock_update_time=week - 3600)
    backdate(beating, lock_time=week)
    for task_id in (at_work, dead):
        backdate(task_id, lock_time=week, lock_update_time=week)

    assert tasks.task_cleanup()
    assert [task["task_id"] for task in tasks.task_list()] == [free, young, beating, at_work]
    assert TaskHandle(dead).run.status == "lost"


def test_undecodable_data_is_read_without_loss_and_fails_on_record(run_due):
    task_id = tasks.task_add(echo.type, {})
    WorkerTask.objects.update(data=["not", "a mapping"])
    assert tasks.task_get(task_id)["data"] == ["not", "a mapping"]
    run_due()
    assert "not a JSON object" in TaskHandle(task_id).run.error


@pytest.mark.once
@pytest.mark.parametrize("given", [LATER, datetime.fromisoformat(LATER), "2040-01-01T08:00Z", 2209017600])
def test_a_time_with_no_zone_is_in_the_configured_one(settings, given):
    settings.TIME_ZONE = "Europe/Berlin"
    assert tasks.future_task_get(tasks.future_task_add(given, "T", {}))["execution_time"] == LATER
    assert FutureTask.objects.get().execution_time == datetime(2040, 1, 1, 8, tzinfo=UTC)


def test_only_due_future_tasks_become_worker_tasks():
    later = tasks.schedule_task("T", {}, execution_time=LATER)
    due = tasks.future_task_add("2001-01-01 00:00:00", "T", {"a": 1}, name="n", attempts=3)
    assert [task["task_id"] for task in tasks.future_task_list("T")] == [later, due]

    assert tasks.future_task_to_execute(1, 1)
    assert tasks.future_task_delete(due)
    assert tasks.task_delete(later)

    assert tasks.task_get(due).items() >= {"name": "n", "data": {"a": 1}, "attempts": 3}.items()
    assert [row["execution_time"] for row in tasks.future_task_summary()[0]["rows"]] == [LATER]
    assert tasks.future_task_delete(later)
    assert tasks.future_task_get(later) == {}


@pytest.mark.once
def test_a_future_task_becomes_a_worker_task_whatever_the_limit():
    first = tasks.schedule_task("T", {}, maximum_parallel_instances=1)
    second = tasks.future_task_add("2001-01-01 00:00:00", "T", {}, maximum_parallel_instances=1)
    tasks.future_task_to_execute(1, 1)
    assert tasks.task_list_unlocked() == [first, second]


@pytest.mark.once
def test_the_summaries_have_the_headers_and_columns_of_the_original():
    tasks.task_lock(held := tasks.task_add("T", {}), 7, 4321)
    backdate(held, lock_time=7200)

    tables = [*tasks.task_summary(), *tasks.future_task_summary(), *tasks.generic_agent_task_summary()]

    assert {
        table["header"]: ", ".join("{label} {width}".format(**column) for column in table["columns"])
        for table in tables
    } == {
        "Unhandled Worker Tasks:": "Name 40, Type 20, Create Time 20",
        "Handled Worker Tasks:": "Name 40, Type 20, NID 4, PID 9, Duration 20",
        "Tasks to be executed in future:": "Name 40, Type 20, To Execute At 20",
        "Recurrent generic agent tasks:": (
            "Name 40, Last Execution 20, Last Status 12, Last Duration 18, Next Execution 20"
        ),
    }
    [row] = tables[1]["rows"]
    assert (row["node_id"], row["pid"], row["duration"]) == ("007", "00004321", "2 Hour(s)")
