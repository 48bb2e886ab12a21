"""Encrypted work on real workers, with a marked value that nothing stored or sent may hold."""

import json

import pytest
from celery import chord, group
from django.core.management import call_command
from django.db.models import Q

from tasks_app import Batch, TaskFailed, TaskHandle, jobs
from tasks_app.core import encryption
from tasks_app.engine import control
from tasks_app.models import (
    Chord,
    FutureTask,
    JobRun,
    PendingEnding,
    RecordedStep,
    SharedSignatures,
    TaskRun,
    WorkerTask,
    WorkflowRun,
)
from tasks_app.models.tasks import Checkpoint
from tests.sample import encrypted as work
from tests.sample.basics import add
from tests.support import journal
from tests.support.dump import places_that_hold
from tests.support.pages import read
from tests.support.waiting import wait_until, wait_while

MARK = "patient-7f3a91"
SEEN = {"seen": MARK}


def wait_until_idle():
    soon = FutureTask.objects.exclude(Q(type=work.again.type) | Q(type__endswith=":wait"))
    tables = soon, WorkerTask.objects, PendingEnding.objects, Chord.objects.all(), soon, WorkerTask.objects
    wait_while(lambda: [row for rows in tables for row in rows.all()])


def wait_for_approval(run):
    wait_until(lambda: run.run.waits_for == "approval")


def own_lines(worker):
    """What the task itself logs goes to the project's handlers, as it would anywhere."""
    return [line for line in worker.log.splitlines() if "Working on" not in line]


def assert_no_page_shows_it(client):
    rows = [
        *TaskRun.objects.order_by("type", "status"),
        *WorkerTask.objects.all(),
        *WorkflowRun.objects.all(),
    ]
    one_of_each = {(type(row), getattr(row, "type", row.pk), getattr(row, "status", "")): row for row in rows}
    paths = [f"{row._meta.model_name}/{row.pk}/change/" for row in one_of_each.values()]
    for path in ["taskrun/", "workertask/", "futuretask/", "workflowrun/", "notification/", *paths]:
        page = read(client, path)
        assert MARK not in page, path
        assert "gAAAAA" not in page, path


def test_tasks_of_every_kind_leave_nothing_readable(cluster, smtp, admin_client):
    running = work.spread.enqueue(MARK, gate="go")
    failing = work.spread.using(attempts=2, backoff=0).enqueue(MARK, fails=True)
    slow = work.spread.using(timeout=0.5).enqueue(MARK, gate="never")
    alike = [work.limited.enqueue(MARK) for _ in range(3)]
    atomic, coroutine = work.atomic.enqueue(MARK), work.coroutine.enqueue(MARK)
    work.atomic.enqueue(MARK, fails=True)
    postponed, chosen = work.again.enqueue(MARK), work.child.using(encrypt=True).enqueue(MARK)
    work.parent.enqueue(MARK)
    with Batch("members", on_finish=work.gather) as batch:
        work.echo.using(batch=batch).enqueue_many([{"value": MARK}])
    assert places_that_hold(MARK) == set()

    mail = {"SCHEDULER_JOB_FAILURE_EMAIL_TO": "ops@example.org"}
    worker = cluster.worker(3, env=mail)
    wait_until(lambda: WorkerTask.objects.filter(pk=running.id).exclude(log=None).exists())
    wait_until(lambda: FutureTask.objects.filter(pk=postponed.id).exists())
    assert Checkpoint.objects.exclude(value=None).exists()
    assert places_that_hold(MARK) == set()
    assert "(encrypted)" in read(admin_client, f"workertask/{running.id}/change/")

    journal.open_gate("go")
    control.hasten([postponed.id])
    assert [each.wait(60) for each in (running, atomic, chosen)] == [SEEN] * 3
    assert [each.wait(60) for each in (coroutine, *alike)] == [MARK] * 4
    assert len(journal.entries("limited")) == 1
    assert postponed.wait(60) == [MARK, MARK]
    with pytest.raises(TaskFailed, match=f"ValueError: Refused {MARK}"):
        failing.wait(60)
    with pytest.raises(TaskFailed, match="Timed out"):
        slow.wait(60)
    wait_until(lambda: TaskRun.objects.filter(type=work.gather.type).count() == 2)
    wait_until_idle()

    assert places_that_hold(MARK) == set()
    gathered = [run.decrypted().result for run in TaskRun.objects.filter(type=work.gather.type)]
    assert sorted(gathered, key=str) == [[MARK], [SEEN]]
    assert failing.run.error == "ValueError: (encrypted)"
    whole = failing.run.decrypted()
    assert (whole.data["value"], whole.output) == (MARK, f"At {MARK}")
    assert f"Working on {MARK}" in whole.log
    assert "in _spread" in whole.traceback
    assert MARK not in json.dumps(running.run.decrypted().data)  # Nothing can repeat a success.
    assert_no_page_shows_it(admin_client)
    wait_until(lambda: smtp.messages)
    assert not any(MARK in str(message) for message in smtp.messages)
    assert "ValueError: (encrypted)" in worker.log
    assert not [line for line in own_lines(worker) if MARK in line]

    # The search does find the value of a task that is not encrypted.
    assert work.child.enqueue(MARK).wait(60) == SEEN
    assert "tasks_app_taskrun.result" in places_that_hold(MARK)


