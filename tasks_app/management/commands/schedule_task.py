import json
import re
from argparse import ArgumentParser
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from hashlib import blake2b
from typing import Any
from zoneinfo import ZoneInfo

from django.conf import settings
from django.core.management import CommandError

from tasks_app import jobs
from tasks_app.api.handles import TaskHandle
from tasks_app.api.waiting import wait_for
from tasks_app.celery.periodic.schedulers import JOB_SCHEDULER
from tasks_app.core import codec, typed_arguments
from tasks_app.core.durations import parse_duration
from tasks_app.core.limits import Concurrency, Rate
from tasks_app.core.masking import refuse_masks
from tasks_app.core.notation import time_to_string
from tasks_app.engine.database import db
from tasks_app.exceptions import InvalidInput, WaitTimeout, WrongState
from tasks_app.management import json_input
from tasks_app.management.base import BelfryCommand
from tasks_app.models import Job, RunStatus, TaskRun
from tasks_app.operations.monitoring import diagnosis
from tasks_app.operations.monitoring.diagnosis import Obstacle
from tasks_app.schedules import After, Cron, Every, Schedule
from tasks_app.schedules.after import ENDINGS
from tasks_app.schedules.observance import SKIP, WAYS
from tasks_app.schedules.parsing import parse_time, parse_zone

TASK_OPTIONS = (
    *("queue", "priority", "attempts", "timeout", "maximum_parallel_instances", "max_running"),
    *("retry_on", "backoff", "max_backoff"),
    *("ordered", "fair", "unique", "debounce", "max_debounce"),
)
NEEDS = {"holidays": ["cron"], "on_holiday": ["holidays"], "on": ["after"], "spread": ["cron", "every"]}
LIMIT = re.compile(r"\s*(?P<size>[0-9]{1,10})\s*(?:/(?P<per>[^:]+))?(?::(?P<key>.+))?")
LOOK_FOR_WORKERS_SECONDS = 5
INTERRUPTED = 130
ADVICE = {
    Obstacle.PAUSED: "The queue {queue!r} is paused. Its tasks wait until it is resumed.",
    Obstacle.NO_WORKER: (
        "No worker is running for the queue {queue!r}. Its tasks wait until you start one, or `up`."
    ),
    Obstacle.INACTIVE: "The job is inactive, and stays so until `jobs activate`.",
    Obstacle.SUSPENDED: "The scheduler is suspended, so no job fires until `scheduler resume`.",
    Obstacle.NO_BEAT: (
        "No beat is running, so no job fires until you start one, or `up`, or `scheduler tick`."
    ),
    Obstacle.ONLY_ANOTHER_BEAT: (
        "No beat of Belfry's is running, and your own fires no job. "
        f"To fire jobs beside it, run `celery beat --scheduler {JOB_SCHEDULER}`."
    ),
}


