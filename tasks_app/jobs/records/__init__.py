"""Jobs as flat records: a cron expression and one action, with the period in which that was current."""

from tasks_app.jobs.records.instances import instance_list, scheduler_status
from tasks_app.jobs.records.reading import Page, count, get, list_jobs, read_all_active, version, versions
from tasks_app.jobs.records.record import JobRecord
from tasks_app.jobs.records.writing import ImportReport, delete, import_shipped, write, write_many

__all__ = [
    "ImportReport",
    "JobRecord",
    "Page",
    "count",
    "delete",
    "get",
    "import_shipped",
    "instance_list",
    "list_jobs",
    "read_all_active",
    "scheduler_status",
    "version",
    "versions",
    "write",
    "write_many",
]
