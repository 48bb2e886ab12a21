"""System checks that explain a wrong set-up."""

import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress

from django.apps import apps
from django.conf import settings
from django.core.checks import CheckMessage, Error, Tags, Warning
from django.core.checks.registry import CheckRegistry
from django.db import DEFAULT_DB_ALIAS, DatabaseError, connections, router, transaction

from tasks_app import conf
from tasks_app.celery.database import cannot_take_writes
from tasks_app.celery.periodic import rows, schedulers
from tasks_app.celery.routes import app
from tasks_app.core import encryption
from tasks_app.engine.database import privileges
from tasks_app.engine.database.dialects import VENDORS
from tasks_app.exceptions import MissingKey
from tasks_app.jobs.importing.from_settings import CRON_TASKS
from tasks_app.models import Beat, RecurrentTask
from tasks_app.models.jobs import JOB
from tasks_app.notifications import alert_urls
from tasks_app.operations.maintenance import misfits

OLDEST_SQLITE = (3, 35)
MOST_MISFITS = 20

Messages = Iterator[CheckMessage]

# Django's own registry has a stand-in for each tag, so that only a process that runs checks loads them.
registry = CheckRegistry()
register = registry.register


def _check(find: Callable[[], Messages]) -> None:
    register(lambda **_: list(find()), "belfry")


@register(Tags.database)
def _beat(databases: Sequence[str] | None = None, **_: object) -> list[CheckMessage]:
    """Another scheduler is no fault. But nothing tells its project that a job will wait for ever."""
    if DEFAULT_DB_ALIAS not in (databases or ()) or schedulers.project_has_ours() or not _jobs_lack_a_beat():
        return []
    message = f"Jobs wait for Belfry's beat, which is not running. {app.conf.beat_scheduler!r} fires no job."
    return [Warning(message, hint=schedulers.advice(), id="belfry.W001")]


def _jobs_lack_a_beat() -> bool:
    are_declared = False
    with suppress(conf.InvalidSetting):  # That is E006.
        are_declared = bool(CRON_TASKS.value)
    if Beat._meta.db_table not in connections[DEFAULT_DB_ALIAS].introspection.table_names():
        return are_declared
    coming = RecurrentTask.objects.filter(owner_kind=JOB, next_execution_time__isnull=False)
    return (are_declared or coming.exists()) and not Beat.objects.alive().exists()


@_check
def _database() -> Messages:
    connection = connections[DEFAULT_DB_ALIAS]
    if connection.vendor not in VENDORS:
        yield Error(
            f"Belfry cannot run on the default database, {connection.settings_dict['ENGINE']}.",
            hint="Use PostgreSQL or, on a single machine, SQLite.",
            id="belfry.E002",
        )
    elif connection.vendor == "sqlite" and sqlite3.sqlite_version_info < OLDEST_SQLITE:
        yield Error(f"Belfry needs SQLite 3.35 or later, not {sqlite3.sqlite_version}.", id="belfry.E002")
    elif connection.vendor == "postgresql":
        from django.db.backends.postgresql.psycopg_any import IsolationLevel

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


@register(Tags.database)
def _stored_work(databases: Sequence[str] | None = None, **_: object) -> list[CheckMessage]:
    """Only a warning, since the migration that an error would stop may be the one that mends it."""
    if DEFAULT_DB_ALIAS not in (databases or ()) or connections[DEFAULT_DB_ALIAS].vendor not in VENDORS:
        return []
    if lacks := privileges.missing():
        return [Warning(lack, id="belfry.W020") for lack in lacks]
    return [
        *_misfits(
            misfits.of_tasks(), "belfry.W003", "Keep the old form until they have run, or cancel them."
        ),
        *_misfits(misfits.of_jobs(), "belfry.W004", "Change the job's steps, or deactivate it."),
        *_misfits(misfits.of_periodic_rows(), "belfry.W005", "Change the row, or disable it."),
    ]


def _misfits(found: Iterator[tuple[str, str]], check_id: str, hint: str) -> Messages:
    connection = connections[DEFAULT_DB_ALIAS]
    try:
        with transaction.atomic() if connection.in_atomic_block else nullcontext():
            listed = list(found)
    except DatabaseError as error:
        if not cannot_take_writes(error):
            raise
        return  # There are no tables yet.
    for what, reason in listed[:MOST_MISFITS]:
        yield Warning(f"{what} cannot run on this code. {reason}", hint=hint, id=check_id)
    if more := len(listed[MOST_MISFITS:]):
        yield Warning(f"{more} more cannot run on this code.", hint=hint, id=check_id)


def _wrong_isolation(hint: str) -> Error:
    return Error(
        "Belfry needs the isolation level 'read committed': at any other, limits count from an old snapshot.",
        hint=hint,
        id="belfry.E003",
    )


@_check
def _routers() -> Messages:
    for label in ("tasks_app", rows.APP) if rows.are_installed() else ("tasks_app",):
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
def _encryption_keys() -> Messages:
    with suppress(conf.InvalidSetting):  # That is E006.
        try:
            if conf.ENCRYPTION_KEYS.value:
                encryption.require_keys()
        except MissingKey as error:
            hint = "Make a key with cryptography.fernet.Fernet.generate_key().decode()."
            yield Error(str(error), hint=hint, id="belfry.E010")


@_check
def _broker() -> Messages:
    try:
        with app.connection_for_write() as connection:  # It connects only when it is used.
            _ = connection.transport
    except (ImportError, KeyError, ValueError) as error:
        yield Warning(f"Celery cannot load its broker's transport: {error}.", id="belfry.W002")