class Command(BelfryCommand):
    help = "Enqueue a task or a shell command, for now or for later, or define a job that repeats it."

    def add_arguments(self, parser: ArgumentParser) -> None:
        add = parser.add_argument
        add("type", nargs="?", metavar="TYPE", help="a registered task, such as tasks_app.hello")
        add("--data", metavar="JSON", help="its arguments by name; @FILE reads a file, - standard input")
        add("--shell", metavar="COMMAND", help="a shell command, in the place of TYPE")
        when = parser.add_mutually_exclusive_group().add_argument
        when("--at", metavar="TIME", help="run once, at a time such as '2027-03-01 09:00' or 09:00")
        when("--in", metavar="DURATION", help="run once, after a delay such as 5m")
        when("--cron", metavar="EXPR", help="define a job on a cron schedule, such as '0 3 * * *'")
        when("--every", metavar="DURATION", help="define a job at an interval, such as 15m")
        when(
            "--after",
            metavar="JOB",
            action="append",
            help="define a job that follows that one; may be repeated",
        )
        add("--on", choices=ENDINGS, help="with --after, the ending that it follows (default: success)")
        add(
            "--holidays", metavar="LIST", help="with --cron: calendars and dates, such as 'DE-BY, 2027-12-24'"
        )
        add("--on-holiday", choices=WAYS, help="skip the slot (default), or move it to that working day")
        add(
            "--spread",
            metavar="DURATION",
            help="start the job at a steady offset of up to this from each slot",
        )
        add("--tz", metavar="ZONE", help=f"the zone of --at and --cron (default: {settings.TIME_ZONE})")
        add("--name", help="the job's name, or the name under which the task shares a limit")
        add("--queue", metavar="Q")
        add("--priority", metavar="N", type=int, help="higher runs first")
        add("--attempts", metavar="N", type=int, help="how often to try before giving up")
        add("--retry-on", metavar="EXCEPTION", action="append", help="try again only after these; repeatable")
        add("--backoff", metavar="DURATION", help="the pause before the second attempt, which then doubles")
        add("--max-backoff", metavar="DURATION", help="the longest pause")
        add("--timeout", metavar="DURATION", help="stop an attempt that lasts longer")
        add("--maximum-parallel-instances", metavar="N", type=int, help="refuse it if N like it are live")
        add("--max-running", metavar="N", type=int, help="let it wait while N like it run")
        add(
            "--limit",
            metavar="N[/WINDOW][:KEY]",
            action="append",
            help="5 at once, or 10/1s; may be repeated",
        )
        add("--scope", metavar="NAME", help="count its --limit together with other task types")
        add(
            "--ordered", metavar="KEY", nargs="?", const=True, help="one at a time for a key like '{account}'"
        )
        add("--fair", metavar="KEY", help="serve the values of a key round-robin")
        add(
            "--unique",
            metavar="KEY",
            nargs="?",
            const=True,
            help="make one run of the waiting calls of a key",
        )
        add("--debounce", metavar="DURATION", help="with --unique, wait until no call has come for so long")
        add("--max-debounce", metavar="DURATION", help="but no longer than this")
        add("--wait", action="store_true", help="wait for the outcome, show it, and exit with it")
        add("--json", action="store_true", help="print one JSON object")

    def handle(self, **given: Any) -> None:
        self.as_json: bool = given["json"]
        self.zone: ZoneInfo = parse_zone(settings.TIME_ZONE if given["tz"] is None else given["tz"])
        step = _step(given["type"], given["data"], given["shell"])
        options = {option: given[option] for option in TASK_OPTIONS if given[option] is not None}
        if given["limit"]:
            options["limits"] = [_limit(text, given["scope"]) for text in given["limit"]]
        elif given["scope"]:
            raise InvalidInput("--scope says what a --limit counts, so it needs one.")
        if (schedule := _schedule(given)) is None:
            self.enqueue(step, given["name"], self.due_time(given["at"], given["in"]), options, given["wait"])
        elif given["wait"]:
            raise InvalidInput("--wait is for a task that runs once, not for --cron, --every or --after.")
        else:
            self.define(
                step, given["name"], schedule.with_default_zone(self.zone.key), given["spread"], options
            )

    def due_time(self, at: str | None, delay: str | None) -> datetime | None:
        if at is not None:
            return parse_time(at, now=db.now(), tz=self.zone)
        return None if delay is None else db.now() + parse_duration(delay)

    def enqueue(
        self, step: jobs.Step, name: str | None, due: datetime | None, options: codec.Object, wait: bool
    ) -> None:
        task = step.as_task().using(name=name, run_after=due, **options)
        handle = task.enqueue_data(step.data)
        queue = task.call_for(step.data).options.queue
        when = f"scheduled for {self.shown(due)}" if due else "enqueued"
        self.say(f"Task {handle.id} ({task.type}) is {when} on the queue {queue!r}.")
        if due and (db.now() - due).total_seconds() >= 1:
            self.warn("That time has passed, so the task is due at once.")
        report = {"id": handle.id, "type": task.type, "name": name, "queue": queue, "run_after": due}
        if wait:
            self.show_outcome(self.wait(handle, queue), report)
            return
        self.warn_of_obstacle(queue)
        if self.as_json:
            self.write_json(report)

    def wait(self, handle: TaskHandle[Any], queue: str) -> TaskRun:
        shown = None

        def is_over() -> bool:
            nonlocal shown
            if (progress := handle.progress) and progress != shown:
                self.say(f"Task {handle.id}: {(shown := progress)}")
            return not handle.status.is_live

        try:
            obstacle = self.warn_of_obstacle(queue)
            while handle.status.is_live:
                with suppress(WaitTimeout):
                    wait_for(is_over, LOOK_FOR_WORKERS_SECONDS, "The task")
                    break
                obstacle = self.warn_of_obstacle(queue, unless=obstacle)
        except KeyboardInterrupt:
            raise CommandError(
                f"Stopped waiting. Task {handle.id} goes on.", returncode=INTERRUPTED
            ) from None
        if (run := handle.run) is None:
            raise WrongState(f"Task {handle.id} has gone, and left no record.")
        return run

    def show_outcome(self, run: TaskRun, report: codec.Object) -> None:
        if self.as_json:
            facts = ("status", "result", "output", "log", "progress", "error", "exit_code", "duration")
            self.write_json(report | {fact: getattr(run, fact) for fact in facts})
        if run.output:
            self.say(run.output)
        if run.result is not None:
            self.say(
                run.result if isinstance(run.result, str) else json.dumps(run.result, ensure_ascii=False)
            )
        if run.status == RunStatus.CANCELLED:
            raise CommandError(f"Task {run.task_id} was cancelled.")
        if run.status != RunStatus.SUCCEEDED:
            status = run.exit_code if run.exit_code and 0 < run.exit_code < 256 else 1
            raise CommandError(f"Task {run.task_id} failed: {run.error}", returncode=status)
        self.say(f"Task {run.task_id} succeeded in {run.duration or 0:.2f} s.")

    def define(
        self, step: jobs.Step, name: str | None, schedule: Schedule, spread: str | None, options: codec.Object
    ) -> None:
        name = _default_name(step, schedule) if name is None else name
        queue = step.as_task().using(name=name, **options).options.queue
        # A job counts its own runs. As a task option, the limit would count all tasks of the step's type.
        limit = options.pop("maximum_parallel_instances", None)
        step = step.using(name=name, **options) if "max_running" in options else step.using(**options)
        earlier = Job.objects.filter(name=name.strip(), tenant=None).first()
        if earlier and earlier.origin:
            raise WrongState(f"The job {name!r} is maintained by {earlier.origin}. Choose another --name.")
        job = jobs.define(
            name,
            schedule=schedule,
            steps=[step],
            spread=spread,
            max_parallel_runs=limit or options.get("max_running", 1),
            overlap="allow" if limit == 0 else "wait",
        )
        action = "created" if earlier is None else "kept" if earlier.version == job.version else "replaced"
        next_run = job.next_run_at and job.next_run_at.astimezone(self.zone)
        self.say(f"{action.capitalize()} the job {job.name!r} (id {job.pk}): {schedule.describe()}.")
        if next_run:
            self.say(f"Next run: {self.shown(next_run)}.")
        if self.as_json:
            report = {"id": job.pk, "name": job.name, "action": action, "version": job.version}
            self.write_json(report | {"schedule": job.schedule, "queue": queue, "next_run_at": next_run})
        if obstacle := next(diagnosis.of_schedule(job), None):
            self.warn(ADVICE[obstacle])
        self.warn_of_obstacle(queue)

    def warn_of_obstacle(self, queue: str, unless: Obstacle | None = None) -> Obstacle | None:
        obstacle = next(diagnosis.of_queue(queue), None)
        if obstacle and obstacle != unless:
            self.warn(ADVICE[obstacle].format(queue=queue))
        return obstacle

    def say(self, text: str) -> None:
        if not self.as_json:
            self.stdout.write(text)
            self.stdout.flush()

    def shown(self, moment: datetime) -> str:
        return f"{time_to_string(moment, self.zone)} {self.zone.key}"


