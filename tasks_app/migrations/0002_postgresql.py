"""What only PostgreSQL can do."""

from typing import Any

from django.db import migrations

HOT_TABLES = ("tasks_app_workertask", "tasks_app_futuretask", "tasks_app_recurrenttask")


def tune(apps: Any, schema_editor: Any) -> None:
    if schema_editor.connection.vendor != "postgresql":
        return
    # The job's id as a range needs no btree_gist, which only a superuser may be able to install.
    schema_editor.execute("""
        ALTER TABLE tasks_app_jobversion ADD CONSTRAINT versions_do_not_overlap
        EXCLUDE USING gist (int8range(job_id, job_id, '[]') WITH &&, tstzrange(valid_from, valid_to) WITH &&)
    """)
    # Claiming a task writes its row again, which logs only the changes if it fits on the same page. It also
    # adds a second entry for its id, and one among the running that is soon gone again.
    schema_editor.execute("ALTER TABLE tasks_app_workertask SET (fillfactor = 48)")
    schema_editor.execute("ALTER INDEX tasks_app_workertask_pkey SET (fillfactor = 45)")
    schema_editor.execute("ALTER INDEX belfry_running SET (deduplicate_items = off)")
    for table in HOT_TABLES:
        schema_editor.execute(f"""
            ALTER TABLE {table} SET (autovacuum_vacuum_scale_factor = 0.05, autovacuum_vacuum_cost_delay = 0)
        """)


def untune(apps: Any, schema_editor: Any) -> None:
    if schema_editor.connection.vendor == "postgresql":
        schema_editor.execute("ALTER TABLE tasks_app_jobversion DROP CONSTRAINT versions_do_not_overlap")


class Migration(migrations.Migration):
    dependencies = [("tasks_app", "0001_initial")]
    operations = [migrations.RunPython(tune, untune)]
