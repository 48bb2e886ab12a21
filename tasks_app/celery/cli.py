"""`celery purge`, extended to stored calls. Celery's command line loads this module as a plug-in.

It does so in any project of the environment, and before Django is set up.
"""

import os
from typing import Any

import click
from celery.bin.purge import purge as purge

_purge_the_broker: Any = purge.callback


def _purge(queues: list[str] | None, exclude_queues: list[str] | None, **options: Any) -> None:
    _purge_the_broker(queues=queues, exclude_queues=exclude_queues, **options)  # It asks first.
    if "DJANGO_SETTINGS_MODULE" not in os.environ:
        return
    import django
    from django.apps import apps

    django.setup()
    if apps.is_installed("tasks_app"):
        from tasks_app.celery.controlling import control

        app = click.get_current_context().obj.app
        count = control.purge_stored(app, {*(queues or app.amqp.queues)} - {*(exclude_queues or ())})
        click.echo(f"Cancelled {count} stored {'call' if count == 1 else 'calls'}.")


purge.callback = _purge
