"""The database and broker that one pytest process shares with all that it starts."""

import os
import shutil
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from tests.support.servers import Postgres, Redis

# A developer's own configuration must never reach the tests.
CONFIGURATION = (
    "ALLOWED_HOSTS",
    "CELERY_",
    "CN_",
    "DATABASE_URL",
    "DEFAULT_FROM_EMAIL",
    "DJANGO_SETTINGS_MODULE",
    "EMAIL_URL",
    "FLOWER_",
    "KEEP_INBOX_MESSAGES",
    "NATS_URL",
    "SCHEDULER_",
    "SECRET_KEY",
)


def configuration():
    return {name: value for name, value in os.environ.items() if name.startswith(CONFIGURATION)}


def unconfigured_environment():
    """This process's environment without any setting of Belfry's, and with bytecode caching on."""
    dropped = (*CONFIGURATION, "PYTHONDONTWRITEBYTECODE")
    return {name: value for name, value in os.environ.items() if not name.startswith(dropped)}


class Backend:
    def __init__(self, name):
        self.name = name
        self.home = Path(tempfile.mkdtemp(prefix="belfry-home-"))
        self.postgres = Postgres(durable=False) if name == "postgres" else None
        self.redis = Redis() if name == "postgres" else None
        self.servers = [server for server in (self.postgres, self.redis) if server]

    def export(self):
        """Point this process, and so its children, at the back end."""
        for name in os.environ.keys() - unconfigured_environment().keys():
            del os.environ[name]
        os.environ.update(
            DJANGO_SETTINGS_MODULE="tests.settings", SCHEDULER_HOME=str(self.home), SCHEDULER_TIME_ZONE="UTC"
        )
        if self.servers:
            os.environ.update(DATABASE_URL=self.postgres.url, CELERY_BROKER_URL=self.redis.url)

    def start(self):
        """Bring the servers up, also if a test has stopped or frozen them."""
        for server in self.servers:
            server.start().thaw()

    def empty_broker(self):
        if self.redis:
            with self.redis.client() as client:
                # Bindings stay, because this process remembers that it has declared them.
                for key in client.scan_iter():
                    if not key.startswith(b"_kombu.binding."):
                        client.delete(key)
        self.empty_file_broker()

    def empty_file_broker(self):
        for file in self.home.glob("*-belfry/broker.sqlite3"):
            with closing(sqlite3.connect(file, timeout=30)) as broker, broker:
                broker.execute("DELETE FROM tasks_app_brokermessage")

    def close(self):
        for server in self.servers:
            server.close()
        shutil.rmtree(self.home, ignore_errors=True)
