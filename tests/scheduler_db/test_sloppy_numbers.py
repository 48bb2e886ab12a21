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
