"""The `belfry` command, which is also `manage.py`."""

import gc
import sys
from pathlib import Path

from django.core.exceptions import ImproperlyConfigured
from django.core.management import BaseCommand, ManagementUtility

VERSION = "0.3.0"  # Here and not in the package's metadata, which a plain checkout lacks.


def version() -> str:
    return f"Belfry {VERSION}"


class Utility(ManagementUtility):
    def execute(self) -> None:
        if self.argv[1:] in (["--version"], ["version"]):
            print(version())
        else:
            super().execute()

    def fetch_command(self, subcommand: str) -> BaseCommand:
        if self.settings_exception:
            raise self.settings_exception  # Django would go on, and fail on a consequence of it.
        command = super().fetch_command(subcommand)
        command.get_version = version  # type: ignore[method-assign]
        # What is loaded by now stays for good, so no collection need look at it, not even the one at exit.
        gc.freeze()
        gc.enable()
        return command


def main() -> None:
    # As for `celery`, modules in the working directory can be named in SCHEDULER_IMPORTS.
    sys.path.insert(0, str(Path.cwd()))
    gc.disable()
    try:
        Utility().execute()
    except ImproperlyConfigured as error:
        sys.exit(str(error))
