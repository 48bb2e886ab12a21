"""The campaign's batches, maps and undone workflow runs, and how they are judged."""

from collections import Counter

from django.db import transaction

from tasks_app import Batch
from tasks_app.models import TaskBatch, TaskRun, WorkflowRun
from tasks_app.workflows import WorkflowHandle
from tests.sample import campaign
from tests.sample.campaign_batches import add_members, booking, member, on_finish, on_success

ADDED = 3
BOOKINGS = WorkflowRun.objects.filter(workflow=booking.name)


def send(seconds):
    """Start batches and runs, and cancel the runs that sleep. Return the members that each batch must get."""
    sizes = {}
    with transaction.atomic():
        for fails in (False, True):
            with Batch("campaign", on_finish=on_finish, on_success=on_success) as batch:
                member.using(batch=batch).enqueue_many([{"seconds": seconds}, {"fails": fails}, {}, {}])
                add_members.using(batch=batch).enqueue(ADDED)
                campaign.count_on_acking_late.apply_async([0], batch=batch)
            sizes[batch.id] = 6 + ADDED
        booking.start_many(
            {"number": None, "ending": end, "seconds": seconds} for end in ("failed", "cancelled")
        )
    cancel_sleepers()
    return sizes


def cancel_sleepers():
    for run in BOOKINGS.unfinished().exclude(waits_for=""):
        WorkflowHandle.of(run).cancel()


def wrong_batches(sizes):
    """Each is over, counts what the history shows, and called back once, after its last member."""
    finals = TaskRun.objects.filter(final=True)
    callbacks = list(finals.filter(type__in=[on_finish.type, on_success.type]))

    def is_right(row):
        runs = list(row.member_runs)
        succeeded = sum(run.status == "succeeded" for run in runs)
        has_added = any(run.type == add_members.type and run.status == "succeeded" for run in runs)
        size = sizes[row.pk] - (0 if has_added else ADDED)
        counts = [size, succeeded, size - succeeded, 0]
        calls = [run for run in callbacks if run.data["batch_id"] == row.pk]
        return (
            row.status == ("succeeded" if succeeded == size else "failed")
            and (len(runs), list(Batch.get(row.pk).counts)) == (size, counts)
            and Counter(run.type for run in calls)
            == +Counter({on_finish.type: 1, on_success.type: succeeded == size})
            and all(run.create_time >= max(each.finished_at for each in runs) for run in calls)
            and all(run.result == counts for run in calls if run.result)
        )

    rows = TaskBatch.objects.in_bulk(sizes)
    return [pk for pk in sizes if pk not in rows or not is_right(rows[pk])]


def wrong_undos():
    """Unless a task kept crashing, both steps succeeded once, and were then undone once, the last first."""

    def story(run):
        steps = run.step_runs.filter(status="succeeded", type__startswith="workflow.booking.")
        options = run.message["data"]["options"]
        return (
            [each.type.rpartition(".")[2] for each in steps],
            options.get("mapped"),
            run.status == options["ending"],
        )

    right = ["reserve", "confirm", "confirm:undo", "reserve:undo"], [0, 1, 2], True
    return [
        (run.key, story(run)) for run in BOOKINGS.all() if story(run) != right and "3 times" not in run.error
    ]


def happened():
    batches = TaskBatch.objects.filter(name="campaign")
    return {
        **{f"a batch that {end}": batches.filter(status=end).exists() for end in ("succeeded", "failed")},
        **{
            f"an undone run that {end}": BOOKINGS.filter(status=end).exists()
            for end in ("cancelled", "failed")
        },
    }
