"""A new Django project's apps, for the Celery peers that run in one."""

import os
from urllib.parse import urlsplit

_database = urlsplit(os.environ["DATABASE_URL"])

SECRET_KEY = "only-for-the-benchmark"
INSTALLED_APPS = [f"django.contrib.{name}" for name in ["auth", "contenttypes", "sessions", "messages"]]
if "BENCH_RESULTS" in os.environ:
    INSTALLED_APPS.append("django_celery_results")
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": _database.path.lstrip("/"),
        "USER": _database.username,
        "PASSWORD": _database.password,
        "HOST": _database.hostname,
        "PORT": _database.port,
        "CONN_MAX_AGE": None,
    }
}
