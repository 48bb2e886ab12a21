"""The Celery app of a project that has made none. It reads the `CELERY_` settings, and needs no broker."""

import os
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import Any

from celery import Celery

STAND_IN = "default"  # The name of the app that Celery makes by itself.
DEFAULTS = {"broker_url": "belfry://", "beat_scheduler": "tasks_app.beat.Scheduler"}


def on_init(usual: Callable[[Any], None], app: Any) -> None:
    usual(app)
    adopt(app)


def adopt(app: Any) -> None:
    """Celery makes an app by itself when one is needed and there is none. That one becomes ours.

    Making ours at start would be simpler, but it would take the place of one that the project imports later.
    """
    is_stand_in = app.main == STAND_IN and not app.set_as_current
    if is_stand_in and not ("CELERY_CONFIG_MODULE" in os.environ or find_spec("celeryconfig")):
        app.task_cls = "celery.contrib.django.task:DjangoTask"  # For `delay_on_commit`.
        _configure(app)


@cache
def for_commands() -> Celery:
    """What `celery -A tasks_app` runs. Unlike Celery's stand-in, it sets Django up."""
    app = Celery("belfry")
    _configure(app)
    app.autodiscover_tasks()
    return app


def _configure(app: Any) -> None:
    app.config_from_object("django.conf:settings", namespace="CELERY")
    app.add_defaults(DEFAULTS)
