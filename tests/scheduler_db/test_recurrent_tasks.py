import pytest
from django.db import transaction

from tasks_app import InvalidInput, jobs
from tasks_app import scheduler_db as tasks
from tasks_app.engine import recurrence
from tasks_app.exceptions import WrongState
from tasks_app.models import RecurrentTask
from tests.sample.basics import echo, fail


def report(hour, task_type=echo.type, limit=0, pid=1):
    assert tasks.recurrent_task_execute(1, pid, "hourly", task_type, f"2027-03-01 {hour:02}:00:00", {}, limit)


def last_event():
    [bookmark] = tasks.recurrent_task_list()
    return int(bookmark["last_execution_time"][11:13])


def result(task_type=echo.type):
    [table] = tasks.recurrent_task_summary(task_type, "test", {"hourly": "0 * * * * *"})
    [row] = table["rows"]
    return row["last_worker_status"], row["last_worker_running_time"]


def test_only_a_later_event_fires_and_missed_ones_collapse(db):
    report(8)
    first = tasks.recurrent_task_list(echo.type)
    report(8)
    report(7)
    assert (tasks.task_list(), tasks.recurrent_task_list()) == ([], first)

    report(12)
    assert [task["name"] for task in tasks.task_list()] == ["hourly"]
    assert last_event() == 12


def test_an_event_that_many_report_fires_once(race):
    for hour in (8, 9, 10):
        race(lambda pid, hour=hour: report(hour, pid=pid))
    assert len(tasks.task_list()) == 2


@pytest.mark.postgres
def test_a_bookmark_in_other_hands_is_passed_over_without_a_wait(race):
    report(8)
    with transaction.atomic():
        RecurrentTask.objects.select_for_update().get()
        race(lambda pid: report(9, pid=pid))
    assert (tasks.task_list(), last_event()) == ([], 8)
    assert tasks.recurrent_task_unlock_expired(echo.type)


def test_at_the_limit_the_event_waits(run_due):
    for hour in (8, 9, 10):
        report(hour, limit=1)
    assert (len(tasks.task_list()), last_event()) == (1, 9)
    run_due()
    report(10, limit=1)
    assert (len(tasks.task_list()), last_event()) == (1, 10)


def test_an_event_during_a_suspension_is_passed_over(db):
    report(8)
    recurrence.suspend()
    report(9)
    recurrence.resume()
    report(9)
    assert (tasks.task_list(), last_event()) == ([], 9)


@pytest.mark.parametrize(("task", "status"), [(echo, "Success"), (fail, "Fail")])
def test_the_worker_records_the_result(run_due, task, status):
    report(8, task.type)
    report(9, task.type)
    assert result(task.type) == ("N/A", "N/A")
    run_due()
    assert result(task.type)[0] == status


def test_a_result_set_by_hand_stands_unless_its_task_was_overtaken(db):
    for hour in (8, 9, 10):
        report(hour)
    overtaken, latest = tasks.task_list_unlocked()
    assert tasks.recurrent_task_worker_info_set(latest, "yes", 90)
    assert tasks.recurrent_task_worker_info_set(overtaken, 0, 5)
    tasks.task_delete(latest)
    assert result() == ("Success", "1.5 Minute(s)")
    assert tasks.recurrent_task_summary(echo.type, "test", {})[0]["rows"] == []


def test_a_deleted_bookmark_starts_afresh(db):
    report(8)
    [bookmark] = tasks.recurrent_task_list()
    assert tasks.recurrent_task_get(bookmark["task_id"]) == bookmark
    assert tasks.recurrent_task_delete(bookmark["task_id"])
    assert tasks.recurrent_task_get(bookmark["task_id"]) == {}
    report(9)
    assert tasks.task_list() == []


@pytest.mark.once
def test_the_bookmark_of_a_job_is_not_moved_by_hand(db):
    jobs.define("hourly", schedule="@hourly", steps=[jobs.Call(echo)])
    with pytest.raises(WrongState, match="belongs to a job"):
        report(8, "Job")


@pytest.mark.once
def test_cron_events(db, settings):
    settings.TIME_ZONE = "Europe/Berlin"
    assert tasks.next_event_get("*/15 * * * * 30", "2027-03-01 09:00:00") == "2027-03-01 09:15:00"
    assert tasks.previous_event_get("*/15 * * * *", "2027-03-01 09:00:00") == "2027-03-01 09:00:00"
    assert tasks.next_event_get("*/15 * * * *", "2027-03-28 01:50:00") == "2027-03-28 03:00:00"
    repeated = tasks.next_event_list("0 * * * *", "2027-10-31 01:00:00", "2027-10-31 03:00:00")
    assert repeated == ["2027-10-31 02:00:00", "2027-10-31 03:00:00"]
    with pytest.raises(InvalidInput, match="after it stops"):
        tasks.next_event_list("0 * * * *", "2027-01-02", "2027-01-01")
    with pytest.raises(InvalidInput, match="5 fields"):
        tasks.next_event_get("0 * * *")


@pytest.mark.parametrize(
    ("seconds", "text"),
    [
        (0.2, "< 1 Second"),
        (8, "8 Second(s)"),
        (60, "1 Minute(s)"),
        (62, "1 Minute(s)"),
        (90, "1.5 Minute(s)"),
        (3610, "1 Hour(s)"),
        (86640, "1 Day(s)"),
    ],
)
def test_seconds_to_string(seconds, text):
    assert tasks.seconds_to_string(seconds) == text
