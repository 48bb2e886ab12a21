"""One turn of a beat and a worker, in a process that then exits."""

import socket
import time
from collections.abc import Sequence
from typing import NamedTuple

from django.db import connections

from tasks_app import conf, notifications
from tasks_app.core import registry
from tasks_app.engine import hooks, recurrence, rescue
from tasks_app.jobs import service
from tasks_app.models.runs import FAILURES
from tasks_app.worker import inline
from tasks_app.worker.drain import Drainer
from tasks_app.worker.station import Station

LOOK_SECONDS = 0.25
LONGEST_STAY = 5  # In lock timeouts. A gap in the heartbeats makes upkeep start counting again.


class Report(NamedTuple):
    fired: int
    ran: int
    failed: int
    mailed: int


def tick(queues: Sequence[str] = ()) -> Report:
    registry.discover()
    service.declare()
    reviewed_id = 0
    while reviewed_id := service.review(reviewed_id):
        pass
    fired = recurrence.fire_all_due()
    rescue.free_expired_hand_locks()
    connections.close_all()  # The station forks.
    # Upkeep would be cut short in the middle of a chore, such as sending a mail, so those are done below.
    with Station(f"tick@{socket.gethostname()}", queues=queues, does_chores=False) as station:
        drainer = Drainer.of_this_process(station.worker.id, station.folder)
        endings = inline.run_due(station.worker.serves, drainer)
        if _stay_for_rescue():
            endings += inline.run_due(station.worker.serves, drainer)
    mailed = notifications.send_pending()
    for chore in hooks.chores:
        chore()
    ran = [ending for ending in endings if ending.run_id]
    return Report(fired, len(ran), sum(ending.status in FAILURES for ending in ran), mailed)


def _stay_for_rescue() -> bool:
    """Upkeep takes over from the dead only after a lock timeout on duty, which few ticks would last."""
    deadline, stayed = time.monotonic() + LONGEST_STAY * conf.LOCK_TIMEOUT.value, False
    while rescue.held_by_silent_workers().exists() and time.monotonic() < deadline:
        time.sleep(LOOK_SECONDS)
        stayed = True
    return stayed
