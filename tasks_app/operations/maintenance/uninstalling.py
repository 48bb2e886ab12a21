"""The way out: waiting Celery calls go to the broker, and all that Belfry has stored is removed."""

import shutil
from collections.abc import Iterator
from typing import Any

from django.apps import apps
from django.db import DEFAULT_DB_ALIAS, connections, transaction
from django.db.migrations.loader import MigrationLoader
from django.db.migrations.recorder import MigrationRecorder
from django.db.models import ProtectedError, QuerySet, RestrictedError
from kombu.exceptions import OperationalError

from tasks_app.broker import store
from tasks_app.celery.messages import Message
from tasks_app.celery.routes import app
from tasks_app.celery.running import forwarding
from tasks_app.celery.tasks import is_celery_task
from tasks_app.core import registry
from tasks_app.engine.database import db
from tasks_app.engine.database.dialects import FUTURE, TASKS
from tasks_app.engine.rings import pipes
from tasks_app.exceptions import WrongState
from tasks_app.models import Beat, Chord, FutureTask, Job, JobRun, TaskBatch, Worker, WorkerTask, WorkflowRun
from tasks_app.models.jobs import JOB
from tasks_app.models.tasks import BATCH, ENCRYPTED, RUNNING
from tasks_app.models.workflows import WORKFLOW
from tasks_app.operations.accounts import roles
from tasks_app.retention import daily

LABEL = "tasks_app"
VIEWS = ("tasks_app_stepending",)  # Migrations make these, and no model stands for them.
OWNERS = (JOB, WORKFLOW, BATCH)  # Their tasks mean nothing without them.
MOST_NAMED = 5
ROWS = 500


def check(*, force: bool) -> None:
    """Raise WrongState with every reason not to uninstall. With `force`, work may be lost."""
    if reasons := [*_obstacles(), *(() if force else _work_only_belfry_can_do())]:
        raise WrongState("Belfry stays installed:" + "".join(f"\n- {reason}" for reason in reasons))


def uninstall(*, force: bool) -> int:
    """Return how many calls went to the broker. After a failure, it can be run again."""
    check(force=force)
    handed_over = _hand_over_calls()
    with connections[DEFAULT_DB_ALIAS].schema_editor() as editor:
        # A web process may still be storing calls. From here on it waits, then finds no tables, and
        # sends its call to the broker.
        if editor.connection.vendor == "postgresql":
            editor.execute(f"LOCK TABLE {TASKS}, {FUTURE} IN EXCLUSIVE MODE")
        db.take_write_lock()
        check(force=force)
        if apps.is_installed("django_celery_beat"):
            _belfrys_periodic_rows().delete()
        _delete_rows_of_django(DEFAULT_DB_ALIAS)
        handed_over += _hand_over_calls()
        _drop_tables(editor)
    if editor.connection.vendor == "sqlite" and pipes.folder().exists():
        shutil.rmtree(pipes.folder())
    return handed_over


def remove_from(alias: str) -> None:
    """For another database, in which `migrate --database` has made tables that Belfry never used."""
    with connections[alias].schema_editor() as editor:
        _delete_rows_of_django(alias)
        _drop_tables(editor)


def _obstacles() -> Iterator[str]:
    services = [*Worker.objects.alive(), *Beat.objects.alive()]
    if running := [service for service in services if not service.is_gone()]:
        yield f"Workers or beats are running: {_some(running)}. Stop them."
    if str(app.conf.result_backend).partition(":")[0] == "belfry":
        yield "The result backend is Belfry's. Change CELERY_RESULT_BACKEND."
    migrations = MigrationLoader(None).graph.node_map
    children = (child.key for key, node in migrations.items() if key[0] == LABEL for child in node.children)
    if dependants := sorted({".".join(key) for key in children if key[0] != LABEL}):
        yield f"Migrations of yours depend on Belfry's: {_some(dependants)}. Remove that dependency."


def _work_only_belfry_can_do() -> Iterator[str]:
    if not _has_broker() and any(tasks.exists() for tasks in _waiting_calls()):
        yield "Celery calls wait, and no broker can take them. Let them run, or set CELERY_BROKER_URL."
    if queues := store.with_persistent_messages():
        yield f"Messages wait in queues of belfry://: {_some(queues)}. Let a worker on that broker take them."
    built_in = daily.purge_jobs()
    rows: dict[str, QuerySet[Any]] = {
        "Jobs are active: {}. Deactivate them.": Job.objects.filter(is_active=True).exclude(pk__in=built_in),
        "Runs of jobs are not over: {}. Let them finish, or cancel them.": (
            JobRun.objects.unfinished().exclude(job__in=built_in)
        ),
        "Runs of workflows are not over: {}. Let them finish, or cancel them.": (
            WorkflowRun.objects.filter(finished_at=None)
        ),
        "Batches are not over: {}. Let them finish, or cancel them.": TaskBatch.objects.filter(
            finished_at=None
        ),
        "Chords count their members in Belfry's result backend: {}. Let them finish.": Chord.objects.all(),
        "Tasks have started and not ended: {}. Run a worker until it has rescued them.": (
            WorkerTask.objects.filter(RUNNING)
        ),
    }
    if apps.is_installed("django_celery_beat"):
        enabled = _belfrys_periodic_rows().filter(enabled=True).values_list("name", flat=True)
        rows["Periodic tasks name a @task: {}. Disable them."] = enabled
    for reason, found in rows.items():
        if some := [*found[: MOST_NAMED + 1]]:
            yield reason.format(_some(some))
    types = {name for tasks in _unowned_tasks() for name in tasks.values_list("type", flat=True).distinct()}
    if own := sorted(name for name in types if not is_celery_task(name)):
        yield f"Tasks that are not Celery's are not over: {_some(own)}. Let them run, or cancel them."
    encrypted = [
        tasks.filter(ENCRYPTED).values_list("type", flat=True).distinct() for tasks in _unowned_tasks()
    ]
    if calls := sorted({name for names in encrypted for name in names if is_celery_task(name)}):
        yield f"Encrypted calls cannot go to the broker: {_some(calls)}. Let them run, or cancel them."


