"""Real beats, several at once, when they and the database fail."""

import socket
from datetime import timedelta
from itertools import pairwise

import pytest
from django.db import connection, transaction

from scheduler_project import celery_app
from tasks_app import jobs
from tasks_app.beat import Scheduler
from tasks_app.engine.database import db
from tasks_app.engine.heartbeat import Heartbeat
from tasks_app.jobs.scheduling import service
from tasks_app.models import Beat, JobRun, RecurrentTask, WorkerTask
from tasks_app.schedules import Autorun, Every, Once
from tests.sample.basics import mark
from tests.support import journal
from tests.support.jobs import STEPS
from tests.support.waiting import wait_until

STEP = timedelta(milliseconds=200)


def frequent():
    return jobs.define("frequent", schedule=Every(STEP), steps=STEPS, missed="all", overlap="allow")


def wait_for_slots(job, count):
    target = job.runs.count() + count
    wait_until(lambda: job.runs.count() >= target)


def kill(beat):
    """Also wait for a firing whose commit it has sent already."""
    beat.kill()
    with transaction.atomic():
        list(RecurrentTask.objects.select_for_update())


def assert_each_slot_is_on_record_once(job):
    rows = list(job.runs.order_by("slot"))
    assert {later.slot - (earlier.last_slot or earlier.slot) for earlier, later in pairwise(rows)} == {STEP}


def test_beats_that_die_freeze_and_restart_fire_each_slot_once_and_autorun_once_for_each_start(cluster):
    autorun = jobs.define("autorun", schedule=Autorun(), steps=STEPS, overlap="allow")
    killed, frozen, stopped = (cluster.beat(env={"SCHEDULER_LOCK_TIMEOUT": 12}) for _ in range(3))
    wait_until(lambda: Beat.objects.count() == 3)
    job = frequent()

    wait_for_slots(job, 3)
    killed.kill()
    cluster.freeze_between_writes(frozen)
    wait_for_slots(job, 3)
    frozen.thaw()
    stopped.stop()
    wait_for_slots(job, 3)
    assert autorun.runs.count() == 1

    kill(frozen)
    assert RecurrentTask.objects.get(name="frequent").last_execution_time == job.runs.latest("slot").slot
    jobs.update(autorun, description="Edited while no beat ran.")
    restarted = cluster.beat()
    wait_for_slots(job, 3)
    kill(restarted)

    assert_each_slot_is_on_record_once(job)
    assert [run.trigger for run in autorun.runs.all()] == ["autorun"] * 2
    owners = WorkerTask.objects.values_list("owner_id", flat=True)
    assert sorted(owners) == sorted(JobRun.objects.filter(status="running").values_list("id", flat=True))


def test_edits_neither_stop_nor_double_the_jobs_that_are_due(cluster):
    idle = jobs.define_many({"name": f"idle {n}", "schedule": "@yearly", "steps": STEPS} for n in range(500))
    busy = frequent()
    cluster.beat()
    wait_for_slots(busy, 1)
    slot = Once(db.now() + timedelta(seconds=1))
    due = jobs.define_many({"name": f"due {n}", "schedule": slot, "steps": STEPS} for n in range(100))
    # On a slow machine the slot may have passed before the jobs were stored.
    RecurrentTask.objects.filter(name__startswith="due", last_execution_time=None).update(
        next_execution_time=slot.at
    )
    runs = JobRun.objects.filter(job__in=due)

    def edit_and_count():
        for job in idle[0], due[0], busy:
            jobs.update(job, description=str(jobs.get(job).version))
        return runs.count() >= 100

    wait_until(edit_and_count)

    assert runs.count() == runs.filter(status="running", slot=slot.at).count() == 100
    assert_each_slot_is_on_record_once(busy)


@pytest.mark.postgres
def test_a_restart_of_the_database_stops_no_beat_and_doubles_no_slot(cluster):
    beat, _ = cluster.beat(), cluster.worker()
    job = frequent()
    run = jobs.run(jobs.define("slow", steps=[jobs.Call(mark, gate="restarted")]))
    journal.wait_for("start")
    wait_for_slots(job, 2)

    cluster.postgres.restart()
    connection.close()
    journal.open_gate("restarted")
    wait_for_slots(job, 5)
    jobs.deactivate(job)

    assert jobs.wait(run, 60).status == "succeeded"
    wait_until(lambda: not job.runs.unfinished().exists())
    assert beat.running
    assert_each_slot_is_on_record_once(job)
    assert all(each.step_runs.count() == 1 for each in job.runs.exclude(status="skipped"))


@pytest.mark.django_db(transaction=True)
def test_an_autorun_job_with_a_host_runs_with_the_first_beat_there():
    def sign_on(name, host):
        beat = Beat(id=name, host=host, pid=1)
        service.sign_on(beat, Heartbeat(beat))
        return sorted(JobRun.objects.values_list("job__name", flat=True))

    hosts = {"anywhere": None, "east": "east", "west": "west", "here": socket.gethostname()}
    for name, host in hosts.items():
        jobs.define(name, schedule=Autorun(host), steps=STEPS, overlap="allow")
    jobs.define("inactive", schedule=Autorun(), steps=STEPS, is_active=False)

    assert sign_on("first", "east") == ["anywhere", "east"]
    assert sign_on("second", "east") == ["anywhere", "east"]
    assert sign_on("third", "west") == ["anywhere", "east", "west"]


@pytest.mark.once
@pytest.mark.django_db
def test_a_beat_ends_although_the_exit_of_its_signal_handler_was_swallowed():
    scheduler = Scheduler(celery_app)
    scheduler.close()

    with pytest.raises(SystemExit):
        scheduler.tick()
