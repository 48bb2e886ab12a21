"""What the scheduler service does for jobs besides firing them."""

import logging
from collections.abc import Callable

from django.db.models import Exists, OuterRef

from tasks_app.core import features
from tasks_app.engine import recurrence
from tasks_app.engine.database import db, db_errors
from tasks_app.engine.heartbeat import Heartbeat
from tasks_app.engine.settling import pending_endings
from tasks_app.jobs.defining import fields, versions
from tasks_app.jobs.running import progress
from tasks_app.jobs.scheduling import holidays
from tasks_app.jobs.timetable import bookmarks
from tasks_app.models import Beat, Job, JobRun, RecurrentTask
from tasks_app.models.jobs import JOB
from tasks_app.schedules import Autorun

REVIEW_ROWS = 1000
_AUTORUN = {"trigger": JobRun.Trigger.AUTORUN, "triggered_by": fields.SYSTEM}

logger = logging.getLogger("belfry")

# Called when a beat starts and by `scheduler tick`, to define the jobs that settings or code declare.
declarers: list[Callable[[], None]] = []


def declarer(function: Callable[[], None]) -> Callable[[], None]:
    declarers.append(function)
    return function


def declare() -> None:
    """Define what settings and code declare. A fault in one declaration stops no schedule."""
    features.load()
    for declarer in declarers:
        contained(declarer)


def contained(duty: Callable[[], None]) -> None:
    try:
        duty()
    except Exception as error:
        if db_errors.is_transient(error):
            raise
        logger.exception("Beat failed in %s.", duty.__name__)


def sign_on(beat: Beat, heartbeat: Heartbeat) -> None:
    """Announce a beat. The service starts, and autorun jobs run, with the first beat that finds no other.

    A job that names a host runs with the first beat on that host.
    """
    with db.transaction():
        db.lock_named("the start of the scheduler service")
        others = {other.host for other in Beat.objects.alive().exclude(pk=beat.pk) if not other.is_gone()}
        heartbeat.beat()
        if beat.host in others:
            return
        hosts = [beat.host] if others else [beat.host, None]
        wanted = Job.objects.filter(is_active=True, schedule__in=[Autorun(host).to_json() for host in hosts])
        if suspension := recurrence.suspension():
            wanted = wanted.filter(id__in=db.id_list(suspension.exempt_jobs or ()))
        # A request takes no lock, so a job that somebody's open transaction holds keeps no beat waiting.
        JobRun.objects.bulk_create(
            JobRun(job=job, version=job.version, status=JobRun.Status.DUE, **_AUTORUN)
            for job in wanted.exclude(id__in=JobRun.objects.requested().values("job")).order_by("id")
        )
        progress.start_unattended()


def review(after_id: int) -> int:
    """Catch up with what was done to the next few jobs behind Belfry's back. Return where to go on."""
    page = Job.objects.filter(id__gt=after_id).order_by("id").values_list("id", flat=True)
    last_id = page[REVIEW_ROWS - 1 :].first()
    jobs = Job.objects.filter(id__gt=after_id, **({"id__lte": last_id} if last_id else {}))
    if jobs.filter(~versions.ON_RECORD).exists():
        versions.record_external_changes(jobs)
    unmarked = jobs.filter(~Exists(RecurrentTask.objects.filter(owner_kind=JOB, owner_id=OuterRef("pk"))))
    if unmarked.exists():
        with db.transaction():
            free = unmarked.select_for_update(skip_locked=True, no_key=True)
            bookmarks.place(list(free.values(*bookmarks.JOB_FIELDS)), db.now())
    of_these_jobs = {"job__gt": after_id, **({"job__lte": last_id} if last_id else {})}
    pending_endings.redeliver()  # Upkeep does too, but may be busy with another duty.
    progress.end_abandoned(JobRun.objects.filter(**of_these_jobs))
    progress.start_unattended()
    contained(holidays.record_holidays)
    return last_id or 0
