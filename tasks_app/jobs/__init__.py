"""Jobs: named, versioned lists of steps with a schedule. Every face changes them through these verbs."""

from tasks_app.jobs import firing as firing
from tasks_app.jobs import records
from tasks_app.jobs.agents import define_agent
from tasks_app.jobs.definitions import (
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
from tasks_app.jobs.records import read_all_active
from tasks_app.jobs.runs import cancel, get_run, resume, run, wait
from tasks_app.jobs.status import JobStatus, statuses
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
    "cancel",
    "deactivate",
    "define",
    "define_agent",
    "define_many",
    "delete",
    "get",
    "get_run",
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
