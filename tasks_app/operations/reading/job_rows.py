"""Finding jobs and their runs for people to read."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from tasks_app import jobs
from tasks_app.core.notation import parse_id
from tasks_app.engine.database import db
from tasks_app.exceptions import NotFound
from tasks_app.models import Job, JobRun, Suspension
from tasks_app.models.jobs import JOB
from tasks_app.operations import states


def last_runs(jobs: list[Job], count: int) -> dict[int, list[tuple[int, str]]]:
    """The ids and statuses of each job's last runs, the oldest first, by one index probe for each job."""
    probes = [
        f"""SELECT * FROM (SELECT job_id, id, status FROM {JobRun._meta.db_table} WHERE job_id = {job.pk:d}
                           ORDER BY id DESC LIMIT {count:d}) AS latest"""
        for job in jobs
    ]
    found = sorted(db.query(" UNION ALL ".join(probes))) if probes else []
    statuses = states.of_job_runs({run_id: status for _, run_id, status in found})
    runs = defaultdict(list)
    for job_id, run_id, _ in found:
        runs[job_id].append((run_id, statuses[run_id]))
    return runs


def job_as_typed(given: str, tenant: str | None = None) -> Job:
    """A name comes before an id, so that a job called 7 can be reached."""
    try:
        return jobs.get(given, tenant=tenant)
    except NotFound:
        with suppress(NotFound):
            return jobs.get(parse_id(given) or given, tenant=tenant)
        raise


def exempt_jobs(suspension: Suspension | None) -> list[str]:
    ids = (suspension and suspension.exempt_jobs) or []
    exempt = Job.objects.filter(id__in=ids).select_related("tenant").only("name", "tenant__name")
    return [*map(str, exempt.order_by("name"))]


def note_tenants(tasks: Sequence[Any]) -> None:
    """Give the rows of tasks their `tenant`: the name of that of the job whose step they are, if any."""
    run_ids = [task.owner_id for task in tasks if task.owner_kind == JOB]
    runs = JobRun.objects.filter(id__in=db.id_list(run_ids)).values_list("id", "job__tenant__name")
    tenants = dict(runs) if run_ids else {}
    for task in tasks:
        task.tenant = tenants.get(task.owner_id) if task.owner_kind == JOB else None