def _step(task_type: str | None, data: str | None, command: str | None) -> jobs.Step:
    if command is None and task_type is not None:
        arguments = {} if data is None else json_input.read_object("--data", data)
        refuse_masks(arguments)
        step = jobs.Call(task_type.strip(), **arguments)
        return jobs.Call(
            task_type.strip(), **typed_arguments.fitted_arguments(step.as_task().task_type, arguments)
        )
    if command is None:
        raise InvalidInput("Say what to run: a task's TYPE, such as tasks_app.hello, or --shell COMMAND.")
    if task_type is not None:
        raise InvalidInput("Give a TYPE or --shell, not both. Put quotes around a command of several words.")
    if data is not None:
        raise InvalidInput("--data holds the arguments of a TYPE, so it does not go with --shell.")
    refuse_masks(command)
    return jobs.Shell(command)


def _schedule(given: Mapping[str, Any]) -> Schedule | None:
    for option, needed in NEEDS.items():
        if given[option] is not None and all(given[each] is None for each in needed):
            raise InvalidInput(f"--{option.replace('_', '-')} goes with --{' or --'.join(needed)}.")
    if given["cron"] is not None:
        return Cron(given["cron"], holidays=given["holidays"], on_holiday=given["on_holiday"] or SKIP)
    if given["after"] is not None:
        return After(given["after"], on=given["on"] or "success")
    return None if given["every"] is None else Every(given["every"])


def _limit(text: str, scope: str | None) -> Concurrency | Rate:
    if not (parts := LIMIT.fullmatch(text)):
        raise InvalidInput(f"{text!r} is not a limit. Write it like 5, 10/1s or '10/1s:{{customer}}'.")
    size, key = int(parts["size"]), parts["key"]
    if not (per := (parts["per"] or "").strip()):
        return Concurrency(size, key, scope)
    return Rate(size, f"1{per}" if per[0].isalpha() else per, key, scope)


def _default_name(step: jobs.Step, schedule: Schedule) -> str:
    """The same for the same call and schedule, and for no other, so that it replaces no job by accident."""
    identity = json.dumps([step.task_type, step.data, schedule.to_json()], sort_keys=True)
    label = step.task_type.removeprefix("belfry.")[:100]
    return f"{label}-{blake2b(identity.encode(), digest_size=4).hexdigest()}"
