"""Adding up the history into numbers for each task type. Upkeep does it, so settling waits for no shared row.

Each run counts once: a cursor passes over the history in order of id, and moves in the transaction that
stores the sums.
"""

from collections import Counter, defaultdict
from typing import NamedTuple

from django.db.models import Q

from tasks_app import conf
from tasks_app.engine import duties
from tasks_app.engine.database import bulk, db
from tasks_app.engine.database.dialects import RUNS, as_json
from tasks_app.models import StatisticsCursor, TypeStatistics
from tasks_app.observability import numbers
from tasks_app.observability.numbers import BOUNDS, Numbers, Period

MAX_TYPES = conf.Setting("SCHEDULER_METRICS_MAX_TYPES", conf.Positive, 200)

ROLL_UP_SECONDS = 2.0
CHUNK_RUNS = 100_000
PATIENCE_SECONDS = 1.0
ALL_TIME = 0
OTHER_TYPES = "(other)"


class _Group(NamedTuple):
    """Runs that are alike in all but the last three."""

    type: str
    queue: str
    status: str
    second: int
    wait_bucket: int | None
    duration_bucket: int | None
    runs: int
    waited: float | None
    took: float | None


class _Key(NamedTuple):
    width: int
    start: int
    type: str


@duties.every(ROLL_UP_SECONDS)
def roll_up() -> None:
    """Count the runs that have not been counted."""
    cursor, _ = StatisticsCursor.objects.get_or_create(pk=1)
    first = _id_after(cursor.last_run_id)
    if first and (newest := _newest_id()) and _earlier_writers_have_ended():
        while first and first <= newest and _count(cursor, min(first + CHUNK_RUNS, newest)):
            first = _id_after(cursor.last_run_id)


def _id_after(run_id: int) -> int | None:
    rows = db.probe(f"SELECT id FROM {RUNS} WHERE id > {run_id:d} ORDER BY id LIMIT 1")
    return rows[0][0] if rows else None


def _newest_id() -> int | None:
    rows = db.probe(f"SELECT id FROM {RUNS} ORDER BY id DESC LIMIT 1")
    return rows[0][0] if rows else None


def _earlier_writers_have_ended() -> bool:
    """Ids are given out before the commit, so whoever writes to the history now may still add a lower one."""
    return db.wait_until_gone(db.dialect().other_writers, PATIENCE_SECONDS, table=RUNS)


def _count(cursor: StatisticsCursor, last_id: int) -> bool:
    """Move the cursor, unless another worker is quicker."""
    now = db.now().timestamp()
    groups = _groups(cursor.last_run_id, last_id, now)
    sums = _sums(groups, now)
    with db.transaction():
        unmoved = StatisticsCursor.objects.filter(pk=cursor.pk, last_run_id=cursor.last_run_id)
        if not unmoved.select_for_update(skip_locked=True):
            return False
        _store(sums, now)
        cursor.last_run_id, cursor.last_minute = last_id, _last_minute(cursor, groups, now)
        cursor.save()
    return True


def _groups(after_id: int, last_id: int, now: float) -> list[_Group]:
    sql = db.dialect()
    wait = f"{sql.seconds('started_at')} - {sql.seconds('due_at')}"
    # The limit keeps the planner from working out a wait again for each bound.
    runs = f"""SELECT type, queue, status, duration, {sql.whole(sql.seconds("finished_at"))} AS second,
                      CASE WHEN duration IS NOT NULL THEN {wait} END AS wait
               FROM {RUNS} WHERE id > {after_id:d} AND id <= {last_id:d} LIMIT {last_id - after_id:d}"""
    second = f"CASE WHEN second < {int(now) - 120} THEN second / 60 * 60 ELSE second END"
    statement = f"""SELECT type, queue, status, {second}, {_bucket("wait")}, {_bucket("duration")},
                           count(*), sum({sql.greatest}(wait, 0)), sum(duration)
                    FROM ({runs}) AS runs GROUP BY 1, 2, 3, 4, 5, 6"""
    return [_Group(*row) for row in db.probe(statement)]


