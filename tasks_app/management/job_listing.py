"""Jobs, runs and versions as the `jobs` command shows them: as JSON values, and as text."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any
from zoneinfo import ZoneInfo

from tasks_app import jobs
from tasks_app.core import codec
from tasks_app.core.masking import arguments_json, masked_text, masked_value
from tasks_app.core.notation import time_with_zone
from tasks_app.engine.database.dialects import as_json
from tasks_app.exceptions import InvalidInput
from tasks_app.jobs import params
from tasks_app.jobs.following import open_slots
from tasks_app.jobs.steps.base import one_line
from tasks_app.models import Job, JobRun, JobVersion, TaskRun
from tasks_app.models.jobs import Definition
from tasks_app.operations import wording

Facts = dict[str, object]


def summaries(listed: Sequence[Job]) -> list[Facts]:
    statuses = jobs.statuses(listed)
    return [
        {
            "id": job.pk,
            "name": job.name,
            "tenant": job.tenant.name if job.tenant else None,
            "status": statuses[job.pk],
            "schedule": wording.schedule(job.schedule),
            "next_run": job.next_run_at,
            "last_run": job.last_run_at,
            "last_status": job.last_status or None,
        }
        for job in listed
    ]


def details(job: Job) -> Facts:
    plain = (
        "uuid",
        "version",
        "description",
        "is_active",
        "missed",
        "overlap",
        "max_parallel_runs",
        "spread",
        "expect_success_every",
        "options",
    )
    further = ("notify", "origin", "modified_by", "run_count", "average_duration", "last_error")
    return {
        **summaries([job])[0],
        **{name: getattr(job, name) for name in plain + further},
        "params": params.shown(job.params),
        "steps": _steps(job),
        "waits_for": [
            f"{time_with_zone(slot, ZoneInfo(zone))}: {each.words}"
            for slot, zone, missing in open_slots.awaited(job)
            for each in missing
        ],
    }


def of_run(run: JobRun) -> Facts:
    skipped = run.status == JobRun.Status.SKIPPED
    return {
        "id": run.pk,
        "status": run.status,
        "trigger": run.trigger,
        "version": run.version,
        "slot": run.slot,
        "backfill": run.backfill_id,
        "params": run.params,
        "started_at": run.started_at,
        "duration": run.duration,
        "exit_code": run.exit_code,
        "error": run.error,
        "skip_reason": run.skip_reason or None,
        "skip_detail": run.skip_detail or None,
        "skipped_slots": run.slot_count if skipped else None,
        "last_slot": run.last_slot,
    }


def step_runs(run: JobRun) -> list[Facts]:
    return [*map(_of_step, run.step_runs)]


def _of_step(run: TaskRun) -> Facts:
    arguments = arguments_json(run.type, run.data)
    return {
        "step": (run.owner_step or 0) + 1,
        **{name: getattr(run, name) for name in ("status", "attempt", "duration", "exit_code", "error")},
        "result": masked_value(run.shown_result, arguments),
        "output": run.output and masked_text(run.output, arguments),
    }


def of_version(version: JobVersion) -> Facts:
    shown = ("version", "valid_from", "valid_to", "modified_by", "change_reason_code", "change_commentary")
    return {
        **{name: getattr(version, name) for name in shown},
        "schedule": wording.schedule(version.schedule),
    }


def table(rows: Sequence[Facts]) -> str:
    """Columns that are empty throughout are left out."""
    names = [name for name in rows[0] if any(row[name] not in (None, "") for row in rows)]
    lines = [
        [_title(name).upper() for name in names],
        *([one_line(text(row[name])) for name in names] for row in rows),
    ]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def sheet(facts: Facts) -> str:
    if (result := facts.get("result")) is not None:  # Any JSON, where a float is no duration.
        facts = facts | {"result": as_json(result)}
    given = {_title(name): text(value) for name, value in facts.items() if value not in (None, "", [], {})}
    width = max(map(len, given)) + 2
    return "\n".join(
        name.ljust(width) + value.replace("\n", "\n" + " " * width) for name, value in given.items()
    )


def text(value: Any) -> str:
    match value:
        case None | "":
            return "-"
        case datetime():
            return time_with_zone(value)
        case bool():
            return "yes" if value else "no"
        case float():
            return f"{value:.3f} s"
        case list():
            return "\n".join(value)
        case dict():
            return codec.encode(value)
    return str(value)


def _title(name: str) -> str:
    return name.replace("_", " ").capitalize()


def _steps(definition: Definition) -> list[str]:
    try:
        return [jobs.Step.from_json(step).describe() for step in definition.steps]
    except (InvalidInput, TypeError) as error:
        return [f"The job's steps are damaged: {error}"]
