"""Workflows on real workers, and jobs made by real processes."""

import os
import signal
from collections import defaultdict
from itertools import pairwise

import pytest

from tasks_app import TaskCancelled
from tasks_app.models import TaskRun, WorkerTask, WorkflowRun
from tasks_app.workflows import JobQueue
from tests.sample.flows import patient, plain, relay
from tests.support import journal
from tests.support.waiting import wait_until

RACE = """
import multiprocessing, time
import scheduler_project.setup
from tasks_app.workflows import JobQueue

time.time = lambda: 1e9  # So that the race cannot straddle two windows.
forked = multiprocessing.get_context("fork")
barrier, answers = forked.Barrier(16), forked.SimpleQueue()

def create():
    jobs = JobQueue()
    jobs.get_job("0" * 32)  # Connect before the start.
    barrier.wait()
    document = jobs.create_job({"data": {"command": "order"}})
    answers.put(f"{document['_id']} {document.duplicate} {jobs.job_locked}")

racers = [forked.Process(target=create) for _ in range(16)]
for racer in racers:
    racer.start()
for racer in racers:
    racer.join()
while not answers.empty():
    print(answers.get())
"""


def test_workflows_finish_in_order_while_workers_are_killed_and_the_broker_is_emptied(cluster, backend):
    workers = [cluster.worker() for _ in range(2)]
    handles = relay.start_many({"trail": []} for _ in range(119))

    os.kill(journal.wait_for("enter", 50)[-1].pid, signal.SIGKILL)
    journal.wait_for("enter", 150)
    workers[0].kill()
    backend.empty_broker()
    journal.wait_for("enter", 300)
    # It waits at a gate, so that one step is sure to be cut short however quick the workers are.
    handles.append(relay.start({"trail": []}, priority="high"))
    wait_until(lambda: any(entry.run == handles[-1].id for entry in journal.entries()))
    workers[1].kill()
    backend.empty_broker()
    journal.open_gate("relay")
    # Only the last is impatient, so that no worker takes one that is merely slow for dead.
    cluster.worker(env={"SCHEDULER_LOCK_TIMEOUT": 3})

    assert [handle.wait(120) for handle in handles] == [{"trail": [0, 1, 2, 3, 4]}] * 120
    assert TaskRun.objects.filter(status="lost").exists()
    histories = defaultdict(list)
    for entry in journal.entries():
        histories[entry.run].append(entry)
    for history in histories.values():
        assert {entry.step for entry in history if entry.event == "leave"} == {0, 1, 2, 3, 4}
        for earlier, later in pairwise(history):
            assert later.step - earlier.step in (0, 1)
            if later.event == "leave":  # Nobody else came in while this process was at work.
                assert (earlier.event, earlier.pid) == ("enter", later.pid)


def test_sixteen_processes_creating_one_job_get_one_document(cluster):
    race = cluster.python(RACE)

    key = WorkflowRun.objects.get().key
    assert sorted(race.stdout.splitlines()) == [f"{key} False True"] + [f"{key} True False"] * 15, race.stderr


def test_hooks_deadlines_events_and_cancels_on_an_ordinary_worker(cluster):
    worker, client = cluster.worker(), JobQueue()
    bad = client.queue("billing", "not a mapping")
    asked = client.queue("workflow", {"meta": {"user": 7}, "data": {"command": "mixed"}})
    late = patient.start({"seconds": 0.2, "on_deadline": "continue"})
    raced = patient.start_many({} for _ in range(40))
    for handle in raced:
        handle.send_event("go", handle.id)
    stuck = plain.start({"gate": "never"})
    journal.wait_for("at gate")

    stuck.cancel()

    assert "must be a mapping" in bad.wait(60)["error"]
    answer = asked.wait(60)
    assert answer["meta"]["log"] == ["first", "bill", "last"]
    worker.wait_for_log(f"job={answer['meta']['id']} user=7 task=workflow.mixed.first")
    assert late.wait(60) == {"event": None}
    assert [handle.wait(60) for handle in raced] == [{"event": handle.id} for handle in raced]
    with pytest.raises(TaskCancelled):
        stuck.wait(60)
    wait_until(lambda: not WorkerTask.objects.exists())
    assert not journal.entries("fragile")
