"""Look at jobs and steer them."""

import sys
from argparse import ArgumentParser
from dataclasses import asdict
from io import TextIOWrapper
from typing import Any, TypedDict

from django.core.management import CommandError

from tasks_app import jobs
from tasks_app.exceptions import InvalidInput
from tasks_app.jobs import params
from tasks_app.jobs.defining import fields
from tasks_app.jobs.importing import files
from tasks_app.management import job_listing as listing
from tasks_app.management import json_input
from tasks_app.management.base import BelfryCommand
from tasks_app.models import Job, JobRun
from tasks_app.models.jobs import JOB
from tasks_app.operations import wording
from tasks_app.operations.monitoring import diagnosis
from tasks_app.operations.reading import job_rows, task_rows

ON_A_JOB = {
    "show": "Show a job's definition and state.",
    "run": "Run a job now.",
    "backfill": "Run a job for its past slots from START to END, in order.",
    "activate": "Let a job fire, from its next slot on.",
    "deactivate": "Stop a job from firing. A run that is under way goes on.",
    "history": "List a job's runs and skipped slots, the newest first.",
    "versions": "List a job's versions, the newest first.",
    "restore": "Make an earlier version of a job current.",
    "delete": "Delete a job, and keep its history.",
}
ON_A_RUN = {
    "output": "Show the steps of a run with their output.",
    "resume": "Take up a failed or cancelled run at the step where it ended.",
    "cancel": "End a run, interrupting its step.",
}
OTHERS = {
    "list": "List the jobs.",
    "cancel-backfill": "Cancel the runs of a backfill that are not over.",
    "export": "Print jobs as JSON, without their secrets.",
    "load": "Define the jobs in a file like the one that export prints.",
}
DRY_RUN = "This was a dry run: nothing was stored."
LONGEST_FILE = 64 * 1024 * 1024


class Options(TypedDict, total=False):
    """The command line. Each action has only some of these."""

    job: str
    tenant: str | None
    run: int
    number: int
    limit: int
    wait: bool
    slot: str | None
    param: list[str]
    params: str | None
    current_version: bool
    start: str
    end: str
    rerun: bool
    dry_run: bool
    backfill: int
    jobs: list[str]
    file: str
    comment: str


