"""Every statement that differs between PostgreSQL and SQLite, side by side."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any

import msgspec
from django.db.backends.base.base import BaseDatabaseWrapper

from tasks_app.engine.database import drivers, prepared
from tasks_app.engine.database.drivers import Row

# A column of values, by name: its SQL type, and a value for each row.
Columns = dict[str, tuple[str, Sequence[Any]]]

TASKS = "tasks_app_workertask"
FUTURE = "tasks_app_futuretask"
RUNS = "tasks_app_taskrun"
MARKS = "tasks_app_startmark"
QUEUES = "tasks_app_queue"
BOOKMARKS = "tasks_app_recurrenttask"
BUCKETS = "tasks_app_ratebucket"
OVERRIDES = "tasks_app_limitoverride"
CLOCKS = "tasks_app_fairclock"
ABSORBED = "tasks_app_absorbedcall"

READY_ORDER = "priority DESC, virtual_time, id"
WOKEN = "queue, priority, virtual_time, id"
# For rows that are found by id. With the plain column, the planner may scan the index of their state instead.
IS_PARKED, TOKEN_OR_ZERO = "coalesce(parked, false)", "coalesce(lock_token, 0)"

_CALL = ("type", "name", "queue", "options", "external_id", "attempt", "owner_kind", "owner_id", "owner_step")
_TRIMMED = ("data", "headers")  # An outcome has these if the history keeps less than the task has.
_ATTEMPT = ("id", "create_time", "due_time", "lock_time", "worker", "output", "log", "progress", "cancelled")
_OUTCOME = ("duration", "result", "error", "traceback", "exit_code", "external_result")
# A short statement that the planner overrates would spend 20 ms being compiled.
_NO_COMPILING = "SET LOCAL jit = off"


def as_json(values: Any) -> str:
    return msgspec.json.encode(values).decode()


def _insert_runs(now: str, started_at: str, keep_until: str) -> str:
    """Write the history of tasks `t` with outcomes `o`. A cancel that came in meanwhile ends the retries.

    That makes the run the task's last, from which somebody may retry it, so it keeps the real arguments.
    """
    is_cancelled = "t.cancelled AND o.status <> 'succeeded'"
    kept = [
        f"CASE WHEN {is_cancelled} THEN t.{name} ELSE coalesce(o.{name}, t.{name}) END" for name in _TRIMMED
    ]
    return f"""
        INSERT INTO {RUNS} ({", ".join(_CALL + _OUTCOME + _TRIMMED)}, create_time, task_id, worker, output,
                            log, progress, due_at, started_at, finished_at, final, keep_until, status)
        SELECT {", ".join([f"t.{name}" for name in _CALL] + [f"o.{name}" for name in _OUTCOME] + kept)},
               t.create_time, t.id, t.worker, coalesce(o.output, t.output),
               coalesce(o.log, t.log), coalesce(o.progress, t.progress),
               t.due_time, coalesce({started_at}, t.lock_time), {now}, o.final OR t.cancelled,
               CASE WHEN o.final OR t.cancelled THEN {keep_until} END,
               CASE WHEN {is_cancelled} THEN 'cancelled' ELSE o.status END
    """


class PostgreSQL:
    now = "statement_timestamp()"
    begin = "BEGIN ISOLATION LEVEL READ COMMITTED"
    for_update = "FOR UPDATE"
    skip_locked = "FOR UPDATE SKIP LOCKED"
    keep_row = "FOR KEY SHARE"
    data_size = "octet_length(data)"
    now_in_microseconds = f"(date_part('epoch', {now}) * 1e6)::bigint"
    greatest, least = "greatest", "least"
    row_address = "ctid"
    has_round_trips = True
    dead_rows = "SELECT pg_stat_get_dead_tuples(%(table)s::regclass)"
    isolation = "current_setting('transaction_isolation')"
    other_writers = """SELECT virtualtransaction FROM pg_locks
        WHERE database = (SELECT oid FROM pg_database WHERE datname = current_database())
        AND relation = %(table)s::regclass AND mode = 'RowExclusiveLock'
        AND pid IS DISTINCT FROM pg_backend_pid()"""
    other_active_writers_since = f"""{other_writers}
        AND pid IN (SELECT pid FROM pg_stat_activity WHERE state = 'active' AND xact_start >= %(since)s)"""

    def __init__(self, driver: drivers.Driver) -> None:
        self._driver = driver

    def seconds(self, moment: str) -> str:
        return f"date_part('epoch', {moment})"

    def whole(self, number: str) -> str:
        return f"floor({number})::bigint"

    def moment(self, seconds: str) -> str:
        return f"to_timestamp({seconds})"

    def from_now(self, seconds: str) -> str:
        return f"{self.now} + make_interval(secs => {seconds})"

    def run(self, connection: Any, statements: Sequence[str], parameters: Mapping[str, Any]) -> list[Row]:
        """Run the statements as one, and return all the rows that they give."""
        return prepared.run(self._driver, connection, statements, parameters)

    def guard(self, timeout_ms: int, on_indexes: bool) -> tuple[str, ...]:
        # A frozen process must not hold rows for ever, nor may a live one wait for ever on somebody else's.
        limits = [f"idle_in_transaction_session_timeout = {timeout_ms}", f"lock_timeout = {timeout_ms // 6}"]
        # The hot tables swing from empty to huge faster than their statistics, which misleads the planner.
        plans = [f"{way} = off" for way in ("enable_seqscan", "enable_bitmapscan", "enable_sort")]
        return *(f"SET LOCAL {setting}" for setting in limits + plans * on_indexes), _NO_COMPILING

    read_session = """SELECT format('set_config(''role'', %%L, true), set_config(''search_path'', %%L, true)',
                                    current_setting('role'), current_setting('search_path'))"""

    def restore_session(self, settings: str) -> tuple[str, ...]:
        """Undo, until the commit, what a task may have set. It may wait for any lock, as the task could."""
        no_timeouts = "SET LOCAL statement_timeout = 0", "SET LOCAL lock_timeout = 0"
        return *no_timeouts, f"SELECT WHERE concat({settings.replace('%', '%%')}) IS NULL"

    def in_index_order(self, *statements: str) -> tuple[str, ...]:
        """Keep the planner from sorting a table that its statistics take for empty."""
        return _NO_COMPILING, "SET LOCAL enable_sort = off", *statements, "SET LOCAL enable_sort TO DEFAULT"

    # Left to itself, the planner would plan a prepared statement on a set anew whenever that set is small.
    keep_plans = "SET LOCAL plan_cache_mode = force_generic_plan"

    def by_index(self, *statements: str) -> tuple[str, ...]:
        """For statements whose plans are kept, and may be made while a table is empty."""
        undoing = "SET LOCAL enable_seqscan TO DEFAULT", "SET LOCAL plan_cache_mode TO DEFAULT"
        return "SET LOCAL enable_seqscan = off", self.keep_plans, *statements, *undoing

    lock_named = "SELECT pg_advisory_xact_lock(%(key)s::bigint)"

    def free_locks(self, locks: Sequence[int]) -> str:
        """Take those that are free, until the commit. What follows FROM gives each as `value`."""
        return (
            f"unnest('{self.number_list(locks)}'::bigint[]) AS value WHERE pg_try_advisory_xact_lock(value)"
        )

    def without_waiting(self, statements: Sequence[str]) -> tuple[str, ...]:
        keep = "SELECT set_config('belfry.lock_timeout', current_setting('lock_timeout'), true)"
        restore = "SELECT set_config('lock_timeout', current_setting('belfry.lock_timeout'), true)"
        return keep, "SET LOCAL lock_timeout = 1", *statements, restore

    # Each row is a stretch of task ids, from its first to its last, and the time. A role that may not use the
    # sequence by name gets no rows.
    reserve_ids: tuple[str, ...] = (
        f"""WITH new(id) AS MATERIALIZED (
                SELECT nextval('{TASKS}_id_seq') FROM generate_series(1, %(count)s)
                WHERE has_sequence_privilege('{TASKS}_id_seq', 'USAGE, UPDATE')
            ) SELECT id, id, {now} FROM new""",
    )

    def number_list(self, numbers: Sequence[int]) -> str:
        return "{" + as_json(numbers)[1:-1] + "}"

    def number_rows(self, names: str, rows: Sequence[Sequence[int]]) -> str:
        """A table of whole numbers, with at least one row."""
        columns = ", ".join(f"'{self.number_list(column)}'::bigint[]" for column in zip(*rows, strict=True))
        return f"unnest({columns}) AS given({names})"

    def for_each(self, rows: str, query: str) -> str:
        """A table with a row for each id that the query finds for each of the rows, as `found.value`."""
        return f"{rows}, LATERAL ({query}) AS found(value)"

    def number_for_id(self, numbers: Mapping[int, int], column: str = "id") -> str:
        """A lookup, where a join might be planned as a loop in a loop."""
        return f"('{as_json(numbers)}'::jsonb ->> {column}::text)::bigint"

    def among_results(self, query: str) -> str:
        """Like IN, but never planned as a join with the whole table."""
        return f"= ANY(ARRAY({query}))"

    def among_texts(self, parameter: str) -> str:
        """Like `among`, for a parameter that is a JSON list."""
        return f"= ANY(ARRAY(SELECT json_array_elements_text(%({parameter})s::json)))"

    def among_numbers(self, parameter: str) -> str:
        """Like `among`, for a parameter that is a `number_list`."""
        return f"= ANY(%({parameter})s::bigint[])"

    def among(self, numbers: Sequence[int]) -> str:
        return f"= ANY('{self.number_list(numbers)}'::bigint[])"

    def table(self, columns: Columns) -> tuple[dict[str, str], str, dict[str, Any]]:
        """Return an expression for each column, the FROM item that they read, and its parameters."""
        sources = ", ".join(f"json_array_elements_text(%({name})s::json)" for name in columns)
        return (
            {name: f"{name}::{kind}" for name, (kind, _) in columns.items()},
            f"ROWS FROM ({sources}) AS given({', '.join(columns)})",
            {name: as_json(values) for name, (_, values) in columns.items()},
        )

    def constant(self, parameter: str, kind: str) -> str:
        return f"%({parameter})s::{kind}"

    def record_and_remove(self, outcomes: str, held: str) -> tuple[str, ...]:
        # A full join is never planned as a nested loop, which here would be quadratic.
        return (
            f"""
            WITH t AS (
                DELETE FROM {TASKS} WHERE {held} RETURNING {", ".join(_CALL + _TRIMMED + _ATTEMPT)}
            )
            {_insert_runs(self.now, self.moment("o.started"), self.from_now("o.keep"))}
            FROM t FULL JOIN ({outcomes}) AS o ON o.id = t.id WHERE coalesce(t.id, 0) <> 0
            RETURNING task_id, id, status = 'cancelled'
            """,
        )

    def transaction_has_failed(self, raw: Any) -> bool:
        return self._driver.state(raw) >= drivers.IN_ERROR

    def transaction_is_open(self, raw: Any) -> bool | None:
        """Ask the driver's connection, without a round trip. None means that it is closed."""
        state = self._driver.state(raw)
        return None if state == drivers.CLOSED else state != drivers.IDLE


