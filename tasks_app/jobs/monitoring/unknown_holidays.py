"""Warning of jobs that will fire on holidays, because the `holidays` package does not know that year's."""

from datetime import datetime, timedelta
from functools import cache, partial

from django.db.models import TextField
from django.db.models.functions import Cast

from tasks_app import notifications
from tasks_app.engine import duties
from tasks_app.engine.database import db
from tasks_app.engine.database.dialects import as_json
from tasks_app.exceptions import InvalidInput
from tasks_app.jobs.monitoring import expectations
from tasks_app.jobs.timetable import slots
from tasks_app.models import AlertCounter, Job

LOOK_SECONDS = 300.0
NOTICE = timedelta(days=30)
SCOPE = "unknown_holidays"

_OBSERVING = (
    Job.objects.filter(is_active=True)
    .annotate(schedule_text=Cast("schedule", TextField()))
    .filter(schedule_text__contains='"holidays"')
)
_REPORTED = AlertCounter.objects.filter(scope=SCOPE, failing=True)


def warning_for(job: Job, now: datetime) -> str | None:
    try:
        return _warning(as_json(job.schedule), now)
    except InvalidInput:
        return None  # The schedule is damaged or the package is missing, both of which beat reports.


def _warning(schedule_text: str, now: datetime) -> str | None:
    unknown = slots.schedule_from(schedule_text).unknown_holidays(now, now + NOTICE)
    if not unknown:
        return None
    calendars = " or ".join(f"{code} in {year}" for code, year in unknown)
    return (
        f"The package “holidays” lacks holidays of {calendars}, so this job will fire on them. "
        "Update the package, or list the dates in place of the calendar."
    )


@duties.every(LOOK_SECONDS, if_any=[_OBSERVING, _REPORTED])
def watch() -> None:
    warning_of = cache(partial(_warning, now=db.now()))
    reported, warnings = set(map(int, notifications.ongoing(SCOPE))), {}
    for job_id, schedule_text in _OBSERVING.values_list("id", "schedule_text"):
        try:
            if warning := warning_of(schedule_text):
                warnings[job_id] = warning
        except InvalidInput:
            reported.discard(job_id)  # This worker cannot tell, so it must not end another's warning.
    begun, over = map(expectations.some_jobs, (warnings.keys() - reported, reported - warnings.keys()))
    notifications.report_lasting(
        SCOPE,
        [(expectations.subject_for(job), warnings[job.pk]) for job in begun],
        [(expectations.subject_for(job), f"{job} no longer needs unknown holidays.") for job in over],
    )
