"""Turns environment variables into settings. An empty variable counts as unset."""

import os
import socket
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import SplitResult, urlsplit
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import platformdirs
import tzlocal
from django.core.exceptions import ImproperlyConfigured
from environ import Env

from scheduler_project.home import Home

UNPREFIXED_APP_SETTINGS = {"CN_KEEPLOGS", "CN_VERSIONAGE", "KEEP_INBOX_MESSAGES", "NATS_URL"}

NO_SERVER = "The admin and Flower need the extra `server`: pip install 'django-belfry[server]'"

# So that a connection to a host that has vanished fails, and does not hang.
POSTGRESQL_OPTIONS = {
    "connect_timeout": 10,
    "keepalives_idle": 10,
    "keepalives_interval": 3,
    "keepalives_count": 3,
}
SQLITE_OPTIONS = {
    "init_command": "PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL",
    # A deferred transaction that starts to write fails at once if another has; this kind waits its turn.
    "transaction_mode": "IMMEDIATE",
    "timeout": 30,
}


def has_server() -> bool:
    """Whether the extra `server` is installed."""
    return all(map(find_spec, ("axes", "flower", "waitress", "whitenoise")))


def text(name: str) -> str:
    return os.environ.get(name, "").strip()


def words(name: str) -> list[str]:
    return text(name).replace(",", " ").split()


def app_settings() -> dict[str, str]:
    """The variables meant for `tasks_app`, which parses and checks them itself."""
    names = (name for name in os.environ if name.startswith("SCHEDULER_") or name in UNPREFIXED_APP_SETTINGS)
    return {name: os.environ[name] for name in names if text(name)}


def home() -> Home:
    return Home(Path(text("SCHEDULER_HOME") or platformdirs.user_data_dir("belfry")).expanduser().resolve())


def host_name(home: Home) -> str:
    """The embedded database serves one machine, whose jobs must not stop when its network renames it."""
    if text("SCHEDULER_HOST_NAME") or text("DATABASE_URL"):
        return text("SCHEDULER_HOST_NAME")
    return home.remembered("host-name", socket.gethostname())


def time_zone() -> str:
    name = text("SCHEDULER_TIME_ZONE") or tzlocal.get_localzone_name() or "UTC"
    try:
        return ZoneInfo(name).key
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise ImproperlyConfigured(
            f"{name!r} is not a time zone. Set SCHEDULER_TIME_ZONE to a name such as Europe/Berlin."
        ) from None


def database(home: Home) -> dict[str, object]:
    config: dict[str, Any]
    if text("DATABASE_URL"):
        config = Env.db_url_config(_url("DATABASE_URL", "postgres", "postgresql", "sqlite"))
    else:
        # SQLite gives its journal files the permissions of this one.
        config = {"ENGINE": "django.db.backends.sqlite3", "NAME": str(home.file("belfry.sqlite3"))}
    if config["ENGINE"].endswith("postgresql") and not (find_spec("psycopg") or find_spec("psycopg2")):
        raise ImproperlyConfigured("PostgreSQL needs a driver: pip install 'django-belfry[postgres]'")
    options = SQLITE_OPTIONS if config["ENGINE"].endswith("sqlite3") else POSTGRESQL_OPTIONS
    return {
        "CONN_MAX_AGE": 600,
        "CONN_HEALTH_CHECKS": True,
        "DISABLE_SERVER_SIDE_CURSORS": True,  # PgBouncer would lose them between transactions.
        **config,
        "OPTIONS": {**options, **config.get("OPTIONS", {})},
    }


def broker() -> dict[str, object]:
    if text("CELERY_BROKER_URL").startswith(("redis", "sentinel")) and not find_spec("redis"):
        raise ImproperlyConfigured("A Redis broker needs redis-py: pip install 'django-belfry[redis]'")
    if text("CELERY_BROKER_URL"):
        return {
            "CELERY_BROKER_URL": _url("CELERY_BROKER_URL"),
            # Without these, a frozen Redis blocks its clients until it thaws.
            "CELERY_BROKER_TRANSPORT_OPTIONS": {
                "socket_timeout": 5,
                "socket_connect_timeout": 5,
                "socket_keepalive": True,
            },
        }
    return {"CELERY_BROKER_URL": "belfry://"}


def email() -> dict[str, object]:
    if not text("EMAIL_URL"):
        return {"EMAIL_BACKEND": "django.core.mail.backends.dummy.EmailBackend"}
    config: dict[str, Any] = Env.email_url_config(_url("EMAIL_URL", *Env.EMAIL_SCHEMES))
    return {"EMAIL_TIMEOUT": 30} | {name: value for name, value in config.items() if value is not None}


def base_url() -> SplitResult:
    return urlsplit(text("SCHEDULER_BASE_URL") and _url("SCHEDULER_BASE_URL", "https", "http"))


def _url(name: str, *schemes: str) -> str:
    """The value stays out of every message, as it may hold a password."""
    url = text(name)
    prefixes = tuple(f"{scheme}://" for scheme in schemes)
    if schemes and not url.startswith(prefixes):
        raise ImproperlyConfigured(f"{name} must start with one of {', '.join(prefixes)}")
    if "://" not in url:
        raise ImproperlyConfigured(f"{name} must start with a scheme, such as redis://")
    if name == "DATABASE_URL":
        url = url.replace("#", "%23")  # It has no fragment, so that is part of a password or a path.
    if not _is_well_formed(url.partition(";")[0]):  # Celery takes several.
        raise ImproperlyConfigured(
            f"{name} is not a valid URL. In its password, write / ? # [ ] as %2F %3F %23 %5B %5D."
        )
    return url


def _is_well_formed(url: str) -> bool:
    try:
        parts = urlsplit(url)
    except ValueError:
        return False
    # A delimiter in a password ends the address early, which leaves the "@" behind it.
    return not (parts.netloc and "@" in (parts.path or parts.query) + parts.fragment)
