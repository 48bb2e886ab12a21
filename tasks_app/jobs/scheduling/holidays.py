"""Recording the slots that fall on holidays. A bookmark passes over them, so firing never sees them."""

from collections.abc import Iterable
from typing import Any

from tasks_app.engine.database import bulk, db
from tasks_app.exceptions import InvalidInput
from tasks_app.jobs.timetable import skips, slots
from tasks_app.models import Job, JobRun, RecurrentTask
from tasks_app.schedules.errors import MissingExtra
from tasks_app.schedules.wallclock import TICK

HOLIDAY_ROWS = 2500


def record_holidays() -> None:
    now = db.now()
    due = RecurrentTask.objects.filter(holiday_check_time__lte=now).order_by("holiday_check_time")
    if not due.exists():
        return
    with db.transaction():
        locked = due.select_for_update(skip_locked=True)[:HOLIDAY_ROWS]
        rows: Iterable[Any] = locked.values_list("owner_id", "id", "holiday_check_time")
        by_job = {job_id: (bookmark_id, since) for job_id, bookmark_id, since in rows}
        jobs = Job.objects.filter(id__in=db.id_list([*by_job])).select_for_update(
            skip_locked=True, no_key=True
        )
        skipped, moved = [], []
        for job in jobs.only("version", "schedule"):
            (bookmark_id, since), check = by_job[job.pk], None
            try:
                schedule = slots.schedule_of(job)
                check = schedule.next_holiday_check(now)
                for stretch in schedule.skipped_for_holidays(since - TICK, now):
                    skipped.append(
                        skips.Skip(job.pk, job.version, slots.Stretch(JobRun.SkipReason.HOLIDAY, *stretch))
                    )
            except MissingExtra:
                continue
            except InvalidInput:
                pass  # Firing reports a damaged schedule.
            moved.append({"id": bookmark_id, "holiday_check_time": check})
        skips.record(skipped, now)
        bulk.update_rows(RecurrentTask, moved)
