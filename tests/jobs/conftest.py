import pytest

from tests.support.jobs import Clock


@pytest.fixture
def clock(transactional_db, monkeypatch, settings):
    settings.TIME_ZONE = "UTC"
    return Clock(monkeypatch)
