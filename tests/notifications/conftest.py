import pytest


@pytest.fixture(autouse=True)
def recipient(settings, monkeypatch):
    settings.SCHEDULER_JOB_FAILURE_EMAIL_TO = "ops@example.com"
    monkeypatch.setenv("SCHEDULER_JOB_FAILURE_EMAIL_TO", "ops@example.com")
