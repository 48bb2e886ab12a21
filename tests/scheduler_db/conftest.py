from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
from django.db import connections

from tasks_app.worker import inline


@pytest.fixture
def run_due(db):
    return lambda: inline.run_due()


@pytest.fixture
def race(transactional_db):
    """Call a function with the numbers 1 to 8, all at once and each on a connection of its own."""

    def run(function):
        start = Barrier(8)

        def contend(number):
            try:
                start.wait()
                return function(number)
            finally:
                connections.close_all()

        with ThreadPoolExecutor(8) as pool:
            return list(pool.map(contend, range(1, 9)))

    return run
