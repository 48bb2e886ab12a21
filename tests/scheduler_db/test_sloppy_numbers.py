"""A number means the same as text, or as a float that is whole."""

import pytest

from tasks_app import scheduler_db as tasks
from tasks_app.exceptions import InvalidInput
from tasks_app.models import RecurrentTask

pytestmark = [pytest.mark.once, pytest.mark.django_db]


@pytest.mark.parametrize("limit", [1, "1", 1.0])
def test_a_limit_holds(limit):
    tasks.task_add("T", {})

    assert tasks.task_add("T", {}, maximum_parallel_instances=limit) == -1


@pytest.mark.parametrize("unknown", [-1, "-1", 0, 10**9, 2**63, "9" * 30])
def test_an_id_that_no_task_has_gives_the_empty_answer(unknown):
    waiting, future = tasks.task_add("T", {}), tasks.future_task_add("2040-01-01 09:00:00", "T", {})
    bookmark = RecurrentTask.objects.create(type="T", name="n")

    for get in tasks.task_get, tasks.future_task_get, tasks.recurrent_task_get:
        assert get(unknown) == {}
    for delete in tasks.task_delete, tasks.future_task_delete, tasks.recurrent_task_delete:
        assert delete(unknown) is True
    assert tasks.task_lock(unknown, 1, 1) is False
    assert tasks.task_lock_update([unknown]) is True
    assert tasks.recurrent_task_worker_info_set(unknown, 1, 1) is True

    assert tasks.task_list_unlocked() == [waiting]
    assert tasks.future_task_get(future)["task_id"] == future
    bookmark.refresh_from_db()
    assert bookmark.last_worker_status is None


def test_a_result_is_recorded():
    bookmark = RecurrentTask.objects.create(type="T", name="n", last_worker_task_id=7)

    tasks.recurrent_task_worker_info_set("7", "0", "2.5")

    bookmark.refresh_from_db()
    assert (bookmark.last_worker_status, bookmark.last_worker_running_time) == (0, 2.5)


def test_a_duration_is_written_or_refused():
    assert tasks.seconds_to_string("90") == "1.5 Minute(s)"
    for bad in (None, "soon", float("nan"), 10**400):
        with pytest.raises(InvalidInput, match="must be a number of seconds"):
            tasks.seconds_to_string(bad)
