"""Celery's event that a call was sent, which Flower shows."""

import sys

import pytest

from tasks_app.core.masking import MASK
from tests.support.waiting import wait_until

# Again and again, since Flower misses the events from before it listens.
SEND = """
import scheduler_project.setup, celery, time
from tests.sample import adopted, endings
celery.current_app.conf.task_send_sent_event = True
while True:
    adopted.plus.delay(1, 2)
    endings.log_in.delay("ann", "hunter22")
    endings.log_in.starmap([("ann", "hunter22")]).delay()
    time.sleep(0.2)
"""


@pytest.mark.once
def test_flower_is_not_told_a_password(cluster):
    flower = cluster.flower()
    cluster.start("caller", [sys.executable, "-c", SEND])

    def shown():
        by_name = {}
        for each in flower.api.tasks().values():
            by_name[each["name"].rpartition(".")[2]] = each["args"] + each["kwargs"]
        return by_name if len(by_name) == 3 else None

    found = wait_until(shown)
    assert found["plus"] == "(1, 2){}"
    assert MASK in found["log_in"]
    assert "ann" in found["log_in"]
    assert "hunter22" not in str(found)
