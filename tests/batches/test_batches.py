import threading
from datetime import timedelta

import pytest
from celery import chain, group
from django.core.management import call_command
from django.db import transaction
from django.utils import timezone

from tasks_app import Batch, InvalidInput, TaskHandle, WaitTimeout, jobs, testing
from tasks_app.batches import counters, members
from tasks_app.engine.database import db as engine_db
from tasks_app.exceptions import NotFound, WrongState
from tasks_app.jobs.running import progress
from tasks_app.models import CounterShare, FutureTask, JobRun, TaskBatch, TaskRun, WorkerTask
from tests.sample.batched import bill, celery_charge, charge, finished, report, split, succeeded
from tests.support import journal
from tests.support.cluster import ROOT
from tests.test_docs import blocks


def work(queue=None):
    testing.run_due(queue, allow_failures=True)


def billing(*customers, **options):
    with Batch("billing", on_finish=finished, on_success=succeeded) as batch:
        charge.using(batch=batch, **options).enqueue_many({"customer": each} for each in customers)
    return batch


def events():
    return [entry.event for entry in journal.entries() if entry.event in ("finished", "succeeded", "report")]


def charged():
    return sorted(entry.customer for entry in journal.entries("charge"))


def test_a_batch_ends_after_its_last_member(db):
    with Batch("billing", on_finish=finished, on_success=succeeded) as batch:
        charge.using(batch=batch).enqueue(1)
        charge.using(batch=batch.id, run_after=timedelta(hours=1)).enqueue(2)
    work()
    assert (batch.status, batch.counts.pending, events()) == ("running", 1, [])
    testing.run_due(after=timedelta(hours=1))
    assert (batch.status, sorted(events())) == ("succeeded", ["finished", "succeeded"])
    assert journal.entries("finished")[0].counts == [2, 2, 0, 0]


def test_an_empty_batch_ends_at_once(transactional_db):
    assert billing().status == "succeeded"
    assert len(testing.enqueued()) == 2


def test_a_block_that_raises_stores_nothing(db):
    with pytest.raises(ZeroDivisionError), Batch(on_finish=finished) as batch:
        charge.using(batch=batch).enqueue(charge.using(batch=batch).enqueue(1).id / 0)
    assert not testing.enqueued()
    with pytest.raises(NotFound):
        batch.wait(0)


def test_members_add_members(db):
    with Batch(on_finish=finished) as batch:
        split.using(batch=batch).enqueue(3)
    work()
    assert [entry.counts for entry in journal.entries("finished")] == [[15, 15, 0, 0]]


def test_retrying_the_failed_lets_it_succeed_and_finishes_it_only_once(db):
    batch = billing(1, -2, -3)
    work()
    assert (batch.status, batch.counts, events()) == ("failed", (3, 1, 2, 0), ["finished"])
    assert batch.retry_failed() == 2
    assert (batch.status, batch.counts.pending, batch.retry_failed()) == ("running", 2, 0)
    journal.note("mended")
    work()
    assert (batch.status, batch.counts, events()) == ("succeeded", (3, 3, 0, 0), ["finished", "succeeded"])
    assert charged() == [-3, -3, -2, -2, 1]


def test_a_member_that_is_retried_alone_stays_a_member(db):
    batch = billing(-1, maximum_parallel_instances=1)
    work()
    journal.note("mended")
    TaskHandle(batch.row.member_runs.get().task_id).retry()
    work()
    assert (batch.status, batch.counts) == ("succeeded", (1, 1, 0, 0))


def test_each_call_that_unique_absorbs_counts_for_its_own_batch(db):
    batches = [billing(1, 1, unique=True), billing(1, unique=True)]
    work()
    assert (charged(), [batch.counts for batch in batches]) == ([1], [(2, 2, 0, 0), (1, 1, 0, 0)])


def test_cancel(db, monkeypatch):
    monkeypatch.setattr(members, "CANCEL_ROWS", 2)
    batch = billing(1, 2, 3)
    charge.using(batch=batch, run_after=timedelta(days=1)).enqueue(4)
    assert batch.cancel()
    work()
    assert (batch.status, batch.counts, events(), charged()) == ("cancelled", (4, 0, 0, 4), ["finished"], [])
    assert (batch.cancel(), batch.retry_failed(), batch.retry_failed(cancelled=True)) == (False, 0, 4)
    work()
    assert batch.status == "succeeded"


