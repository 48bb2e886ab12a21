"""Jobs: named, versioned lists of steps with a schedule. Every face changes them through these verbs."""

from tasks_app.jobs import records
from tasks_app.jobs.defining.agents import define_agent
from tasks_app.jobs.defining.definitions import (
    activate,
    deactivate,
    define,
    define_many,
    delete,
    get,
    restore,
    switch_many,
    update,
)
from tasks_app.jobs.importing.files import export, load
from tasks_app.jobs.monitoring import expectations as expectations
from tasks_app.jobs.monitoring import unknown_holidays as unknown_holidays
from tasks_app.jobs.monitoring.status import JobStatus, statuses
from tasks_app.jobs.records import read_all_active
from tasks_app.jobs.running.backfills import Backfill, backfill, cancel_backfill
from tasks_app.jobs.running.runs import cancel, get_run, resume, run, wait
from tasks_app.jobs.scheduling import firing as firing
from tasks_app.jobs.steps import (
    SQL,
    Call,
    Command,
    GenericAgent,
    NatsPublish,
    Pause,
    Resume,
    Shell,
    Step,
    StepFailed,
)

__all__ = [
    "SQL",
    "Backfill",
    "Call",
    "Command",
    "GenericAgent",
    "JobStatus",
    "NatsPublish",
    "Pause",
    "Resume",
    "Shell",
    "Step",
    "StepFailed",
    "activate",
    "backfill",
    "cancel",
    "cancel_backfill",
    "deactivate",
    "define",
    "define_agent",
    "define_many",
    "delete",
    "export",
    "get",
    "get_run",
    "load",
    "read_all_active",
    "records",
    "restore",
    "resume",
    "run",
    "statuses",
    "switch_many",
    "update",
    "wait",
]
