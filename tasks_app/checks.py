"""System checks that explain a wrong set-up."""

import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from django.apps import apps
from django.conf import settings
from django.core.checks import CheckMessage, Error, Tags, Warning, register
from django.db import DEFAULT_DB_ALIAS, connections, router
from django.utils.module_loading import import_string

from tasks_app import conf
from tasks_app.celery.routes import app
from tasks_app.engine.dialects import DIALECTS
from tasks_app.notifications import alert_urls

SCHEDULER = "tasks_app.beat.Scheduler"
BEAT_APP = "django_celery_beat"
OLDEST_SQLITE = (3, 35)

Messages = Iterator[CheckMessage]


def _check(find: Callable[[], Messages]) -> None:
    register(lambda **_: list(find()), "belfry")


@_check
def _beat() -> Messages:
    if not apps.is_installed(BEAT_APP):
        yield Error(
            f"Belfry's scheduler builds on {BEAT_APP}, which is not installed.",
            hint=f"Add {BEAT_APP!r} to INSTALLED_APPS, and migrate.",
            id="belfry.E001",
        )
    elif not _is_our_scheduler(scheduler := app.conf.beat_scheduler):
        yield Warning(
            f"The beat scheduler is {scheduler!r}, which fires none of Belfry's jobs.",
            hint=f"Set CELERY_BEAT_SCHEDULER = {SCHEDULER!r}. It runs your present schedules too.",
            id="belfry.W001",
        )


def _is_our_scheduler(scheduler: str | type) -> bool:
    if scheduler == SCHEDULER:
        return True  # Without the cost of importing it.
    try:
        named = import_string(scheduler.replace(":", ".")) if isinstance(scheduler, str) else scheduler
    except ImportError:
        return False
    return issubclass(named, import_string(SCHEDULER))


@_check
def _database() -> Messages:
    connection = connections[DEFAULT_DB_ALIAS]
    if connection.vendor not in DIALECTS:
        yield Error(
            f"Belfry cannot run on the default database, {connection.settings_dict['ENGINE']}.",
            hint="Use PostgreSQL or, on a single machine, SQLite.",
            id="belfry.E002",
        )
    elif connection.vendor == "sqlite" and sqlite3.sqlite_version_info < OLDEST_SQLITE:
        yield Error(f"Belfry needs SQLite 3.35 or later, not {sqlite3.sqlite_version}.", id="belfry.E002")
    elif connection.vendor == "postgresql":
        from psycopg import IsolationLevel

        level = connection.settings_dict["OPTIONS"].get("isolation_level")
        if level not in (None, IsolationLevel.READ_COMMITTED):
            yield _wrong_isolation("Remove 'isolation_level' from the OPTIONS of the default database.")


@register(Tags.database)
def _server(databases: Sequence[str] | None = None, **_: object) -> list[CheckMessage]:
    """Like every check that connects, this runs with `migrate` and with `check --database`."""
    connection = connections[DEFAULT_DB_ALIAS]
    if DEFAULT_DB_ALIAS not in (databases or ()) or connection.vendor != "postgresql":
        return []
    with connection.cursor() as cursor:
        cursor.execute("SELECT current_setting('default_transaction_isolation'), getdatabaseencoding()")
        return list(_server_settings(*cursor.fetchone()))


def _server_settings(isolation: str, encoding: str) -> Messages:
    if isolation != "read committed":
        hint = f"PostgreSQL's default_transaction_isolation is {isolation!r} for this role. Reset it."
        yield _wrong_isolation(hint)
    if encoding != "UTF8":
        yield Error(
            f"The database's encoding is {encoding}. Belfry needs UTF8 to store any task's result or error.",
            hint="Dump it, and restore it after `createdb --encoding=UTF8 --template=template0`.",
            id="belfry.E008",
        )


def _wrong_isolation(hint: str) -> Error:
    return Error(
        "Belfry needs the isolation level 'read committed': at any other, limits count from an old snapshot.",
        hint=hint,
        id="belfry.E003",
    )


@_check
def _routers() -> Messages:
    for label in filter(apps.is_installed, ("tasks_app", BEAT_APP)):
        for model in apps.get_app_config(label).get_models():
            aliases = {router.db_for_read(model), router.db_for_write(model)}
            if aliases != {DEFAULT_DB_ALIAS} or not router.allow_migrate_model(DEFAULT_DB_ALIAS, model):
                yield Error(
                    f"A database router takes {model._meta.label} off the default database.",
                    hint=f"Have DATABASE_ROUTERS read, write and migrate the app {label!r} on 'default'.",
                    id="belfry.E004",
                )
                break


@_check
def _settings() -> Messages:
    if not settings.USE_TZ:
        yield Error(
            "Belfry needs USE_TZ: without it, times are ambiguous whenever the clocks change.",
            hint="Set USE_TZ = True.",
            id="belfry.E005",
        )
    for setting in conf.declared.values():
        try:
            _ = setting.value
        except conf.InvalidSetting as error:
            yield Error(str(error), hint=f"Without it, the value is {setting.default!r}.", id="belfry.E006")


@_check
def _alert_urls() -> Messages:
    with suppress(conf.InvalidSetting):  # That is E006.
        yield from (Error(fault, id="belfry.E009") for fault in alert_urls.faults())


@_check
def _broker() -> Messages:
    try:
        with app.connection_for_write() as connection:  # It connects only when it is used.
            transport = connection.transport
    except (ImportError, KeyError, ValueError) as error:
        yield Warning(f"Celery cannot load its broker's transport: {error}.", id="belfry.W002")
        return
    if "fanout" not in transport.implements.exchange_type:
        yield Error(
            f"The broker ({transport.driver_name}) cannot broadcast, so no worker would hear of a task.",
            hint="Set CELERY_BROKER_URL to a Redis or RabbitMQ server.",
            id="belfry.E007",
        )
