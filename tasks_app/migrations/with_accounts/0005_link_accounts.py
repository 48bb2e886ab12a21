from typing import Any

from django.conf import settings
from django.db import migrations, models


class AddMissingField(migrations.AddField):
    """A database that was made by 0.1 or 0.2.0 has the field, and needs it if it goes back to them."""

    def database_forwards(self, app_label: str, schema_editor: Any, from_state: Any, to_state: Any) -> None:
        model = to_state.apps.get_model(app_label, self.model_name)
        if not self.allow_migrate_model(schema_editor.connection.alias, model):
            return
        field, database = model._meta.get_field(self.name), schema_editor.connection
        if field.many_to_many:
            is_there = field.m2m_db_table() in database.introspection.table_names()
        else:
            with database.cursor() as cursor:
                columns = database.introspection.get_table_description(cursor, model._meta.db_table)
            is_there = field.column in {column.name for column in columns}
        if not is_there:
            super().database_forwards(app_label, schema_editor, from_state, to_state)

    def database_backwards(self, *_: Any, **__: Any) -> None:
        pass


class Migration(migrations.Migration):
    dependencies = [("tasks_app", "0005_history"), migrations.swappable_dependency(settings.AUTH_USER_MODEL)]
    operations = [
        AddMissingField(
            "apitoken",
            "user",
            models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE, related_name="belfry_tokens"),
        ),
        AddMissingField(
            "tenant",
            "members",
            models.ManyToManyField(settings.AUTH_USER_MODEL, blank=True, related_name="belfry_tenants"),
        ),
    ]
