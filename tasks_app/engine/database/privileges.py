"""What PostgreSQL's role must be allowed to do, and what it lacks of that."""

from django.apps import apps
from django.db import connection

from tasks_app.engine.database import db
from tasks_app.engine.database.dialects import TASKS

ON_TABLES = ["SELECT", "INSERT", "UPDATE", "DELETE"]
MAX_NAMED = 3


def missing() -> list[str]:
    """Describe each right that this role lacks, with the statement that grants it."""
    if connection.vendor != "postgresql":
        return []
    # Tables that have not been migrated yet give NULL, and so are passed over.
    rows = db.query(
        """SELECT name, privilege FROM unnest(%(tables)s::text[]) AS name,
                                       unnest(%(privileges)s::text[]) AS privilege
           WHERE NOT has_table_privilege(to_regclass(name), privilege)""",
        tables=[model._meta.db_table for model in apps.get_app_config("tasks_app").get_models()],
        privileges=ON_TABLES,
    )
    if not rows:
        return []
    [(role,)] = db.query("SELECT quote_ident(current_user)")
    tables = sorted({name for name, _ in rows})
    privileges = ", ".join(filter({privilege for _, privilege in rows}.__contains__, ON_TABLES))
    more = f" and {len(tables) - MAX_NAMED} more tables" if tables[MAX_NAMED:] else ""
    return [
        f"The database role {role} lacks {privileges} on {', '.join(tables[:MAX_NAMED])}{more}. "
        f"GRANT {privileges} on them."
    ]


def may_vacuum() -> bool:
    """A table's owner may, and the database's. From PostgreSQL 17 on, so may a role with MAINTAIN."""
    [(may,)] = db.query(
        """SELECT pg_has_role(relowner, 'USAGE') OR pg_has_role(datdba, 'USAGE')
                  OR CASE WHEN current_setting('server_version_num')::int >= 170000
                          THEN has_table_privilege(pg_class.oid, 'MAINTAIN') ELSE false END
           FROM pg_class, pg_database
           WHERE pg_class.oid = %(table)s::regclass AND datname = current_database()""",
        table=TASKS,
    )
    return bool(may)
