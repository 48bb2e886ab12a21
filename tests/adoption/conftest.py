import pytest

from tasks_app.worker import inline


@pytest.fixture
def run_due(transactional_db):
    return lambda: inline.run_due()
