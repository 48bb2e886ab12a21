"""The first migration as it was released, less its two links to the user model."""

from importlib import import_module
from typing import Any

from django.db import migrations
from django.db.migrations.operations.base import Operation

RELEASED = import_module("tasks_app.migrations.0001_initial").Migration
LINKS = {"ApiToken": "user", "Tenant": "members"}


def without_links(operation: Operation) -> Operation:
    if not (isinstance(operation, migrations.CreateModel) and operation.name in LINKS):
        return operation
    fields = [(name, field) for name, field in operation.fields if name != LINKS[operation.name]]
    return migrations.CreateModel(operation.name, fields, operation.options)


def drop_members(apps: Any, schema_editor: Any) -> None:
    """Going back, the links stay until here, since the releases that began with this migration have them."""
    schema_editor.execute("DROP TABLE IF EXISTS tasks_app_tenant_members")


class Migration(migrations.Migration):
    initial = True
    replaces = [("tasks_app", "0001_initial")]
    operations = [
        *map(without_links, RELEASED.operations),
        migrations.RunPython(migrations.RunPython.noop, drop_members),
    ]
