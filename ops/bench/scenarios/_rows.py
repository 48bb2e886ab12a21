"""Fills big tables quickly."""

from django.db import connection
from django.db.models import Model

from tasks_app import testing
from tasks_app.models import TaskRun
from tasks_app.tasks import hello


def multiply(model: type[Model], copies: int, **expressions: str) -> None:
    """Copy a table's first row. A keyword gives a column's SQL, in which `n` counts the copies from 1."""
    quote = connection.ops.quote_name
    fields = [field for field in model._meta.concrete_fields if not field.primary_key and not field.generated]
    values = {str(field.column): quote(str(field.column)) for field in fields} | expressions
    table = quote(model._meta.db_table)
    with connection.cursor() as cursor:
        cursor.execute(
            f"INSERT INTO {table} ({', '.join(map(quote, values))}) SELECT {', '.join(values.values())}"
            f" FROM (SELECT * FROM {table} LIMIT 1) AS first, generate_series(1, {copies}::bigint) AS n"
        )
        if cursor.rowcount != copies:
            raise RuntimeError(f"{table} has no row to copy.")


def add_history(runs: int) -> None:
    """So many runs of other tasks and Celery calls, which no operation should have to read."""
    first = hello.enqueue()
    testing.run_due()
    first.wait(timeout=60)  # If the scenario has a worker, that may have taken it.
    columns = {"type": "'shop.task' || n % 21", "external_id": "CASE n % 2 WHEN 0 THEN md5(n::text) END"}
    multiply(TaskRun, runs, task_id="-n", **columns)
    with connection.cursor() as cursor:
        cursor.execute("ANALYZE")
