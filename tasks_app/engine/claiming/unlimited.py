"""Claiming tasks that have no limits in one round trip.

The gate decides in Python, between reading a queue's head and locking it. For a task with no limits there is
nothing to decide but whether the process has room. So the claimer tells the database beforehand which kinds
of task it knows to have none, and what share of its room each would fill.

This is only there for speed. With the database 1 ms away, tasks would take a quarter longer to start.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import starmap

from django.db import DEFAULT_DB_ALIAS, Error, connections

from tasks_app.engine.claiming.heads import MIN_ROWS_TO_READ, Head
from tasks_app.engine.database import db, db_errors
from tasks_app.engine.database.dialects import OVERRIDES, READY_ORDER, TASKS, PostgreSQL, as_json
from tasks_app.engine.gate.rules import Rulebook, pace_name, pause_name
from tasks_app.engine.tasks import task_locks
from tasks_app.engine.tasks.claimed import ClaimedTask

MAX_KINDS = 64
# The payloads are sent before the commit. If they did not fit into the socket's buffer, a frozen process
# would keep their rows locked.
MAX_BYTES = 32 * 1024

Kind = tuple[str, str]  # A type, and options in JSON.


class UnlimitedTasks:
    """What one claimer knows of such tasks."""

    def __init__(self) -> None:
        self._rules = Rulebook({})  # The statement itself looks for operators' overrides.
        self._kinds: dict[Kind, None] = {}  # The one that was learnt last comes last.
        self._queues: set[str] = set()  # Those whose last claim met no other tasks, and left none.

    def learn(self, queue: str, rows: Sequence[db.Row]) -> None:
        """From the head of a queue, as the gate has read it."""
        if not (rows and db.dialect().has_round_trips):
            return
        kinds = {row[1:3] for row in rows}
        unlimited = [kind for kind in kinds if self._rules[kind].is_free]
        self._kinds |= dict.fromkeys(unlimited)
        for kind in [*self._kinds][:-MAX_KINDS]:
            del self._kinds[kind]
        if len(unlimited) == len(kinds):
            self._queues.add(queue)
        else:
            self._queues.discard(queue)
        if len(self._rules) > MAX_KINDS:
            self._rules.clear()

    def forget(self, queue: str) -> None:
        """For a queue with a backlog, from which the gate takes far more at a time."""
        self._queues.discard(queue)

    def take(
        self, head: Head, lock: task_locks.Lock, share_of: Callable[[str, str], float | None]
    ) -> tuple[list[ClaimedTask], bool] | None:
        """Lock the tasks at the head of a queue, if all are of known kinds and fit together.

        Return them and whether more may be ready, or None if the gate has to look at the queue.
        """
        if head.queue not in self._queues or head.full_scans.are_slow or db.in_transaction():
            return None
        shares: defaultdict[str, dict[str, float | None]] = defaultdict(dict)
        for task_type, options in self._kinds:
            shares[task_type][options] = share_of(task_type, options)
        # From here on, a failure leaves it open whether the claim was committed.
        connections[DEFAULT_DB_ALIAS].ensure_connection()
        try:
            rows = head.full_scans.query(partial(_send, head, lock, as_json(shares)))
        except Error as error:
            if not db_errors.is_transient(error):
                raise
            return db.retry_through_outages(partial(_recover, lock.token)), True
        if rows and rows[0][0] is None:
            return None
        return [*starmap(ClaimedTask, rows)], len(rows) == MIN_ROWS_TO_READ


def _send(head: Head, lock: task_locks.Lock, shares: str) -> list[db.Row]:
    columns = """id AS ready_id, type, options, alone, priority, virtual_time,
                 octet_length(data) + coalesce(octet_length(headers), 0) AS size"""
    # See `_recover` for this lock.
    announced = "AND (SELECT pg_advisory_xact_lock(%(token)s::bigint)) IS NOT NULL"
    statement = _statement(head.selection(columns, MIN_ROWS_TO_READ, announced))
    with db.pipelined_transaction() as statements:
        statements.defer(PostgreSQL.keep_plans, statement)
        statements.commit()
        return statements.send(shares=shares, **head.parameters, **lock._asdict())


@lru_cache(maxsize=4)
def _statement(head: str) -> db.Preparable:
    """It gives a row for each task at the head. If it has left them, all their columns are NULL."""
    overrides = f"ARRAY[type || '{pause_name('')}', type || '{pace_name('')}']"
    share = f"""CASE WHEN alone OR EXISTS (SELECT 1 FROM {OVERRIDES} WHERE name = ANY({overrides})) THEN 2
                     ELSE coalesce((%(shares)s::jsonb -> type ->> options)::float8, 2) END"""
    fitting = f"SELECT array_agg(ready_id) FROM head HAVING sum({share}) <= 1 AND sum(size) <= {MAX_BYTES}"
    return db.Preparable(f"""
        WITH head AS MATERIALIZED ({head}),
        taken AS (
            {task_locks.lock_statement()}, in_sequence = false
            WHERE id = ANY(({fitting})::bigint[]) RETURNING {task_locks.COLUMNS}
        )
        SELECT taken.* FROM head LEFT JOIN taken ON id = ready_id ORDER BY {READY_ORDER}
    """)


def _recover(token: int) -> list[ClaimedTask]:
    """Return what a claim took whose reply was lost.

    The server may still be running it. If we looked now and found nothing, it could commit a moment later,
    and its tasks would be taken for those of a dead process. So we first wait for the lock that it holds.
    """
    with db.transaction(on_indexes=True):
        db.query(db.dialect().lock_named, key=token)
        taken = db.query(f"SELECT id FROM {TASKS} WHERE lock_token = {token:d} ORDER BY {READY_ORDER}")
    return task_locks.read_claimed([task_id for (task_id,) in taken], token)