class Command(BelfryCommand):
    help = "List, show, run, backfill, switch, export, load and delete jobs, and see their history."

    def add_arguments(self, parser: ArgumentParser) -> None:
        actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
        for name, text in {**OTHERS, **ON_A_JOB, **ON_A_RUN}.items():
            _add_options(name, actions.add_parser(name, help=text, description=text))

    def handle(self, *args: Any, **options: Any) -> None:
        self._json = options["json"]
        getattr(self, f"_{options['action'].replace('-', '_')}")(options)

    def _list(self, options: Options) -> None:
        listed = Job.objects.with_next_run().select_related("tenant").order_by("name", "id")
        if options["tenant"] is not None:
            listed = listed.filter(tenant=fields.tenant_id(options["tenant"]))
        self._rows(listing.summaries(list(listed)), "There are no jobs.")

    def _show(self, options: Options) -> None:
        facts = listing.details(_job(options))
        self._say(facts, listing.sheet(facts))

    def _history(self, options: Options) -> None:
        runs = _job(options).runs.order_by("-id")[: _limit(options)]
        self._rows([listing.of_run(run) for run in runs], "The job has not run.")

    def _versions(self, options: Options) -> None:
        versions = _job(options).versions.order_by("-version")[: _limit(options)]
        self._rows([listing.of_version(version) for version in versions], "The job has no versions.")

    def _activate(self, options: Options) -> None:
        self._changed(jobs.activate(_job(options)), "is active")

    def _deactivate(self, options: Options) -> None:
        self._changed(jobs.deactivate(_job(options)), "is inactive")

    def _restore(self, options: Options) -> None:
        self._changed(jobs.restore(_job(options), options["number"]), f"is as in version {options['number']}")

    def _delete(self, options: Options) -> None:
        job = _job(options)
        jobs.delete(job)
        self._say({"id": job.pk, "name": job.name, "deleted": True}, f"Deleted the job {job.name!r}.")

    def _run(self, options: Options) -> None:
        job = _job(options)
        self._started(jobs.run(job, slot=options["slot"], params=_params(job, options)), options)

    def _resume(self, options: Options) -> None:
        self._started(jobs.resume(options["run"], current_version=options["current_version"]), options)

    def _cancel(self, options: Options) -> None:
        if not jobs.cancel(options["run"]):
            raise CommandError(f"Run {options['run']} is over already.")
        self._say(listing.of_run(jobs.get_run(options["run"])), f"Cancelled run {options['run']}.")

    def _backfill(self, options: Options) -> None:
        job, dry_run = _job(options), options["dry_run"]
        backfill = jobs.backfill(
            job,
            options["start"],
            options["end"],
            rerun=options["rerun"],
            dry_run=dry_run,
            params=_params(job, options),
        )
        lines = wording.backfill(job, backfill)
        if backfill.succeeded:
            lines.append("--rerun takes those that have succeeded too.")
        if backfill.id:
            lines.append(f"That is backfill {backfill.id}. To stop it: jobs cancel-backfill {backfill.id}")
        self._say(asdict(backfill), "\n".join([*lines, *[DRY_RUN] * dry_run]))
        if options["wait"] and backfill.id:
            ended = [jobs.wait(run) for run in backfill.runs.filter(job=job)]
            if failed := [run for run in ended if run.status != JobRun.Status.SUCCEEDED]:
                raise CommandError(f"{len(failed):,} of its runs did not succeed, first run {failed[0].pk}.")

    def _cancel_backfill(self, options: Options) -> None:
        if not (count := jobs.cancel_backfill(options["backfill"])):
            raise CommandError(f"Backfill {options['backfill']} is over already.")
        self._say({"id": options["backfill"], "cancelled": count}, f"Cancelled {count:,} of its runs.")

    def _export(self, options: Options) -> None:
        chosen = Job.objects.filter(origin="").select_related("tenant").order_by("name", "tenant__name")
        if options["tenant"] is not None:
            chosen = chosen.filter(tenant=fields.tenant_id(options["tenant"]))
        named = [_job({**options, "job": job}) for job in options["jobs"]]
        if isinstance(sys.stdout, TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")  # JSON is that in any locale.
        self.stdout.write(files.as_text(jobs.export(named or chosen)))

    def _load(self, options: Options) -> None:
        given = json_input.read_file(options["file"], LONGEST_FILE)
        loaded = jobs.load(given, dry_run=options["dry_run"], comment=options["comment"])
        lines = []
        for job in loaded:
            lines += [f"{job.change:<9} {job.name}{f' ({job.tenant})' if job.tenant else ''}"]
            lines += [f"  {line}" for line in job.difference if options["dry_run"] or job.change == "updated"]
        lines = [*(lines or ["The file has no jobs."]), *[DRY_RUN] * options["dry_run"]]
        self._say([job._asdict() for job in loaded], "\n".join(lines))

    def _output(self, options: Options) -> None:
        self._run_in_full(jobs.get_run(options["run"]))

    def _started(self, run: JobRun, options: Options) -> None:
        step = task_rows.live_step(JOB, run.pk)
        if step and diagnosis.Obstacle.NO_WORKER in diagnosis.of_queue(step.queue):
            self.stderr.write(f"No worker serves the queue {step.queue!r}, so the run waits for one.")
        if not options["wait"]:
            state = "waits for an earlier run" if run.status == JobRun.Status.DUE else "is queued"
            self._say(listing.of_run(run), f"Run {run.pk} of the job {run.job.name!r} {state}.")
            return
        run = jobs.wait(run)
        self._run_in_full(run)
        if run.status != JobRun.Status.SUCCEEDED:
            raise CommandError(f"Run {run.pk} did not succeed: {run.error or run.status}")

    def _run_in_full(self, run: JobRun) -> None:
        facts, steps = listing.of_run(run), listing.step_runs(run)
        self._say({**facts, "steps": steps}, "\n\n".join(map(listing.sheet, [facts, *steps])))

    def _changed(self, job: Job, state: str) -> None:
        coming = f" Its next run is at {listing.text(job.next_run_at)}." if job.next_run_at else ""
        self._say(listing.details(job), f"The job {job.name!r} {state}.{coming}")

    def _rows(self, rows: list[listing.Facts], if_none: str) -> None:
        self._say(rows, listing.table(rows) if rows and not self._json else if_none)

    def _say(self, value: Any, words: str) -> None:
        if self._json:
            self.write_json(value)
        else:
            self.stdout.write(words)


def _add_options(name: str, action: ArgumentParser) -> None:
    add = action.add_argument
    add("--json", action="store_true", help="Print JSON.")
    if name in ON_A_RUN:
        add("run", type=int, help="The run's id.")
    if name in (*ON_A_JOB, "list", "export"):
        add("--tenant", help="The name of a tenant.")
    if name in ON_A_JOB:
        add("job", help="The job's name, id or UUID.")
    if name in ("run", "resume", "backfill"):
        add("--wait", action="store_true", help="Wait for the end, and exit with 1 unless it succeeds.")
    if name in ("backfill", "load"):
        add("--dry-run", action="store_true", help="Show what would happen, and store nothing.")
    if name in ("run", "backfill"):
        add(
            "--param",
            action="append",
            default=[],
            metavar="NAME=VALUE",
            help="Set one of the job's parameters.",
        )
        add("--params", metavar="JSON", help="Set several: a JSON object, @FILE, or - for standard input.")
    match name:
        case "restore":
            add("number", type=int, help="The version.")
        case "history" | "versions":
            add("--limit", type=int, default=20, help="How many to list (default: 20).")
        case "run":
            add("--slot", metavar="TIME", help="The time that the run stands for, in the schedule's zone.")
        case "resume":
            add("--current-version", action="store_true", help="Go on with the job's steps as they are now.")
        case "backfill":
            add("start", help="A date or a time, in the schedule's zone.")
            add("end", help="The same. A date includes all of that day.")
            add("--rerun", action="store_true", help="Also run the slots that have succeeded.")
        case "cancel-backfill":
            add("backfill", type=int, help="The backfill's id.")
        case "export":
            add("jobs", nargs="*", help="Default: all but those that settings or a crontab maintain.")
        case "load":
            add("file", help="The file, or - for standard input.")
            add("--comment", default="", help="Kept with the new versions, such as a commit's id.")


def _job(options: Options) -> Job:
    return job_rows.job_as_typed(options["job"], options["tenant"])


def _params(job: Job, options: Options) -> params.Values:
    given = json_input.read_object("--params", options["params"]) if options["params"] else {}
    for name, equals, text in (pair.partition("=") for pair in options["param"]):
        if not equals:
            raise InvalidInput("Write --param NAME=VALUE.")
        if name in given:
            raise InvalidInput(f"The parameter {name!r:.80} is given twice.")
        given[name] = params.read(job, name, text)
    return given


def _limit(options: Options) -> int:
    if not 0 < options["limit"] <= 10**9:
        raise InvalidInput(f"The limit must be from 1 to {10**9:,}, not {options['limit']}.")
    return options["limit"]