def test_celery_calls_and_canvases_leave_nothing_readable(cluster, admin_client):
    running = work.call.apply_async((MARK,), {"gate": "go"}, kwargsrepr=MARK)
    waiting_chord = chord([work.link.s(1), work.call.s(MARK, gate="go")], work.link.s(MARK)).delay()
    failing = work.call.apply_async((MARK,), {"fails": True}, link_error=work.link.s(MARK))
    expected = work.call_as_expected.delay(MARK)
    cancelled = work.call.apply_async((MARK,), countdown=3600, link_error=work.link.s(MARK))
    results = {
        work.call_twice.delay(MARK): MARK,
        work.call_coroutine.delay(MARK): MARK,
        work.link.apply_async((MARK,), encrypt=True): [MARK],
        (work.call.s(MARK) | work.link.s()).delay(): [SEEN],
        (work.link.si(MARK * 300) | work.link.si(MARK * 300) | work.call.si(MARK)).delay(): SEEN,
        work.replaced.delay(MARK): [[[MARK], [MARK]], MARK],
        work.call_unbound.starmap([(MARK,)]).delay(): [MARK],
    }
    members = group(work.call.s(MARK) for _ in range(2)).delay()
    assert SharedSignatures.objects.exists()
    assert places_that_hold(MARK) == set()

    worker = cluster.worker(3)
    wait_until(lambda: running.state == "BUSY")
    assert running.info == {"message": MARK}
    assert MARK not in str(work.call.app.control.inspect(limit=1, timeout=30).active())
    assert places_that_hold(MARK) == set()

    journal.open_gate("go")
    assert TaskHandle.of(cancelled).cancel()
    assert running.get(60) == SEEN
    assert waiting_chord.get(60) == [[[1], SEEN], MARK]
    assert members.get(60) == [SEEN, SEEN]
    assert {each: each.get(60) for each in results} == results
    with pytest.raises(ValueError, match=MARK):
        failing.get(60)
    with pytest.raises(TaskFailed, match=MARK):
        TaskHandle.of(expected).wait(60)
    wait_until_idle()

    assert cancelled.state == "REVOKED"
    assert places_that_hold(MARK) == set()
    assert_no_page_shows_it(admin_client)
    assert "succeeded in" in worker.log
    assert not [line for line in own_lines(worker) if MARK in line]


