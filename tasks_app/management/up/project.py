"""How to start the Celery of the project that this process has loaded, and whether it could start."""

import os
import sys

from django.core.management import CommandError
from django.db import OperationalError, connection
from kombu.exceptions import OperationalError as BrokerError

from tasks_app.core.celery_internals import project_app
from tasks_app.core.notation import first_line

_LIBRARIES = ("celery", "django_celery_beat", "flower", "tasks_app", "__main__", "__mp_main__")


def celery(*words: str) -> list[str]:
    return [sys.executable, "-m", "celery", f"--app={_app_path()}", "--quiet", *words]


def _app_path() -> str:
    app = project_app()
    for module_name, module in list(sys.modules.items()):
        if module_name.partition(".")[0] not in _LIBRARIES:
            for name, value in getattr(module, "__dict__", {}).items():
                if value is app:
                    return f"{module_name}:{name}"
    raise CommandError(
        "This project has loaded no Celery app. Make one in celery.py beside your settings, and import it "
        'in the __init__.py there, as in Celery\'s "First steps with Django".'
    )


def environment() -> dict[str, str]:
    """The services find the modules that this process does, whatever `manage.py` has added."""
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}


def check_connections(database_setting: str) -> None:
    try:
        connection.ensure_connection()
    except OperationalError as error:
        raise CommandError(f"Cannot reach the database ({database_setting}): {first_line(error)}") from None
    try:
        with project_app().connection_for_write() as broker:
            broker.ensure_connection(max_retries=0)
    except BrokerError as error:
        raise CommandError(f"Cannot reach the broker (CELERY_BROKER_URL): {first_line(error)}") from None