def test_a_cancel_whose_caller_died_is_finished(db):
    batch = billing(1, 2)
    TaskBatch.objects.update(is_cancelled=True)
    with pytest.raises(WrongState, match="was cancelled"):
        charge.using(batch=batch).enqueue(3)
    members._finish_cancelling()
    assert batch.counts.cancelled == 2


def test_what_does_not_fit_is_refused(db):
    batch = billing()
    work()
    for error, words, attempt in [
        (WrongState, "is over", lambda: charge.using(batch=batch).enqueue(1)),
        (
            WrongState,
            "is over",
            lambda: group(celery_charge.s(1), celery_charge.s(2)).apply_async(batch=batch),
        ),
        (WrongState, "with Batch", lambda: charge.using(batch=Batch())),
        (NotFound, "no batch 999", lambda: charge.using(batch=999).enqueue(1)),
        (InvalidInput, "Expected a Batch", lambda: charge.using(batch=TaskHandle(1))),
        (InvalidInput, "no argument 'batch_id'", lambda: Batch(on_finish=report)),
        (InvalidInput, "Is @task missing", lambda: Batch(on_finish=print)),
        (InvalidInput, "whole number", lambda: Batch.get("billing")),
        (
            InvalidInput,
            "goes to the broker",
            lambda: celery_charge.apply_async(
                [1], batch=1, exchange="all", routing_key="x", exchange_type="fanout"
            ),
        ),
    ]:
        with pytest.raises(error, match=words):
            attempt()
    assert not testing.enqueued()


def test_members_that_are_added_one_by_one_leave_few_shares(db):
    with Batch() as batch:
        for customer in range(counters.MOST_SHARES + 1):
            charge.using(batch=batch).enqueue(customer)
    counters.end_finished()
    assert (CounterShare.objects.count(), batch.counts.pending) == (1, counters.MOST_SHARES + 1)


@pytest.mark.postgres  # SQLite has one writer.
def test_a_batch_does_not_end_while_a_member_is_on_its_way(transactional_db):
    batch = billing(1)

    def work_apart():
        work()
        engine_db.disconnect()

    with transaction.atomic():
        charge.using(batch=batch).enqueue(2)
        (worker := threading.Thread(target=work_apart)).start()
        worker.join(20)
        assert (charged(), batch.status) == ([1], "running")
    work()
    assert [entry.counts for entry in journal.entries("finished")] == [[2, 2, 0, 0]]


@pytest.mark.quick_on_postgres
def test_on_workers_with_celery_calls_and_a_crash(cluster, capsys):
    with Batch("billing", on_finish=finished, on_success=succeeded) as batch:
        charge.using(batch=batch).enqueue(1, gate="open")
    worker = cluster.worker(concurrency=1)
    journal.wait_for("charge")
    with pytest.raises(WaitTimeout):
        batch.wait(0.01)
    worker.kill()
    with batch:
        celery_charge.apply_async([2], batch=batch)
        group(celery_charge.s(3), celery_charge.s(4)).apply_async(batch=batch)
        chain(celery_charge.s(5), celery_charge.s()).apply_async(batch=batch)
        chain(celery_charge.s(6), celery_charge.s().set(batch=batch)).apply_async(batch=batch)
    journal.open_gate("open")
    cluster.worker(env={"SCHEDULER_LOCK_TIMEOUT": 3})
    assert batch.wait(60, progress=True) == (8, 8, 0, 0)
    assert "8/8" in capsys.readouterr().err
    journal.wait_for("succeeded")
    assert [entry.counts for entry in journal.wait_for("finished")] == [[8, 8, 0, 0]]


def monthly(*customers):
    return jobs.run(
        jobs.define("monthly", steps=[jobs.Call(bill, customers=list(customers)), jobs.Call(report)])
    )


