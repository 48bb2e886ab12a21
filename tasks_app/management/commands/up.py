import os
from argparse import ArgumentParser
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from django.core.management import BaseCommand, CommandError, CommandParser
from django.db import connections

from tasks_app import conf
from tasks_app.celery.periodic import schedulers
from tasks_app.celery.routes import app
from tasks_app.management.base import NOT_MIGRATED, lacks_migrations
from tasks_app.management.up import changes, project
from tasks_app.management.up.supervisor import Supervisor
from tasks_app.operations.monitoring import broker_health

EVERY_QUEUE = "tasks_app.management.up.every_queue"
LOG_LEVELS = ("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL")


class Command(BaseCommand):
    help = (
        "Run a worker and a beat until Ctrl-C or SIGTERM. Any option of `celery worker` goes to the worker."
    )

    def create_parser(self, prog_name: str, subcommand: str, **kwargs: Any) -> CommandParser:
        # With abbreviations, one of the worker's options could be taken for one of ours.
        parser = super().create_parser(prog_name, subcommand, allow_abbrev=False, **kwargs)

        def parse_args(args: Sequence[str] | None = None, namespace: Any = None) -> Any:
            options, unknown = parser.parse_known_args(args, namespace)
            options.for_worker = unknown
            return options

        vars(parser)["parse_args"] = parse_args
        return parser

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument(
            "-c", "--concurrency", type=int, default=4, help="the worker's processes (default: 4)"
        )
        parser.add_argument("-Q", "--queues", help="the queues to serve, with commas (default: all)")
        parser.add_argument("-n", "--hostname", help="the worker's name, as for `celery worker`")
        parser.add_argument("-I", "--include", help="more modules for the worker to import, with commas")
        parser.add_argument("-l", "--loglevel", type=str.upper, choices=LOG_LEVELS, help="(default: INFO)")
        parser.add_argument(
            "--reload",
            nargs="*",
            metavar="FOLDER",
            help="start again when Python code changes in these folders (default: the working directory)",
        )

    def handle(self, *, concurrency: int, queues: str | None, include: str | None, **options: Any) -> None:
        if concurrency < 1:
            raise CommandError(f"--concurrency must be at least 1, not {concurrency}.")
        modules = ",".join(filter(None, [include, None if queues else EVERY_QUEUE]))
        self.worker_options = [
            f"--concurrency={concurrency}",
            *([f"--queues={queues}"] if queues else []),
            *([f"--include={modules}"] if modules else []),
            *options["for_worker"],
        ]
        self.log_level = options["loglevel"] or ("DEBUG" if options["verbosity"] > 1 else "INFO")
        self.watched = changes.checked_folders(options["reload"])
        self.run(**options)
        self.say("Stopped.")

    def run(self, **options: Any) -> None:
        commands = self.worker_and_beat(options["hostname"] or f"up-{os.getpid()}@{conf.host_name()}")
        project.check_database("DATABASES")
        if lacks_migrations():
            raise CommandError(NOT_MIGRATED)
        self.warn_of_broker()
        with self.running(commands, project.environment()) as supervisor:
            self.say("Starting a worker and a beat. Ctrl-C stops them.")
            self.stay(supervisor)

    def warn_of_broker(self) -> bool:
        """Return whether there was anything to say."""
        for problem in (problems := broker_health.problems()):
            self.stderr.write(f"{problem}\nStored tasks run without it. Check CELERY_BROKER_URL.")
        return bool(problems)

    def worker_and_beat(self, name: str, *worker_options: str) -> dict[str, list[str]]:
        level, alone = f"--loglevel={self.log_level}", ("--without-gossip", "--without-mingle")
        worker = f"--hostname={name}", level, *alone, *worker_options, *self.worker_options
        is_replaced = schedulers.is_replaceable(app.conf.beat_scheduler)
        beat = level, *([f"--scheduler={schedulers.SCHEDULER}"] if is_replaced else [])
        return {"worker": project.celery("worker", *worker), "beat": project.celery("beat", *beat)}

    @contextmanager
    def running(self, commands: Mapping[str, Sequence[str]], env: Mapping[str, str]) -> Iterator[Supervisor]:
        with Supervisor(commands, env, self.watched, self.say) as supervisor:
            yield supervisor
            self.say("\nWaiting for running tasks to finish. Ctrl-C again kills them.")

    def stay(self, supervisor: Supervisor) -> None:
        if self.watched:
            self.say(f"Watching {', '.join(map(str, self.watched))} for changes of code.")
        connections.close_all()
        supervisor.wait_for_stop()

    def say(self, text: str) -> None:
        self.stdout.write(text)
        self.stdout.flush()
