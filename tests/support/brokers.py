"""Changing the broker of this process, and of those that it starts, for one test."""

import os
from contextlib import contextmanager
from unittest.mock import patch

from tasks_app.celery import durability, routes
from tasks_app.core.celery_internals import project_app


@contextmanager
def without_broker():
    try:
        with patch.dict(os.environ, CELERY_BROKER_URL="belfry://"):  # For Celery, it outranks the setting.
            _forget_broker()
            yield
    finally:
        _forget_broker()


def _forget_broker():
    app = project_app()
    app._pool = app.amqp._producer_pool = None
    # With an old address, calls would count as meant for another broker, and none would be stored.
    for cached in (
        durability._broker_of,
        durability._addresses_of,
        durability.has_no_broker,
        routes._lowest_first,
    ):
        cached.cache_clear()