def _bucket(column: str) -> str:
    cases = " ".join(f"WHEN {column} <= {bound} THEN {number}" for number, bound in enumerate(BOUNDS))
    return f"CASE {cases} WHEN {column} IS NOT NULL THEN {len(BOUNDS)} END"


def _sums(groups: list[_Group], now: float) -> dict[_Key, list[Numbers]]:
    by_minute: dict[tuple[str, int], Numbers] = defaultdict(Numbers)
    for group in groups:
        each = by_minute[group.type, group.second // 60 * 60]
        each.statuses[group.status] = each.statuses.get(group.status, 0) + group.runs
        for histogram, bucket, seconds in (
            (each.wait, group.wait_bucket, group.waited),
            (each.duration, group.duration_bucket, group.took),
        ):
            if bucket is not None:
                histogram.counts[bucket] += group.runs
                histogram.seconds += seconds or 0
    oldest = {period.width: period.starts(now)[0] for period in Period}
    sums = defaultdict(list)
    for (task_type, minute), each in by_minute.items():
        for width in oldest:
            if minute >= oldest[width]:
                sums[_Key(width, minute // width * width, task_type)].append(each)
        if minute >= oldest[Period.MONTH.width]:
            sums[_Key(ALL_TIME, 0, task_type)].append(each)
    return sums


def _store(sums: dict[_Key, list[Numbers]], now: float) -> None:
    rows = TypeStatistics.objects
    _forget_old(now)
    if not (sums := _with_bounded_labels(sums)):
        return
    starts = defaultdict(set)
    for key in sums:
        starts[key.width].add(key.start)
    stretches = Q(*(Q(width=width, start__in=starts[width]) for width in starts), _connector=Q.OR)
    changed = []
    for row_id, stored, *key_parts in rows.filter(stretches).values_list("id", "numbers", *_Key._fields):
        if parts := sums.pop(_Key(*key_parts), None):
            changed.append(
                {"id": row_id, "numbers": as_json(Numbers.total([numbers.decode(stored), *parts]))}
            )
    bulk.update_rows(TypeStatistics, changed)
    new = [{**key._asdict(), "numbers": as_json(Numbers.total(parts))} for key, parts in sums.items()]
    bulk.insert_rows(TypeStatistics, new)


def _forget_old(now: float) -> None:
    rows = TypeStatistics.objects
    past = [Q(width=period.width, start__lt=period.starts(now)[0]) for period in Period]
    if rows.filter(Q(*past, _connector=Q.OR)).delete()[0]:
        in_use = rows.filter(width=Period.MONTH.width).values("type")
        rows.filter(width=ALL_TIME).exclude(type__in=in_use).exclude(type=OTHER_TYPES).delete()


def _with_bounded_labels(sums: dict[_Key, list[Numbers]]) -> dict[_Key, list[Numbers]]:
    """Each total becomes series in Prometheus. A type keeps its own for as long as it is in use."""
    labels = set(TypeStatistics.objects.filter(width=ALL_TIME).values_list("type", flat=True)) - {OTHER_TYPES}
    for key in [key for key in sums if key.width == ALL_TIME and key.type not in labels]:
        if len(labels) < MAX_TYPES.value:
            labels.add(key.type)
        else:
            parts = sums.pop(key)
            sums.setdefault(key._replace(type=OTHER_TYPES), []).extend(parts)
    return sums


def _last_minute(cursor: StatisticsCursor, groups: list[_Group], now: float) -> list[list[int | str]]:
    runs = Counter({(second, queue, status): count for second, queue, status, count in cursor.last_minute})
    for group in groups:
        runs[group.second, group.queue, group.status] += group.runs
    return [[*key, count] for key, count in runs.items() if key[0] >= now - 60]