class SQLite:
    """One writer at a time: the write lock stands in for every row lock and advisory lock."""

    # Times are compared as text, and Python writes six decimals.
    now = "strftime('%%Y-%%m-%%d %%H:%%M:%%f000', 'now')"
    begin = "BEGIN"
    for_update = skip_locked = keep_row = ""
    data_size = "length(data)"
    now_in_microseconds = "CAST(round((julianday('now') - 2440587.5) * 86400000) AS integer) * 1000"
    greatest, least = "max", "min"
    row_address = "rowid"
    has_round_trips = False
    dead_rows = "SELECT 0"
    isolation = "'read committed'"
    other_writers = other_active_writers_since = "SELECT 0 WHERE false"

    def seconds(self, moment: str) -> str:
        return f"round((julianday({moment}) - 2440587.5) * 86400, 3)"

    def whole(self, number: str) -> str:
        return f"CAST({number} AS integer)"

    def moment(self, seconds: str) -> str:
        return f"strftime('%%Y-%%m-%%d %%H:%%M:%%f', {seconds}, 'unixepoch')"

    def from_now(self, seconds: str) -> str:
        return f"strftime('%%Y-%%m-%%d %%H:%%M:%%f000', 'now', {seconds} || ' seconds')"

    def run(self, connection: Any, statements: Sequence[str], parameters: Mapping[str, Any]) -> list[Row]:
        with closing(connection.create_cursor()) as cursor:
            return [row for statement in statements for row in cursor.execute(statement, parameters)]

    def guard(self, timeout_ms: int, on_indexes: bool) -> tuple[str, ...]:
        return (self.lock_named,)

    read_session = "SELECT ''"

    def restore_session(self, settings: str) -> tuple[str, ...]:
        return ()

    def in_index_order(self, *statements: str) -> tuple[str, ...]:
        return statements

    by_index = in_index_order

    # Any write takes the write lock, whichever transaction mode the project has chosen.
    lock_named = f"DELETE FROM {QUEUES} WHERE 0"

    def free_locks(self, locks: Sequence[int]) -> str:
        return f"json_each('{as_json(locks)}')"

    def without_waiting(self, statements: Sequence[str]) -> tuple[str, ...]:
        return tuple(statements)

    reserve_ids: tuple[str, ...] = (
        f"""INSERT INTO sqlite_sequence SELECT '{TASKS}', 0
            WHERE NOT EXISTS (SELECT 1 FROM sqlite_sequence WHERE name = '{TASKS}')""",
        f"""UPDATE sqlite_sequence SET seq = seq + %(count)s WHERE name = '{TASKS}'
            RETURNING seq - %(count)s + 1, seq, {now}""",
    )

    def number_rows(self, names: str, rows: Sequence[Sequence[int]]) -> str:
        columns = (f"json_extract(value, '$[{n}]') AS {name}" for n, name in enumerate(names.split(", ")))
        return f"(SELECT {', '.join(columns)} FROM json_each('{as_json(rows)}') LIMIT -1) AS given"

    def for_each(self, rows: str, query: str) -> str:
        return f"{rows}, json_each((SELECT json_group_array(id) FROM ({query}))) AS found"

    def number_for_id(self, numbers: Mapping[int, int], column: str = "id") -> str:
        return f"json_extract('{as_json(numbers)}', '$.' || {column})"

    def among_results(self, query: str) -> str:
        return f"IN ({query})"

    def among_texts(self, parameter: str) -> str:
        return f"IN (SELECT value FROM json_each(%({parameter})s))"

    among_numbers = among_texts

    def number_list(self, numbers: Sequence[int]) -> str:
        return as_json(numbers)

    def among(self, numbers: Sequence[int]) -> str:
        return f"IN ({as_json(numbers)[1:-1]})"

    def table(self, columns: Columns) -> tuple[dict[str, str], str, dict[str, Any]]:
        rows = list(zip(*(values for _, values in columns.values()), strict=True))
        return (
            {name: f"json_extract(given.value, '$[{index}]')" for index, name in enumerate(columns)},
            "json_each(%(given)s) AS given",
            {"given": as_json(rows)},
        )

    def constant(self, parameter: str, kind: str) -> str:
        return f"%({parameter})s"

    def record_and_remove(self, outcomes: str, held: str) -> tuple[str, ...]:
        return (
            f"""
            {_insert_runs(self.now, self.moment("o.started"), self.from_now("o.keep"))}
            FROM ({outcomes}) AS o CROSS JOIN {TASKS} AS t WHERE t.id = o.id AND t.lock_token = o.token
            RETURNING task_id, id, status = 'cancelled'
            """,
            f"DELETE FROM {TASKS} WHERE {held}",
        )

    def transaction_has_failed(self, raw: Any) -> bool:
        return False

    def transaction_is_open(self, raw: Any) -> bool | None:
        try:
            return bool(raw.in_transaction)
        except raw.ProgrammingError:
            return None


Dialect = PostgreSQL | SQLite
VENDORS = ("postgresql", "sqlite")


def dialect_of(connection: BaseDatabaseWrapper) -> Dialect:
    return PostgreSQL(drivers.of(connection)) if connection.vendor == "postgresql" else SQLite()
