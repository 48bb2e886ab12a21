"""The slots for which a job waits until all the jobs that it follows have ended.

Their runs are the truth. An `OpenSlot` only says where to look, and is stored with each ending, under no
lock. If two jobs end at once in two processes, neither sees the other's ending. But each leaves a row with
news, and those are only dealt with under the follower's lock. The process that finds it taken goes on
without waiting, so its row outlasts the other's review, and the next review sees both endings.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from enum import Enum, auto
from itertools import chain
from typing import NamedTuple

from django.db.models import Max

from tasks_app.engine.database import db
from tasks_app.exceptions import InvalidInput
from tasks_app.jobs.following import follow_ups
from tasks_app.jobs.timetable import follow_up_skips, links
from tasks_app.jobs.timetable.follow_up_skips import Skipped
from tasks_app.jobs.timetable.slots import Stretch
from tasks_app.models import Job, JobRun, OpenSlot
from tasks_app.models.job_runs import SCHEDULED
from tasks_app.schedules import After
from tasks_app.schedules.wallclock import TICK

Status = JobRun.Status

SLOTS_AT_ONCE = 1000
SLOTS_SHOWN = 20
_RUN_FIELDS = (
    *("job", "status", "trigger", "slot", "last_slot", "skip_reason"),
    *("triggered_at", "started_at", "finished_at", "emptied_at"),
    *("backfill_id", "was_resumed", "follows_request", "given_params"),
)


class Verdict(Enum):
    MET = auto()
    OPEN = auto()
    NEVER = auto()  # Unless somebody runs the job for that slot.


class Standing(NamedTuple):
    """Where one of the followed jobs stands for a slot."""

    job: Job
    verdict: Verdict
    words: str
    run: JobRun | None = None


class Awaited(NamedTuple):
    slot: datetime
    zone: str
    missing: list[Standing]


class _History:
    """What a follower, and the jobs before it, have on record for some slots."""

    def __init__(self, follower: Job, after: After, slots: Collection[datetime]) -> None:
        self._after = after
        self._leaders = list(links.leaders(follower).only("name", "tenant", "is_active"))
        self._upstream: Mapping[str, links.Upstream] = {}
        with suppress(InvalidInput):  # Then it cannot tell that a job has no such slot, and goes on waiting.
            self._upstream = links.upstream(follower.tenant_id, [follower])
        self._schedules = self._upstream[follower.name].slots.schedules if self._upstream else set()
        jobs = [follower, *self._leaders, *(each.job for each in self._upstream.values())]
        own = JobRun.objects.filter(job__in=db.id_list([job.pk for job in jobs])).only(*_RUN_FIELDS)
        self._runs: dict[tuple[int, datetime], list[JobRun]] = defaultdict(list)
        # SQLite compares times as text, and writes its own with fewer digits, so they are found by a range.
        period = min(slots) - timedelta(seconds=1), max(slots) + timedelta(seconds=1)
        # Each of these has an index of its own.
        for run in chain(
            own.filter(SCHEDULED, slot__in=slots),
            own.filter(~SCHEDULED, slot__in=slots),
            own.filter(~SCHEDULED, slot=None, triggered_at__range=period),
        ):
            self._runs[run.job_id, run.slot or run.triggered_at].append(run)
        self._stretches: dict[int, list[JobRun]] = defaultdict(list)
        for run in own.filter(last_slot__gte=min(slots), slot__lt=max(slots)):
            self._stretches[run.job_id].append(run)

    def runs(self, job: Job, slot: datetime) -> list[JobRun]:
        return [run for run in self._runs.get((job.pk, slot), ()) if run.status != Status.SKIPPED]

    def has_followed(self, follower: Job, slot: datetime) -> bool:
        """A run that was cancelled before it began counts only until a job before it ends once more."""
        endings = [run for job in self._leaders for run in self.runs(job, slot) if _is_an_ending(run)]
        last_ending = max((run.finished_at for run in endings if run.finished_at), default=None)
        return any(
            _is_an_ending(run) or not (last_ending and run.finished_at and last_ending > run.finished_at)
            for run in self.runs(follower, slot)
            if run.trigger == JobRun.Trigger.FOLLOW_UP
        )

    def skip(self, job: Job, slot: datetime) -> JobRun | None:
        exact = (run for run in self._runs.get((job.pk, slot), ()) if run.status == Status.SKIPPED)
        around = (
            run
            for run in self._stretches[job.pk]
            if run.slot and run.last_slot and run.slot <= slot <= run.last_slot
        )
        return next(chain(exact, around), None)

    def slot_before(self, slot: datetime) -> datetime | None:
        return max(filter(None, (each.previous(slot - TICK) for each in self._schedules)), default=None)

    def standings(self, slot: datetime) -> list[Standing]:
        found = [self._standing(job, slot) for job in self._leaders]
        gone = {*self._after.jobs} - {job.name for job in self._leaders}
        return found + [Standing(Job(name=name), Verdict.NEVER, f"“{name}” is gone") for name in sorted(gone)]

    def _standing(self, job: Job, slot: datetime) -> Standing:
        name, runs = f"“{job.name}”", self.runs(job, slot)
        if unfinished := next((run for run in runs if not run.finished_at), None):
            return Standing(job, Verdict.OPEN, f"{name} has yet to end", unfinished)
        if runs:
            # A run that was cancelled before it began has changed nothing, so an earlier ending stands.
            latest = max(runs, key=lambda run: (_is_an_ending(run), run.finished_at, run.pk))
            words = follow_ups.ending_in_words(job, latest)
            if follow_ups.ends_as_asked(latest, self._after):
                return Standing(job, Verdict.MET, words, latest)
            if latest.status == Status.SUCCEEDED:
                return Standing(job, Verdict.NEVER, words, latest)
            return Standing(job, Verdict.OPEN, f"{words}, and {_remedy(job, latest)}", latest)
        if not self._can_have(job, slot):
            return Standing(job, Verdict.NEVER, f"{name} has no slot at that time")
        if skip := self.skip(job, slot):
            return Standing(job, Verdict.NEVER, follow_up_skips.was_skipped(job.name, skip.skip_reason), skip)
        if not job.is_active:
            return Standing(job, Verdict.NEVER, f"{name} is inactive")
        return Standing(job, Verdict.OPEN, f"{name} has not run for this slot")

    def _can_have(self, job: Job, slot: datetime) -> bool:
        """A run by hand may have any slot, and hands it down to the jobs that follow."""
        if (known := self._upstream.get(job.name)) is None:
            return True
        return slot in known.slots or any((source, slot) in self._runs for source in known.sources)


def _is_an_ending(run: JobRun) -> bool:
    return run.status != Status.CANCELLED or run.started_at is not None


def _remedy(job: Job, run: JobRun) -> str:
    if run.emptied_at:
        return "needs a new run for this slot"
    return "can be resumed" if job.is_active else "can be resumed once it is active"


def review(jobs: Collection[Job]) -> None:
    """Deal with the news of locked jobs: store a waiting run for each slot that is complete."""
    by_id, news = {job.pk: job for job in jobs}, defaultdict(list)
    rows = OpenSlot.objects.filter(job__in=db.id_list([*by_id]), has_news=True).order_by("id")
    for row in rows[:SLOTS_AT_ONCE]:
        news[row.job_id].append(row)
    for job_id, own in news.items():
        _review(by_id[job_id], own)


def _review(job: Job, news: Sequence[OpenSlot]) -> None:
    by_slot = {row.slot: row for row in sorted(news, key=lambda row: row.slot)}
    still_open: list[int] = []
    if not job.deleted_at:
        still_open = [by_slot[slot].pk for slot in _decide(job, by_slot.values())]
    # Only the rows with news that we have read are cleared. Another process may have committed an ending and
    # its row since we read the runs. If we deleted that row, nobody would review the slot again.
    OpenSlot.objects.filter(job=job, slot__in=by_slot, has_news=False).delete()
    OpenSlot.objects.filter(id__in=db.id_list([*{row.pk for row in news} - {*still_open}])).delete()
    OpenSlot.objects.filter(id__in=db.id_list(still_open)).update(has_news=False)


def _decide(job: Job, rows: Collection[OpenSlot]) -> list[datetime]:
    """Store the runs and the skips, and return the slots that stay open."""
    after = links.after_of(job.schedule)
    if not (after and after.waits_for_all):
        follow_up_skips.record(
            [_skipped(job, row, None, "Its schedule was changed meanwhile") for row in rows]
        )
        return []
    history, still_open = _History(job, after, [row.slot for row in rows]), []
    wanted, skipped = [], []
    for row in rows:
        if history.has_followed(job, row.slot):
            continue
        standings = history.standings(row.slot)
        if never := next((each for each in standings if each.verdict is Verdict.NEVER), None):
            if not history.skip(job, row.slot):
                skipped.append(_skipped(job, row, history.slot_before(row.slot), never.words))
        elif any(each.verdict is Verdict.OPEN for each in standings):
            still_open.append(row.slot)
        elif job.is_active:
            wanted.append(follow_ups.Wanted(job, row.slot, row.slot_zone, _runs_in_order(standings)))
        elif not history.skip(job, row.slot):
            skipped.append(_skipped(job, row, history.slot_before(row.slot), ""))
    follow_ups.store(wanted)
    follow_up_skips.record(skipped)
    return still_open


def _runs_in_order(standings: Iterable[Standing]) -> list[JobRun]:
    runs = []
    for job, _, _, run in standings:
        if run:
            run.job = job
            runs.append(run)
    return sorted(runs, key=lambda run: (run.finished_at, run.pk))


def _skipped(job: Job, row: OpenSlot, slot_before: datetime | None, detail: str) -> Skipped:
    cause = Skipped(job, Stretch("", row.slot, row.slot), row.slot_zone, slot_before)
    return follow_up_skips.for_follower(job, cause, detail)


def awaited(job: Job) -> list[Awaited]:
    """The newest of a job's open slots, each with the jobs that it still waits for."""
    if not ((after := links.after_of(job.schedule)) and after.waits_for_all):
        return []
    newest = job.open_slots.values_list("slot").annotate(Max("slot_zone")).order_by("-slot")
    if not (zones := dict(newest[:SLOTS_SHOWN])):
        return []
    history = _History(job, after, [*zones])
    return [
        Awaited(slot, zone, missing)
        for slot, zone in zones.items()
        if not history.has_followed(job, slot)
        and (missing := [each for each in history.standings(slot) if each.verdict is not Verdict.MET])
    ]
