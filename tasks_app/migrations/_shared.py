"""What several migrations need. Django takes no module for a migration whose name begins with `_`."""

from collections.abc import Sequence
from itertools import cycle
from typing import Any

from django.db import OperationalError, migrations, models, transaction
from django.db.migrations.operations.base import Operation


def serial_id() -> tuple[str, "models.BigAutoField[int, int]"]:
    return "id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")


def on_postgresql(forwards: str, backwards: str | None = None) -> Operation:
    def run(statement: str | None, schema_editor: Any) -> None:
        if statement and schema_editor.connection.vendor == "postgresql":
            schema_editor.execute(statement)

    return migrations.RunPython(
        lambda apps, editor: run(forwards, editor), lambda apps, editor: run(backwards, editor)
    )


def altering(model_names: Sequence[str], operations: Sequence[Operation]) -> list[Operation]:
    """Make operations safe for the tables of these models, which are in use."""
    tables = [f"tasks_app_{name}" for name in model_names]

    def begin(apps: Any, schema_editor: Any) -> None:
        if schema_editor.connection.vendor == "postgresql":
            _lock_together(tables, schema_editor)
        else:  # SQLite alters a table by copying it, which forgets the ids that have been given out.
            for table in tables:
                schema_editor.execute(
                    "UPDATE sqlite_sequence SET name = 'kept ' || name WHERE name = %s", [table]
                )

    def end(apps: Any, schema_editor: Any) -> None:
        if schema_editor.connection.vendor == "sqlite":
            for table in tables:
                schema_editor.execute("DELETE FROM sqlite_sequence WHERE name = %s", [table])
                schema_editor.execute(
                    "UPDATE sqlite_sequence SET name = %s WHERE name = 'kept ' || %s", [table] * 2
                )

    return [migrations.RunPython(begin, end), *operations, migrations.RunPython(end, begin)]


def _lock_together(tables: Sequence[str], schema_editor: Any) -> None:
    """Wait for one table only while holding no other, so as never to deadlock with a running process."""
    database = schema_editor.connection
    existing = database.introspection.table_names()  # Going backwards, a dropped table is missing.
    present = [table for table in tables if table in existing]
    for awaited in cycle(present):
        before = transaction.savepoint(database.alias)
        schema_editor.execute(f"LOCK TABLE {awaited}")
        try:
            schema_editor.execute(f"LOCK TABLE {', '.join(present)} NOWAIT")
        except OperationalError:
            transaction.savepoint_rollback(before, database.alias)
        else:
            return
