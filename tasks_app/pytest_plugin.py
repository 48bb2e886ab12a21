"""The fixture `belfry`. pytest loads this in every run, so it does nothing until a test asks for that."""

from collections.abc import Iterator
from types import ModuleType

import pytest


@pytest.fixture
def belfry(db: None) -> Iterator[ModuleType]:
    """`tasks_app.testing`, with the test database, and with Celery's calls stored."""
    from tasks_app import testing

    with testing.storing_celery_calls():
        yield testing