def _some(things: list[Any]) -> str:
    return ", ".join(map(str, things[:MOST_NAMED])) + (" and more" if len(things) > MOST_NAMED else "")


def _unowned_tasks() -> list[QuerySet[Any]]:
    return [model.objects.exclude(owner_kind__in=OWNERS) for model in (WorkerTask, FutureTask)]


def _waiting_calls() -> Iterator[QuerySet[Any]]:
    due, later = _unowned_tasks()
    for tasks in due.exclude(RUNNING), later:
        types = tasks.values_list("type", flat=True).distinct()
        yield tasks.exclude(ENCRYPTED).filter(type__in=[name for name in types if is_celery_task(name)])


def _has_broker() -> bool:
    """Belfry's own goes with its tables, and one in memory ends with this process."""
    return app.connection_for_write().transport_cls not in ("belfry", "memory")


def _belfrys_periodic_rows() -> QuerySet[Any]:
    """Rows that came from the beat schedule stay, since django-celery-beat's scheduler keeps the same."""
    rows: QuerySet[Any] = apps.get_model("django_celery_beat.PeriodicTask").objects.all()
    names = rows.order_by().values_list("task", flat=True).distinct()
    return rows.filter(
        task__in=[name for name in names if registry.lookup(name) and not is_celery_task(name)]
    )


def _hand_over_calls() -> int:
    if not _has_broker():
        return 0
    count = 0
    with app.connection_for_write(transport_options={"confirm_publish": True}) as broker:
        for tasks in _waiting_calls():
            while ids := [*tasks.order_by("id").values_list("id", flat=True)[:ROWS]]:
                try:
                    producer = broker.ensure_connection(max_retries=0).Producer()
                    count += sum(_hand_over(tasks.filter(pk=task_id), producer) for task_id in ids)
                except (OperationalError, *broker.connection_errors) as error:
                    raise WrongState(
                        f"The broker is not available, so Belfry keeps the calls that are left: {error}"
                    ) from error
    return count


def _hand_over(task: QuerySet[Any], producer: Any) -> bool:
    """The row goes only once the broker has its call."""
    with transaction.atomic():
        if (row := task.select_for_update().first()) is None:
            return False  # Somebody has cancelled it meanwhile.
        message = Message.of_row(row)
        if isinstance(row, FutureTask):
            message.headers["eta"] = row.execution_time.isoformat()
        task.delete()
        forwarding.publish(message, producer)
    return True


def _delete_rows_of_django(alias: str) -> None:
    """Permissions go with their content types, and with them whatever grants them to users and groups."""
    tables = connections[alias].introspection.table_names()

    def rows_of(app_name: str, model_name: str) -> QuerySet[Any] | None:
        if not apps.is_installed(f"django.contrib.{app_name}"):
            return None
        model = apps.get_model(app_name, model_name)
        return model._base_manager.using(alias) if model._meta.db_table in tables else None

    try:
        if rows_of("auth", "Group") is not None:
            roles.delete_groups(alias)
        if (entries := rows_of("admin", "LogEntry")) is not None:
            entries.filter(content_type__app_label=LABEL).delete()
        if (content_types := rows_of("contenttypes", "ContentType")) is not None:
            content_types.filter(app_label=LABEL).delete()
    except (ProtectedError, RestrictedError) as error:
        raise WrongState(f"Rows of yours refer to Belfry's permissions or groups: {error.args[0]}") from error
    MigrationRecorder(connections[alias]).migration_qs.filter(app=LABEL).delete()


def _drop_tables(editor: Any) -> None:
    """Migrating backwards would first convert all the data, only to drop it."""
    connection = editor.connection
    if connection.vendor == "postgresql":
        connection.check_constraints()  # It drops no table whose deferred checks are still to come.
    present = connection.introspection.table_names(include_views=True)
    for view in VIEWS:
        if view in present:
            editor.execute(f"DROP VIEW {editor.quote_name(view)}")
    for model in apps.get_app_config(LABEL).get_models(include_auto_created=True):
        if model._meta.db_table in present and not model._meta.proxy:
            editor.execute(editor.sql_delete_table % {"table": editor.quote_name(model._meta.db_table)})