def test_a_step_of_a_job_waits_and_resuming_repeats_only_the_failed(db):
    run = monthly(1, -2)
    work("default")
    assert (jobs.get_run(run).status, events()) == ("running", [])
    work()
    assert jobs.get_run(run).status == "failed"
    assert (
        "1 failed. The first was tests.sample.batched.charge: ValueError: Declined."
        in jobs.get_run(run).error
    )
    journal.note("mended")
    jobs.resume(run)
    work()
    assert (jobs.get_run(run).status, events(), charged()) == ("succeeded", ["report"], [-2, -2, 1])


def test_a_step_whose_waiter_was_removed_resumes_with_the_same_batch(db):
    run = monthly(1, 2)
    work("default")
    FutureTask.objects.filter(type=members.WAITER).delete()
    progress.end_abandoned(JobRun.objects.all())

    jobs.resume(run)
    work()

    assert (jobs.get_run(run).status, TaskBatch.objects.count(), charged()) == ("succeeded", 1, [1, 2])


def test_a_changed_step_is_not_passed_over_for_the_batch_of_the_old_one(db):
    run = monthly(1, -2)
    work()
    jobs.update(run.job, steps=[jobs.Shell("true"), *run.job.steps[1:]])

    with pytest.raises(WrongState, match="step 1 has changed"):
        jobs.resume(run, current_version=True)


def test_cancelling_the_run_of_a_job_cancels_its_batch(db):
    run = monthly(1, 2)
    work("default")
    jobs.cancel(run)
    work()
    assert (jobs.get_run(run).status, TaskBatch.objects.get().status, charged()) == (
        "cancelled",
        "cancelled",
        [],
    )
    jobs.resume(run)
    work()
    assert (jobs.get_run(run).status, charged()) == ("succeeded", [1, 2])


def test_only_a_step_can_wait(db):
    handle = bill.enqueue([1])
    work()
    assert "Only a step" in handle.run.error


def test_purges_keep_what_a_batch_needs_and_then_remove_it(db):
    over, live = billing(1, -2), billing(-3)
    charge.using(batch=live, run_after=timedelta(days=1)).enqueue(4)
    work()
    long_ago = timezone.now() - timedelta(days=800)
    TaskRun.objects.update(finished_at=long_ago)
    TaskBatch.objects.filter(pk=over.id).update(finished_at=long_ago)
    call_command("purgelogs")
    assert [run.data for run in TaskRun.objects.all()] == [{"customer": -3}]
    assert (TaskBatch.objects.get().pk, over.counts, live.retry_failed()) == (live.id, (0, 0, 0, 0), 1)


def test_the_admin_leads_to_the_failed_members_and_retries_them(admin_client):
    batch, other = billing(1, -2), billing(-3)
    work()
    pages = "/admin/tasks_app/taskbatch/"
    failures = f"/admin/tasks_app/taskrun/?batch={batch.id}&outcome=final"
    listing = admin_client.get(pages).text
    assert 'class="failed" style="width: 50.00%"' in listing
    assert failures.replace("&", "&amp;") in listing
    assert "Declined." in admin_client.get(f"{pages}{batch.id}/change/").text
    [failed] = admin_client.get(failures).context["cl"].result_list
    assert (
        f"{pages}{batch.id}/change/" in admin_client.get(f"/admin/tasks_app/taskrun/{failed.pk}/change/").text
    )
    admin_client.post(pages, {"action": "retry", "_selected_action": batch.id})
    assert (WorkerTask.objects.get().data, other.counts.failed) == ({"customer": -2}, 1)
    admin_client.post(pages, {"action": "cancel", "_selected_action": batch.id, "confirmed": "1"})
    assert batch.counts == (2, 1, 0, 1)


@pytest.mark.once
def test_the_examples_in_the_docs(cluster):
    (cluster.folder / "billing.py").write_text("\n".join(blocks("docs/batches.md", "python")))
    env = {"SCHEDULER_IMPORTS": "billing", "PYTHONPATH": f"{ROOT}:{cluster.folder}"}
    worker = cluster.worker(env=env)
    ran = cluster.python("import scheduler_project.setup, billing; billing.main()", env)
    assert ran.stdout == "Counts(members=100, succeeded=100, failed=0, cancelled=0)\n", ran.stderr
    worker.wait_for_log("Closed, with 0 failures")
