from datetime import timedelta

import pytest
from django.contrib.auth.models import Group
from django.utils import timezone

from tasks_app import jobs
from tasks_app import scheduler_db as tasks
from tasks_app.jobs.scheduling import service
from tasks_app.models import Job, RecurrentTask, TaskRun
from tasks_app.schedules import Cron
from tests.sample.basics import echo
from tests.support.statements import round_trips

pytestmark = pytest.mark.django_db


def entry(name, **changes):
    usual = {"schedule": "0 3 * * * *", "module": "tests.sample.cron_entries", "function": "greet"}
    return {"task_name": name, **usual, "params": [name], **changes}


@pytest.fixture
def declare(settings):
    def start_a_beat(*entries):
        settings.SCHEDULER_CRON_TASKS = {f"key{number}": each for number, each in enumerate(entries)}
        service.declare()

    return start_a_beat


def make_overdue():
    scheduled = RecurrentTask.objects.exclude(next_execution_time=None)
    scheduled.update(next_execution_time=timezone.now() - timedelta(days=3))


def active():
    return sorted(Job.objects.filter(is_active=True).values_list("name", flat=True))


def test_an_entry_fires_once_from_its_next_event_on(declare, run_due):
    declare(entry("Ada"), entry("sweep", function="sweep", params={"days": 7}))
    jobs.define("other", schedule="0 3 * * *", steps=[jobs.Call(echo)])
    assert tasks.cron_task_to_execute(1, 1)
    assert tasks.task_list() == []

    make_overdue()
    tasks.cron_task_to_execute(1, 1)
    tasks.cron_task_to_execute(2, 2)
    run_due()

    ran = TaskRun.objects.order_by("name").values_list("result", "queue")
    assert list(ran) == [("Hello, Ada!", "default"), (7, "housekeeping")]
    [table] = tasks.cron_task_summary()
    assert {row["name"]: row["last_worker_status"] for row in table["rows"]} == {
        "Ada": "Success",
        "sweep": "Success",
    }


def test_a_removed_entry_stops_keeps_its_history_and_can_come_back(declare, run_due):
    by_hand = jobs.define("by hand", schedule="@daily", steps=[jobs.Call(echo)])
    declare(entry("A"), entry("B"))
    jobs.run("B")
    run_due()

    declare(entry("A"))
    assert active() == ["A", "by hand"]
    assert (jobs.get("B").next_run_at, jobs.get("B").runs.count()) == (None, 1)
    assert [bookmark["name"] for bookmark in tasks.recurrent_task_list("Cron")] == ["A"]
    assert jobs.get("A").version == jobs.get(by_hand).version == 1

    declare(entry("B"))
    assert active() == ["B", "by hand"]
    assert jobs.get("B").runs.count() == 1
    declare()
    assert active() == ["by hand"]


def test_beats_that_start_together_define_an_entry_once(settings, race):
    settings.SCHEDULER_CRON_TASKS = {"a": entry("A"), "b": entry("B")}
    race(lambda pid: tasks.cron_task_to_execute(1, pid))
    assert sorted(Job.objects.values_list("name", "version")) == [("A", 1), ("B", 1)]


@pytest.mark.once
def test_an_edit_makes_a_version_and_leaves_a_paused_job_paused(declare):
    declare(entry("A"))
    jobs.deactivate("A")
    declare(entry("A", maximum_parallel_instances=2, tz="Asia/Tokyo", timeout=60))
    job = jobs.get("A")
    assert (job.version, job.is_active, job.max_parallel_runs) == (3, False, 2)
    assert (job.schedule["tz"], job.options) == ("Asia/Tokyo", {"timeout": 60})


@pytest.mark.once
@pytest.mark.parametrize(
    ("faulty", "cause"),
    [
        (entry("B", schedule="0 25 * * *"), "Bad hour"),
        (entry("B", function="gret"), "gret"),
        (entry("B", params=[]), "needs the argument 'name'"),
        (entry("B", timeuot=5), "Did you mean 'timeout'"),
        ({"task_name": "B"}, "schedule"),
        ("B", "object"),
        (entry("A", params=["second"]), "An earlier entry"),
        (entry("by hand"), "not made from settings"),
    ],
)
def test_a_faulty_entry_is_logged_and_stops_no_other(declare, caplog, faulty, cause):
    jobs.define("by hand", steps=[jobs.Call(echo)])
    declare(entry("A"), faulty, entry("C"))

    [message] = caplog.messages
    assert "SCHEDULER_CRON_TASKS['key1']" in message
    assert cause in message
    assert sorted(Job.objects.values_list("name", "version")) == [("A", 1), ("C", 1), ("by hand", 1)]


@pytest.mark.once
def test_only_cleanup_stops_the_job_of_an_entry_that_has_gone_wrong(declare):
    tasks.recurrent_task_execute(1, 1, "left over", "Cron", 1800000000, {})
    assert tasks.cron_task_cleanup()
    assert len(tasks.recurrent_task_list("Cron")) == 1

    declare(entry("A"))
    declare(entry("A", schedule="often"))
    assert active() == ["A"]
    assert tasks.cron_task_cleanup()
    assert active() == tasks.recurrent_task_list("Cron") == []


def test_generic_agents_fire_and_leave_the_summary_when_switched_off(run_due):
    Group.objects.create(name="stale")
    step = jobs.GenericAgent("auth.Group", {"name": "stale"}, "delete")
    jobs.define("tidy", schedule=Cron.from_lists([40, 5], range(24), range(7)), steps=[step])
    jobs.define("unscheduled", steps=[step])
    jobs.define("other", schedule="@hourly", steps=[jobs.Call(echo)])
    make_overdue()

    assert tasks.generic_agent_task_to_execute(1, 1)
    assert [task["name"] for task in tasks.task_list()] == ["tidy"]
    run_due()
    assert not Group.objects.exists()
    [row] = tasks.generic_agent_task_summary()[0]["rows"]
    assert (row["name"], row["last_worker_status"]) == ("tidy", "Success")

    tasks.recurrent_task_execute(1, 1, "left over", "GenericAgent", 1800000000, {})
    jobs.deactivate("tidy")
    assert tasks.generic_agent_task_cleanup()
    assert tasks.recurrent_task_list("GenericAgent") == tasks.generic_agent_task_summary()[0]["rows"] == []


@pytest.mark.once
def test_without_any_generic_agent_the_cleanup_drops_nothing():
    tasks.recurrent_task_execute(1, 1, "by hand", "GenericAgent", 1800000000, {})
    assert tasks.generic_agent_task_cleanup()
    assert len(tasks.recurrent_task_list("GenericAgent")) == 1


@pytest.mark.once
def test_many_entries_cost_no_more_statements_than_a_few(declare):
    declare(*(entry(f"entry {number}") for number in range(40)))
    with round_trips(at_most=20):
        tasks.cron_task_to_execute(1, 1)
