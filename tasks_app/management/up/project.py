"""How to start the Celery of the project that this process has loaded, and whether it could start."""

import os
import sys

from django.core.management import CommandError
from django.db import OperationalError, connection

from tasks_app.core import registry
from tasks_app.core.celery_internals import project_app
from tasks_app.core.notation import first_line

_LIBRARIES = ("celery", "django_celery_beat", "flower", "tasks_app", "__main__", "__mp_main__")


def celery(*words: str) -> list[str]:
    return [sys.executable, "-m", "celery", f"--app={_app_path()}", "--quiet", *words]


def _app_path() -> str:
    registry.discover()  # The project may import its app only where it defines tasks.
    app = project_app()
    for module_name, module in sys.modules.copy().items():
        if module_name.partition(".")[0] not in _LIBRARIES:
            for name, value in getattr(module, "__dict__", {}).items():
                if value is app:
                    return f"{module_name}:{name}"
    return "tasks_app"  # The project has none, and gets ours.


def environment() -> dict[str, str]:
    """The services find the modules that this process does, whatever `manage.py` has added."""
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}


def check_database(database_setting: str) -> None:
    try:
        connection.ensure_connection()
    except OperationalError as error:
        raise CommandError(f"Cannot reach the database ({database_setting}): {first_line(error)}") from None
