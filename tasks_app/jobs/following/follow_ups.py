"""The runs that other jobs' runs set off as they end."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from datetime import datetime
from typing import NamedTuple

from tasks_app.core.options import MAX_LABEL_LENGTH
from tasks_app.engine.database import bulk, db
from tasks_app.exceptions import InvalidInput
from tasks_app.jobs import params
from tasks_app.jobs.timetable import follow_up_skips, links, skips, slots
from tasks_app.jobs.timetable.slots import Stretch
from tasks_app.models import Job, JobRun
from tasks_app.models.jobs import Missed, Overlap
from tasks_app.schedules import After

Status = JobRun.Status


class Wanted(NamedTuple):
    """A run of a follower, with the runs that it follows in the order in which they ended."""

    job: Job
    slot: datetime
    zone: str
    after: Sequence[JobRun]


def request(ended: Collection[JobRun]) -> list[int]:
    """Tell the followers, without their locks, and return the ids of those that may have a run to start."""
    ended = sorted((run for run in ended if not run.job.deleted_at), key=lambda run: run.pk)
    followers = links.followers_by_leader([run.job for run in ended])
    wanted, news, skipped = [], [], []
    for run in ended:
        for job, after in followers[run.job_id]:
            if not after.is_in_force(run.finished_at or run.triggered_at):
                continue
            slot, zone = run.slot or run.triggered_at, run.slot_zone or slots.zone_of(run.job)
            if after.waits_for_all:
                news.append((job, slot, zone))
            elif job.is_active and ends_as_asked(run, after):
                wanted.append(Wanted(job, slot, zone, [run]))
            else:
                cause = follow_up_skips.of_own_slots(run.job, Stretch("", slot, slot), zone)
                skipped.append(follow_up_skips.for_follower(job, cause, ending_in_words(run.job, run)))
    store(wanted)
    follow_up_skips.open_slots(news)
    follow_up_skips.record(skipped)
    return [each.job.pk for each in wanted] + [job.pk for job, _, _ in news]


def ends_as_asked(run: JobRun, after: After) -> bool:
    return run.status != Status.CANCELLED and after.accepts(succeeded=run.status == Status.SUCCEEDED)


def ending_in_words(job: Job, run: JobRun) -> str:
    return f"“{job.name}” {'was cancelled' if run.status == Status.CANCELLED else run.status}"


def store(wanted: Sequence[Wanted]) -> None:
    """Store them as waiting runs, or as skipped ones if the parameters that they inherit do not fit."""
    rows, refused = [], []
    for job, slot, zone, after in wanted:
        try:
            given = params.inherited(job, after)
        except InvalidInput as error:
            stretch = Stretch(JobRun.SkipReason.UNMET, slot, slot)
            refused.append(follow_up_skips.Skipped(job, stretch, zone, None, str(error).removesuffix(".")))
            continue
        rows.append(
            {
                "job_id": job.pk,
                "version": job.version,
                "status": str(Status.DUE),
                "trigger": str(JobRun.Trigger.FOLLOW_UP),
                "triggered_by": ", ".join(f"{run.job.name} #{run.pk}" for run in after)[-MAX_LABEL_LENGTH:],
                "slot": slot,
                "slot_zone": zone,
                "backfill_id": next((run.backfill_id for run in reversed(after) if run.backfill_id), None),
                "follows_request": any(map(_slot_was_requested, after)),
                **params.columns(job, given),
            }
        )
    bulk.insert_rows(JobRun, rows)
    follow_up_skips.record(refused)


def _slot_was_requested(run: JobRun) -> bool:
    by_hand = run.trigger == JobRun.Trigger.MANUAL and run.slot is not None
    return by_hand or run.was_resumed or run.follows_request


def skip_overlapping(jobs: Collection[Job]) -> None:
    """Apply to the follow-ups that locked jobs have had no room for what `overlap` and `missed` say.

    Those of a backfill, a resume or a run for a slot all wait, since somebody asked for each of their slots.
    """
    runs = JobRun.objects.waiting().filter(
        trigger=JobRun.Trigger.FOLLOW_UP, was_resumed=False, follows_request=False, backfill_id=None
    )
    waiting = defaultdict(list)
    for job_id, run_id in runs.filter(job__in=db.id_list([job.pk for job in jobs])).values_list("job", "id"):
        waiting[job_id].append(run_id)
    surplus = []
    for job in jobs:
        line = sorted(waiting[job.pk])
        if job.overlap == Overlap.SKIP:
            surplus += line
        else:
            surplus += line[slots.MAX_CATCH_UP :] if job.missed == Missed.ALL else line[:-1]
    if surplus:
        skips.drop(JobRun.objects.filter(id__in=db.id_list(surplus)), JobRun.SkipReason.OVERLAP)
