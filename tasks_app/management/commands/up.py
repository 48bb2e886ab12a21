import os
from argparse import ArgumentParser
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from django.core.management import BaseCommand, CommandError
from django.db import connections

from tasks_app import conf
from tasks_app.celery.periodic import schedulers
from tasks_app.celery.routes import app
from tasks_app.management.base import NOT_MIGRATED, lacks_migrations
from tasks_app.management.up import changes, project
from tasks_app.management.up.supervisor import Supervisor


class Command(BaseCommand):
    help = "Run a worker and a beat until Ctrl-C, for development."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--concurrency", type=int, default=4, help="the worker's processes (default: 4)")
        parser.add_argument("-Q", "--queues", help="the queues to serve, with commas, as for `celery worker`")
        parser.add_argument(
            "--reload",
            nargs="*",
            metavar="FOLDER",
            help="start again when Python code changes in these folders (default: the working directory)",
        )

    def handle(
        self, *, concurrency: int, queues: str | None, reload: list[str] | None, **options: Any
    ) -> None:
        if concurrency < 1:
            raise CommandError(f"--concurrency must be at least 1, not {concurrency}.")
        self.worker_options = [f"--concurrency={concurrency}", *([f"--queues={queues}"] if queues else [])]
        self.watched = changes.checked_folders(reload)
        self.run(**options)
        self.say("Stopped.")

    def run(self, **options: Any) -> None:
        log_level = "DEBUG" if options["verbosity"] > 1 else "INFO"
        commands = self.worker_and_beat(f"up-{os.getpid()}@{conf.host_name()}", log_level)
        project.check_connections("DATABASES")
        if lacks_migrations():
            raise CommandError(NOT_MIGRATED)
        with self.running(commands, project.environment()) as supervisor:
            self.say("Starting a worker and a beat. Ctrl-C stops them.")
            self.stay(supervisor)

    def worker_and_beat(self, name: str, log_level: str, *worker_options: str) -> dict[str, list[str]]:
        level, alone = f"--loglevel={log_level}", ("--without-gossip", "--without-mingle")
        worker = f"--hostname={name}", level, *alone, *self.worker_options, *worker_options
        # A project need not name Belfry's scheduler. One of its own stays, since it may fire more than ours.
        ours = (
            [f"--scheduler={schedulers.SCHEDULER}"]
            if schedulers.is_replaceable(app.conf.beat_scheduler)
            else []
        )
        return {"worker": project.celery("worker", *worker), "beat": project.celery("beat", level, *ours)}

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
