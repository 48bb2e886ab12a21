"""Making one run of the waiting calls of a key. The call that starts is the leader, and absorbs the others.

They stay parked until it ends. Then a claim finds its last run, and ends each of them in the same way.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from django.db.models import Max, Q

from tasks_app.core import codec
from tasks_app.core.masking import PARAMS_HEADER
from tasks_app.engine.database import bulk, db
from tasks_app.engine.database.dialects import ABSORBED, IS_PARKED, RUNS, TASKS, WOKEN, as_json
from tasks_app.engine.gate.rules import Entry
from tasks_app.engine.gate.usage import Duplicates, Usage, last_run_of_leader
from tasks_app.engine.tasks.claimed import SLOT_HEADER, ClaimedTask
from tasks_app.engine.tasks.new_tasks import NewTask
from tasks_app.engine.tasks.outcomes import Outcome
from tasks_app.models import FutureTask, RunStatus, TaskRun, WorkerTask
from tasks_app.models.runs import UNSUCCESSFUL_BY_TASK

# These tie a task to its own job run, or to its own result and canvas.
_OWN_HEADERS = (SLOT_HEADER, PARAMS_HEADER, "celery")
MAX_ABSORBED = 5000  # By one statement.
MAX_WOKEN = 2000  # For one key. Their ends wake more.


class _Line(NamedTuple):
    """The calls that a leader absorbs: those of its key with an id above `after`, up to `last`."""

    leader: int
    key: int
    after: int
    last: int


class Absorbing:
    """What the leaders in one claim take over."""

    def __init__(self) -> None:
        self._leaders: list[int] = []
        self._lines: list[_Line] = []
        self._with_new_data: dict[int, int] = {}
        self._with_new_keys: dict[int, int] = {}

    def needs_other_keys(self, entry: Entry, usage: Usage) -> bool:
        """The newest arguments may count against other limits. It takes their keys, and asks again."""
        task, key = entry.task, next(key for rule, key in entry.bound if key in usage.duplicates)
        duplicates = usage.duplicates[key]
        if (
            duplicates.newest
            and duplicates.leader != task.id
            and duplicates.options == task.options
            and duplicates.keys != task.keys
        ):
            self._with_new_keys[task.id] = duplicates.newest
        return task.id in self._with_new_keys

    def add(self, leader: int, key: int, duplicates: Duplicates) -> None:
        self._leaders.append(leader)
        if duplicates.newest and {duplicates.oldest, duplicates.newest} != {leader}:
            self._lines.append(_Line(leader, key, (duplicates.oldest or 1) - 1, duplicates.newest))
            if leader not in (duplicates.newest, duplicates.leader):
                self._with_new_data[leader] = duplicates.newest

    def absorb_long_lines(self) -> None:
        """Absorb calls piece by piece, until so few are left that `statements` can take them at once.

        It all happens in the claim's transaction, so the body starts only after the last piece.
        """
        while sum(line.last - line.after for line in self._lines) > MAX_ABSORBED:
            share = max(MAX_ABSORBED // len(self._lines), 1)
            # Compared as a row, so that the planner cannot walk the primary key instead.
            end = f"""SELECT id FROM {TASKS} WHERE unique_key = k AND (is_retry, id) > (false, after_id)
                      AND is_retry <= false ORDER BY is_retry, id LIMIT 1 OFFSET {share - 1}"""
            ends: dict[int, int | None] = dict(
                db.probe(f"SELECT leader, ({end}) FROM {_as_table(self._lines)}")
            )
            pieces = [
                line._replace(last=min(ends[line.leader] or line.last, line.last)) for line in self._lines
            ]
            if pieces == self._lines:
                return
            db.query(_absorbing(pieces))
            self._lines = [
                line._replace(after=piece.last)
                for line, piece in zip(self._lines, pieces, strict=True)
                if piece != line
            ]

    def take_headers(self) -> None:
        """They go with the arguments: they may say for whom those are meant, or which of them to hide."""
        if not self._with_new_data:
            return
        newest = _of_newest("coalesce(twin.headers, '{}')", self._with_new_data)
        rows = db.query(f"SELECT id, headers, {newest} FROM {TASKS} WHERE id {db.among(self._with_new_data)}")
        changed = []
        for leader, stored, offered in rows:
            own = codec.decode(stored or "{}")
            headers = {key: value for key, value in own.items() if key in _OWN_HEADERS} | {
                key: value for key, value in codec.decode(offered or "{}").items() if key not in _OWN_HEADERS
            }
            if offered and headers != own:
                changed.append({"id": leader, "headers": as_json(headers)})
        bulk.update_rows(WorkerTask, changed)

    def statements(self) -> db.Statements:
        statements = [
            *_take_from_newest("keys", self._with_new_keys),
            *_take_from_newest("data", self._with_new_data),
        ]
        if self._leaders:  # An earlier leader may have been handed back, or cancelled.
            statements.append(f"DELETE FROM {ABSORBED} WHERE task_id {db.among(self._leaders)}")
        if self._lines:
            statements.append(_absorbing(self._lines))
        return tuple(statements)


def _as_table(lines: Sequence[_Line]) -> str:
    return db.dialect().number_rows("leader, k, after_id, last_id", lines)


def _absorbing(lines: Sequence[_Line]) -> str:
    is_over = f"SELECT {last_run_of_leader()} FROM {ABSORBED} AS absorbed WHERE task_id = {TASKS}.id"
    duplicates = f"""SELECT id FROM {TASKS} WHERE unique_key = k AND is_retry = false
                AND id > after_id AND id <= last_id AND id <> leader AND ({is_over}) IS NULL"""
    return f"""INSERT INTO {ABSORBED} (task_id, leader_id) SELECT found.value, leader
               FROM {db.dialect().for_each(_as_table(lines), duplicates)} WHERE true
               ON CONFLICT (task_id) DO UPDATE SET leader_id = excluded.leader_id"""


def _take_from_newest(column: str, newest: Mapping[int, int]) -> list[str]:
    if not newest:
        return []
    value = f"coalesce({_of_newest(f'twin.{column}', newest)}, {column})"
    return [f"UPDATE {TASKS} SET {column} = {value} WHERE id {db.among(newest)}"]


def _of_newest(expression: str, newest: Mapping[int, int]) -> str:
    """If the newest call has just been cancelled, the one before it is the newest."""
    bound = db.dialect().number_for_id(newest, f"{TASKS}.id")
    return f"""(SELECT {expression} FROM {TASKS} AS twin
                WHERE twin.unique_key = {TASKS}.unique_key AND twin.is_retry <= false AND twin.id <= {bound}
                ORDER BY twin.is_retry DESC, twin.id DESC LIMIT 1)"""


def newest_absorbed(leader: int) -> WorkerTask | None:
    """Return the newest of the calls that a task has absorbed, if it is newer than the task."""
    [(newest,)] = db.query(f"SELECT max(task_id) FROM {ABSORBED} WHERE leader_id = %(id)s", id=leader)
    return WorkerTask.objects.filter(id=newest).first() if newest and newest > leader else None


def later_calls(retries: Mapping[TaskRun, NewTask]) -> dict[TaskRun, int]:
    """For failed runs, return the id of an unfinished call of the same key that was made after theirs.

    A retry is a new task, so it would count as the newest call and supply the arguments.
    """
    keyed = {run: task for run, task in retries.items() if isinstance(task.options.unique, str)}
    if not (keys := {run: task.keys_for(task.data).unique_key for run, task in keyed.items()}):
        return {}
    of_keys = Q(unique_key__in=[*keys.values()])
    newest: dict[int | None, int] = {}
    for live in WorkerTask.objects.filter(of_keys), FutureTask.objects.filter(of_keys, is_retry=True):
        for key, task_id in live.values_list("unique_key").annotate(Max("id")).order_by():
            newest[key] = max(task_id, newest.get(key, 0))
    calls = {run: newest[key] for run, key in keys.items() if key in newest}
    first = _first_calls({*calls.values(), *(run.task_id for run in calls)})
    return {run: call for run, call in calls.items() if first[call] > first[run.task_id]}


def _first_calls(task_ids: set[int]) -> dict[int, int]:
    """A retry by hand is as old as the call that it repeats, which may have been a retry itself."""
    first = {task_id: task_id for task_id in task_ids}
    unsuccessful = TaskRun.objects.filter(UNSUCCESSFUL_BY_TASK).values_list("retried_as", "task_id")
    while repeated := dict(unsuccessful.filter(retried_as__in=[*first.values()])):
        first = {task_id: repeated.get(call, call) for task_id, call in first.items()}
    return first


def outcomes_like(runs: Mapping[int, int], tasks: Sequence[ClaimedTask]) -> list[Outcome]:
    """Return for each absorbed task the outcome of its leader, whose last run `runs` gives."""
    if not tasks:
        return []
    among = db.among([runs[task.id] for task in tasks])
    rows = db.query(f"SELECT id, task_id, status, result, error, exit_code FROM {RUNS} WHERE id {among}")
    found, endings = {row[0]: row[1:] for row in rows}, []
    for task in tasks:
        task.absorbed_by, status, result, error, task.exit_code = found[runs[task.id]]
        task.output = f"Absorbed by task {task.absorbed_by}."
        endings.append(Outcome(task, RunStatus(status), result, error))
    return endings


def record_leaders(endings: Sequence[Outcome]) -> None:
    """Let the record of each absorbed call lead to the task that ran for it."""
    if leaders := {
        each.run_id: each.task.absorbed_by for each in endings if each.run_id and each.task.absorbed_by
    }:
        leader = db.dialect().number_for_id(leaders)
        db.query(f"UPDATE {RUNS} SET absorbed_by = {leader} WHERE id {db.among(leaders)}")


def after_ending(ids: Collection[int]) -> db.Statements:
    """Wake calls that these tasks had absorbed, and forget that they were absorbed themselves."""
    sql = db.dialect()
    some = f"SELECT task_id FROM {ABSORBED} WHERE leader_id {db.among(ids)} LIMIT {MAX_WOKEN}"
    absorbed = sql.among_results(some)
    parked = f"SELECT id FROM {TASKS} WHERE id {absorbed} AND {IS_PARKED} {sql.skip_locked}"
    return (
        f"DELETE FROM {ABSORBED} WHERE task_id {db.among(ids)}",
        f"UPDATE {TASKS} SET parked = false WHERE id {sql.among_results(parked)} RETURNING {WOKEN}",
    )
