"""A beat that is struck in the middle of firing a slot, while it holds that job's bookmark."""

from contextlib import contextmanager

import pytest

from tasks_app.models import Beat, WorkerTask
from tests.jobs.test_beats import assert_each_slot_is_on_record_once, frequent, kill, wait_for_slots
from tests.support.waiting import wait_until

pytestmark = pytest.mark.postgres

IMPATIENT = {"SCHEDULER_LOCK_TIMEOUT": 2}


@pytest.fixture
def job(cluster):
    return frequent()


@contextmanager
def held_before_enqueueing(postgres):
    """Yield the id of the session that is firing."""
    waiting = "SELECT pid FROM pg_locks WHERE NOT granted AND relation = 'tasks_app_workertask'::regclass"
    with postgres.session() as obstacle:
        obstacle.execute("BEGIN; LOCK TABLE tasks_app_workertask IN SHARE MODE")
        yield wait_until(lambda: postgres.execute(f"{waiting} AND mode = 'RowExclusiveLock'"))[0][0]


def assert_each_slot_fired_once(job):
    assert_each_slot_is_on_record_once(job)
    enqueued = WorkerTask.objects.values_list("owner_id", flat=True)
    assert sorted(enqueued) == sorted(run.pk for run in job.runs.exclude(status="skipped"))


def test_another_beat_takes_the_slot_of_a_frozen_one_which_goes_on_when_it_thaws(cluster, job):
    frozen = cluster.beat(env=IMPATIENT)
    with held_before_enqueueing(cluster.postgres):
        frozen.freeze()
    successor = cluster.beat(env=IMPATIENT)
    wait_for_slots(job, 3)
    successor.kill()

    frozen.thaw()

    wait_for_slots(job, 3)
    kill(frozen)
    assert_each_slot_fired_once(job)


def test_a_slot_whose_connection_was_cut_fires_on_the_next(cluster, job):
    beat = cluster.beat()
    with held_before_enqueueing(cluster.postgres) as session:
        cluster.postgres.execute("SELECT pg_terminate_backend(%s, 5000)", [session])

    wait_for_slots(job, 3)
    kill(beat)
    assert_each_slot_fired_once(job)


def test_a_beat_that_is_stopped_in_a_statement_signs_off(cluster):
    beat = cluster.beat()
    wait_until(Beat.objects.exists)
    waiting = "SELECT 1 FROM pg_locks WHERE NOT granted AND relation = 'tasks_app_recurrenttask'::regclass"

    with cluster.postgres.session() as obstacle:
        obstacle.execute("BEGIN; LOCK TABLE tasks_app_recurrenttask")
        wait_until(lambda: cluster.postgres.execute(waiting))
        assert beat.stop() == 0

    assert not Beat.objects.exists()
