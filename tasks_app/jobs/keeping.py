"""A job's `keep` and `keep_failed` hold for its runs, as well as for their steps."""

from collections.abc import Collection
from datetime import timedelta

import msgspec
from django.db.models import OuterRef, Subquery

from tasks_app.core.keeping import Keep, seconds_to_keep
from tasks_app.engine.database import bulk, db
from tasks_app.models import JobRun, JobVersion


class _Chosen(msgspec.Struct):
    keep: Keep | None = None
    keep_failed: Keep | None = None


def may_have_keep(run: JobRun) -> bool:
    """This takes no statement, so that jobs without these options pay for none."""
    return run.version != run.job.version or _chosen(run.job.options) != _Chosen()


def note_ends(run_ids: Collection[int]) -> None:
    """Give runs that have just ended their `keep_until`, by the version of the job that each has."""
    if not run_ids:
        return
    version = JobVersion.objects.filter(job=OuterRef("job"), version=OuterRef("version"))
    runs = JobRun.objects.filter(pk__in=db.id_list([*run_ids]))
    with_options = runs.annotate(options=Subquery(version.values("options")))
    rows = []
    for pk, status, finished_at, options in with_options.values_list(
        "pk", "status", "finished_at", "options"
    ):
        chosen = _chosen(options)
        seconds = seconds_to_keep(
            chosen.keep, chosen.keep_failed, succeeded=status == JobRun.Status.SUCCEEDED
        )
        if seconds and finished_at:
            rows.append({"id": pk, "keep_until": finished_at + timedelta(seconds=seconds)})
    bulk.update_rows(JobRun, rows)


def _chosen(options: object) -> _Chosen:
    try:
        return msgspec.convert(options, _Chosen)
    except msgspec.ValidationError:  # A job that was damaged in the database must still end its runs.
        return _Chosen()
