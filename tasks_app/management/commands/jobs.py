"""Look at jobs and steer them."""

from argparse import ArgumentParser
from contextlib import suppress
from typing import Any, TypedDict
from uuid import UUID

from django.core.management import CommandError

from tasks_app import jobs
from tasks_app.core.notation import parse_id
from tasks_app.exceptions import InvalidInput, NotFound
from tasks_app.jobs import fields
from tasks_app.management import job_listing as listing
from tasks_app.management.base import BelfryCommand
from tasks_app.models import Job, JobRun
from tasks_app.models.jobs import JOB
from tasks_app.operations import diagnosis, lists

ON_A_JOB = {
    "show": "Show a job's definition and state.",
    "run": "Run a job now.",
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


class Options(TypedDict, total=False):
    """The command line. Each action has only some of these."""

    job: str
    tenant: str | None
    run: int
    number: int
    limit: int
    wait: bool


class Command(BelfryCommand):
    help = "List, show, run, activate, deactivate and delete jobs, and see their history."

    def add_arguments(self, parser: ArgumentParser) -> None:
        actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
        for name, text in {"list": "List the jobs.", **ON_A_JOB, **ON_A_RUN}.items():
            action = actions.add_parser(name, help=text, description=text)
            action.add_argument("--json", action="store_true", help="Print JSON.")
            if name in ON_A_RUN:
                action.add_argument("run", type=int, help="The run's id.")
            else:
                action.add_argument("--tenant", help="The name of a tenant.")
            if name in ON_A_JOB:
                action.add_argument("job", help="The job's name, id or UUID.")
            if name == "restore":
                action.add_argument("number", type=int, help="The version.")
            if name in ("history", "versions"):
                action.add_argument("--limit", type=int, default=20, help="How many to list (default: 20).")
            if name in ("run", "resume"):
                action.add_argument(
                    "--wait", action="store_true", help="Show the output; exit with 1 if it fails."
                )

    def handle(self, *args: Any, **options: Any) -> None:
        self._json = options["json"]
        getattr(self, f"_{options['action']}")(options)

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
        self._started(jobs.run(_job(options)), options)

    def _resume(self, options: Options) -> None:
        self._started(jobs.resume(options["run"]), options)

    def _cancel(self, options: Options) -> None:
        if not jobs.cancel(options["run"]):
            raise CommandError(f"Run {options['run']} is over already.")
        self._say(listing.of_run(jobs.get_run(options["run"])), f"Cancelled run {options['run']}.")

    def _output(self, options: Options) -> None:
        self._run_in_full(jobs.get_run(options["run"]))

    def _started(self, run: JobRun, options: Options) -> None:
        step = lists.live_step(JOB, run.pk)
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


def _job(options: Options) -> Job:
    """A name comes before an id, so that a job called 7 can be reached."""
    given, tenant = options["job"], fields.tenant_id(options["tenant"])
    try:
        return jobs.get(given, tenant=tenant)
    except NotFound:
        with suppress(ValueError, NotFound):
            return jobs.get(parse_id(given) or UUID(given), tenant=tenant)
        raise


def _limit(options: Options) -> int:
    if not 0 < options["limit"] <= 10**9:
        raise InvalidInput(f"The limit must be from 1 to {10**9:,}, not {options['limit']}.")
    return options["limit"]
