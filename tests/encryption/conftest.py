import pytest
from cryptography.fernet import Fernet


@pytest.fixture
def use_keys(settings, monkeypatch):
    """Set the keys of this process, and of those that are started later."""

    def use_keys(*keys):
        settings.SCHEDULER_ENCRYPTION_KEYS = [*keys]
        monkeypatch.setenv("SCHEDULER_ENCRYPTION_KEYS", ",".join(keys))

    return use_keys


@pytest.fixture
def new_key():
    return Fernet.generate_key().decode()


@pytest.fixture(autouse=True)
def key(use_keys):
    use_keys(key := Fernet.generate_key().decode())
    return key
