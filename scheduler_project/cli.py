"""The `belfry` command, which is also `manage.py`."""

import sys
from pathlib import Path

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.core.management import execute_from_command_line


def main() -> None:
    # As for `celery`, modules in the working directory can be named in SCHEDULER_IMPORTS.
    sys.path.insert(0, str(Path.cwd()))
    try:
        # Django would hide an error in the settings behind "Unknown command".
        settings.INSTALLED_APPS  # noqa: B018
        execute_from_command_line()
    except ImproperlyConfigured as error:
        sys.exit(str(error))
