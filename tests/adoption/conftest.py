import pytest

from tasks_app.engine import inline
from tasks_app.engine.drain import Drainer


@pytest.fixture
def run_due(transactional_db):
    return lambda: inline.run_due(Drainer("inline"))
