"""What Belfry's management commands share."""

import json
import os
import sys
from io import TextIOWrapper
from typing import Any

from django.core.management import BaseCommand, CommandError, CommandParser
from django.core.serializers.json import DjangoJSONEncoder
from django.db import Error, connection

from tasks_app.core.notation import first_line
from tasks_app.engine.database import db_errors
from tasks_app.exceptions import BelfryError

NOT_MIGRATED = "Belfry's tables are missing or out of date. Run the `migrate` command first."


class BelfryCommand(BaseCommand):
    """A command that reports a refusal, an outage or missing tables in one line, and exits with status 1."""

    # The system checks would import the admin and every view on each call. `manage.py check` runs them.
    requires_system_checks = []

    def create_parser(self, *args: Any, **kwargs: Any) -> CommandParser:
        parser = super().create_parser(*args, **kwargs)
        if parser.called_from_command_line:
            # argparse would put a screen of usage before the cause.
            vars(parser)["error"] = lambda cause: parser.exit(2, f"{parser.prog}: {cause}. See --help.\n")
        return parser

    def run_from_argv(self, argv: list[str]) -> None:
        if isinstance(sys.stdout, TextIOWrapper):
            # As on standard error, a character that the locale lacks becomes an escape.
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            super().run_from_argv(argv)
            sys.stdout.flush()
        except BrokenPipeError:
            # A reader such as `head` has seen enough. Python's last flush must not fail too.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(1)

    def execute(self, *args: Any, **options: Any) -> str | None:
        try:
            return super().execute(*args, **options)
        except BelfryError as error:
            raise CommandError(error) from error
        except Error as error:
            if db_errors.meaning(error) is db_errors.Meaning.TABLES_MISSING and lacks_migrations():
                raise CommandError(NOT_MIGRATED) from error
            if not db_errors.is_transient(error):
                raise
            raise CommandError(f"The database is not available: {first_line(error)}") from error

    def warn(self, message: str) -> None:
        self.stderr.write(message, self.style.WARNING)

    def write_json(self, value: Any) -> None:
        self.stdout.write(json.dumps(value, cls=DjangoJSONEncoder, indent=2))


def lacks_migrations() -> bool:
    if connection.connection is None:
        return False  # Asking would only wait for the server a second time.
    from django.db.migrations.executor import MigrationExecutor

    try:
        executor = MigrationExecutor(connection)
        return bool(executor.migration_plan(executor.loader.graph.leaf_nodes("tasks_app")))
    except Error:
        return False