def test_a_canvas_of_plain_tasks_is_encrypted_by_an_option_of_its_call(cluster):
    link = work.link
    canvases = [
        (chord([link.s(MARK)] * 2, link.s(MARK)), [[[MARK]] * 2, MARK]),
        (group([link.s(MARK)] * 2), [[MARK]] * 2),
        (link.s(MARK) | link.s(MARK), [[MARK], MARK]),
        (group([link.s(MARK)] * 2) | link.s() | link.si(MARK), [MARK]),
        (link.s(MARK) | group([link.s()] * 2) | link.si(MARK), [MARK]),
    ]
    results = []
    for canvas, _ in canvases:
        results.append(canvas.apply_async(encrypt=True))
        assert places_that_hold(MARK) == set(), canvas

    cluster.worker()
    assert [each.get(60) for each in results] == [expected for _, expected in canvases]
    wait_until_idle()
    assert places_that_hold(MARK) == set()


def test_a_repaired_chord_encrypts_its_body(cluster):
    cluster.worker()
    # A header that is read lazily is the one kind whose members do not all inherit.
    result = chord((each for each in [work.unlucky.s(1), work.call.s(MARK)]), work.link.s()).delay()
    wait_until(lambda: result.state == "FAILURE")
    wait_until_idle()

    journal.open_gate("luck")
    TaskHandle(TaskRun.objects.get(type=work.unlucky.name).task_id).retry()
    assert work.link.AsyncResult(result.id).get(60) == [[1, SEEN]]
    assert places_that_hold(MARK) == set()


def test_workflows_leave_nothing_readable(cluster, admin_client):
    functions = [
        work.function.start({"value": MARK, "fails": n}, key=f"{MARK} {n}", user=MARK) for n in (0, 1)
    ]
    lists = [work.steps.start({"value": MARK, "fails": n}) for n in (0, 1)]
    chosen = work.plain_function.start({"value": MARK}, encrypt=True)
    as_task = work.plain_function.task.using(encrypt=True).enqueue(value=MARK)
    assert places_that_hold(MARK) == set()

    worker = cluster.worker()
    for run in *functions, *lists:
        wait_for_approval(run)
    assert places_that_hold(MARK) == set()
    digests = RecordedStep.objects.exclude(digest="").values_list("digest", flat=True)
    assert {encryption.is_encrypted(digest) for digest in digests} == {True}
    for run in *functions, *lists:
        assert run.send_event("approval", {"by": MARK}, event_id=MARK)
        assert not run.send_event("approval", {"by": MARK}, event_id=MARK)

    assert functions[0].wait(60) == [MARK] * 8
    assert lists[0].wait(60) == [[SEEN], {"by": MARK}]
    assert (chosen.wait(60), as_task.wait(60), chosen.options) == (MARK, MARK, {"value": MARK})
    for run in functions[1], lists[1]:
        with pytest.raises(TaskFailed, match=f"Refused {MARK}"):
            run.wait(60)
    assert [entry.value for entry in journal.entries("undone")] == [MARK, MARK]
    assert places_that_hold(MARK) == set()
    assert_no_page_shows_it(admin_client)

    journal.open_gate("luck")
    lists[1].resume()
    assert lists[1].wait(60) == [[SEEN], {"by": MARK}]
    assert places_that_hold(MARK) == set()
    assert not [line for line in own_lines(worker) if MARK in line]


def test_a_worker_without_the_key_leaves_the_work_to_one_that_has_it(cluster):
    plain, call = work.echo.enqueue(MARK), work.call.delay(MARK)
    run = work.plain_function.start({"value": MARK}, encrypt=True)
    job = jobs.define("mixed", steps=[jobs.Call(add, a=1), jobs.Call(work.echo, value="defined")])
    job_run = jobs.run(job)
    worker = cluster.worker(1, env={"SCHEDULER_ENCRYPTION_KEYS": None})
    wait_until(lambda: FutureTask.objects.exclude(unknown_since=None).count() == 4)
    assert add.enqueue(1, 2).wait(60) == 3
    worker.wait_for_log("SCHEDULER_ENCRYPTION_KEYS")
    worker.stop()  # Beside the next one it might claim a task again, and each time the pause would be longer.
    assert not TaskRun.objects.exclude(type=add.type).exists()

    cluster.worker(1)
    assert (plain.wait(60), call.get(60), run.wait(60)) == (MARK, SEEN, MARK)
    wait_until(lambda: JobRun.objects.get(pk=job_run.pk).status == "succeeded")
    assert places_that_hold(MARK) == set()
    assert "tasks_app_taskrun.result" not in places_that_hold("defined")


