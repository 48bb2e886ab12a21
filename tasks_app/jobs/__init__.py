"""Jobs: named, versioned lists of steps with a schedule. Every face changes them through these verbs.

The life of a job, in reading order:

    defining    A definition is checked, and stored as a new version.
    timetable   Its bookmark says when it is next due.
    scheduling  A beat finds it there, and stores a run with the task of its first step.
    steps       A worker runs that task.
    running     As the task ends, the run goes on to its next step, or ends.
    following   Its end may start the jobs that follow it.
    monitoring  People and monitors hear how it went.

`importing` and `records` are other ways to define jobs.
"""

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
from tasks_app.jobs.defining.switches import Pause, Resume
from tasks_app.jobs.importing.files import export, load
from tasks_app.jobs.monitoring import expectations as expectations
from tasks_app.jobs.monitoring import unknown_holidays as unknown_holidays
from tasks_app.jobs.monitoring.status import JobStatus, statuses
from tasks_app.jobs.records import read_all_active
from tasks_app.jobs.running.backfills import Backfill, backfill, cancel_backfill
from tasks_app.jobs.running.runs import cancel, get_run, resume, run, wait
from tasks_app.jobs.scheduling import firing as firing
from tasks_app.jobs.steps import SQL, Call, Command, GenericAgent, NatsPublish, Shell, Step, StepFailed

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
