"""Alerts for what a job did not do: succeed in time, or fire. Workers raise them, so they need no beat."""

from datetime import datetime, timedelta

from django.db import connection
from django.db.models import DateTimeField, DurationField, Exists, ExpressionWrapper, F, Func, OuterRef, Value
from django.db.models.functions import Coalesce

from tasks_app import notifications
from tasks_app.core.durations import format_duration
from tasks_app.core.notation import time_with_zone
from tasks_app.engine import duties
from tasks_app.engine.database import db
from tasks_app.jobs.monitoring import reporting
from tasks_app.models import AlertCounter, Job, JobRun, JobVersion
from tasks_app.notifications import Notice, Subject

LOOK_SECONDS = 5.0
REPORTS_AT_ONCE = 1000
OVERDUE = "overdue_job"

_EXPECTING = Job.objects.filter(is_active=True, expect_success_every__isnull=False)
_REPORTED = AlertCounter.objects.filter(scope=OVERDUE, failing=True)
_UNREPORTED = JobRun.objects.filter(unreported_slots__isnull=False)


@duties.every(LOOK_SECONDS, if_any=[_EXPECTING, _REPORTED, _UNREPORTED])
def watch() -> None:
    _watch_successes(db.now())
    _report_missed_slots()


def _watch_successes(now: datetime) -> None:
    overdue, reported = _overdue(now), set(map(int, notifications.ongoing(OVERDUE)))
    notifications.report_lasting(
        OVERDUE,
        [_is_overdue(job) for job in some_jobs(overdue - reported)],
        [_is_overdue_no_more(job, now) for job in some_jobs(reported - overdue)],
    )


def some_jobs(ids: set[int]) -> list[Job]:
    jobs = Job.with_deleted.select_related("tenant")
    return list(jobs.filter(id__in=db.id_list(sorted(ids)[:REPORTS_AT_ONCE]))) if ids else []


def _overdue(now: datetime) -> set[int]:
    """The jobs that have been active for as long as they expect a success in, and have had none."""
    # SQLite keeps a duration as whole microseconds.
    native = connection.features.has_native_duration_field
    template = "(%(expressions)s * interval '1 second')" if native else "CAST(%(expressions)s * 1e6 AS INT)"
    period = Func("expect_success_every", template=template, output_field=DurationField())
    expecting = _EXPECTING.annotate(
        since=ExpressionWrapper(Value(now) - period, DateTimeField()),
        fine_at=Coalesce("last_success_at", "created_at"),
    )
    was_off = JobVersion.objects.filter(job=OuterRef("pk"), is_active=False, valid_to__gt=OuterRef("since"))
    return set(expecting.filter(~Exists(was_off), fine_at__lt=F("since")).values_list("id", flat=True))


def _is_overdue(job: Job) -> Notice:
    period = format_duration(timedelta(seconds=job.expect_success_every or 0))
    last = f"Its last success was at {time_with_zone(job.last_success_at)}." if job.last_success_at else ""
    return subject_for(job), f"{job} has not succeeded for {period}. {last or 'It never has.'}"


def _is_overdue_no_more(job: Job, now: datetime) -> Notice:
    if job.last_success_at and (now - job.last_success_at).total_seconds() < (job.expect_success_every or 0):
        return subject_for(job), f"{job} has succeeded, at {time_with_zone(job.last_success_at)}."
    return subject_for(job), f"{job} has been changed, and no success is overdue now."


def subject_for(job: Job) -> Subject:
    return Subject(job.pk, str(job), recipients=job.notify, tenant_id=job.tenant_id, run=job)


def _report_missed_slots() -> None:
    while _UNREPORTED.exists():
        with db.transaction():
            free = _UNREPORTED.select_related("job__tenant").select_for_update(
                skip_locked=True, of=["self"], no_key=True
            )
            if not (stretches := list(free[:REPORTS_AT_ONCE])):
                return
            reporting.missed(stretches)
            JobRun.objects.filter(id__in=db.id_list([each.pk for each in stretches])).update(
                unreported_slots=None
            )