def test_a_task_that_no_worker_could_read_fails_on_record_and_can_be_retried(cluster, new_key):
    handle = work.echo.enqueue(MARK)
    worker = cluster.worker(
        1, env={"SCHEDULER_ENCRYPTION_KEYS": new_key, "SCHEDULER_UNKNOWN_TYPE_GRACE": 0.1}
    )
    with pytest.raises(TaskFailed, match="a key that is not in this process's SCHEDULER_ENCRYPTION_KEYS"):
        handle.wait(60)
    worker.stop()

    cluster.worker(1)
    assert handle.retry().wait(60) == MARK


def test_a_key_can_be_retired_while_work_is_under_way(cluster, use_keys, key, new_key, capsys):
    worker = cluster.worker()
    done, failed = work.call.delay(MARK), work.spread.enqueue(MARK, fails=True)
    postponed, run = work.again.enqueue(MARK), work.function.start({"value": MARK})
    wait_for_approval(run)
    wait_until_idle()
    worker.stop()
    long_chain = (work.call.si(MARK) | work.link.si(MARK * 300)).delay()
    waiting_chord = chord([work.call.s(MARK)] * 2, work.link.s()).delay()
    older = work.limited.enqueue(MARK)

    use_keys(new_key, key)
    newer = work.limited.enqueue(MARK)
    call_command("scheduler", "reencrypt")
    call_command("scheduler", "reencrypt")
    first, second = capsys.readouterr().out.split("All that is stored is under the first key.")[:2]
    assert "anew: 0." not in first
    assert "anew: 0." in second

    use_keys(new_key)
    cluster.worker()
    control.hasten([postponed.id])
    run.send_event("approval", {"by": MARK}, event_id=MARK)
    assert (done.get(60), long_chain.get(60), waiting_chord.get(60)) == (SEEN, [MARK * 300], [[SEEN] * 2])
    assert (postponed.wait(60), run.wait(60)) == ([MARK, MARK], [MARK] * 8)
    assert (older.wait(60), newer.wait(60), len(journal.entries("limited"))) == (MARK, MARK, 1)
    assert failed.retry(fails=False).wait(60) == SEEN
    assert places_that_hold(MARK) == set()


@pytest.mark.once
@pytest.mark.parametrize("sdks", ["sentry celery log-events", "otel"])
def test_traces_and_sentry_get_none_of_it(cluster, sdks):
    handles = [work.spread.enqueue(MARK, fails=True), TaskHandle.of(work.call.delay(MARK, fails=True))]
    worker = cluster.worker(1, env={"OBSERVED_BY": sdks})
    wait_until(lambda: all(handle.status == "failed" for handle in handles))
    worker.stop()

    sent = str([vars(entry) for entry in journal.entries()])
    assert sent.count("ValueError") >= 2
    assert MARK not in sent


@pytest.mark.once
def test_flower_gets_none_of_it(cluster):
    flower = cluster.flower()
    cluster.worker(1, args=["--task-events"])
    wait_until(lambda: add.enqueue(1).wait(60) and flower.api.tasks())
    for fails in False, True:
        work.spread.enqueue(MARK, fails=fails)
        work.call.delay(MARK, fails=fails)

    def ended():
        ours = [each for each in flower.api.tasks().values() if ".encrypted." in str(each["name"])]
        return [each for each in ours if each["state"] in ("SUCCESS", "FAILURE")]

    wait_until(lambda: len(ended()) == 4)
    assert MARK not in str(ended())
    assert "gAAAAA" not in str(ended())
