"""Celery's `revoke` and `purge`, for calls that are stored or have yet to be sent."""

import threading
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from datetime import datetime, timedelta
from itertools import islice
from typing import Any

from celery.utils.functional import maybe_list
from django.db import connection
from django.db.models.functions import Now

from tasks_app.celery import database
from tasks_app.celery.messages import HEADER
from tasks_app.engine import control, duties
from tasks_app.engine.database import chunked, db
from tasks_app.engine.database.dialects import FUTURE, RUNS, TASKS, as_json
from tasks_app.models import FutureTask, Revocation, WorkerTask

# As long as a Celery worker remembers.
LIFETIME = timedelta(hours=3)
# A row may be committed this long after the time that it bears.
COMMIT_MARGIN = timedelta(seconds=5)
CHUNK = 900
AN_ID = ""


class _Known:
    """What this process has read. It reads on once for each claim that has seen any revocation."""

    def __init__(self) -> None:
        self.since: datetime | None = None
        self.until: dict[tuple[str, str], datetime] = {}
        self.tokens: deque[int] = deque(maxlen=32)
        self.lock = threading.Lock()

    def refresh(self) -> None:
        table, now = Revocation._meta.db_table, db.dialect().now
        rows = db.query(
            f"""SELECT NULL, NULL, {now} UNION ALL
                SELECT stamp, value, revoked_at FROM {table} WHERE revoked_at > %(since)s""",
            since=connection.ops.adapt_datetimefield_value(self.since or db.now() - LIFETIME),
        )
        latest_last = sorted(rows, key=lambda row: db.to_datetime(row[2]))
        moments = {(stamp, value): db.to_datetime(moment) for stamp, value, moment in latest_last}
        read_at = moments.pop((None, None))
        self.since = read_at - COMMIT_MARGIN
        self.until |= {key: moment + LIFETIME for key, moment in moments.items()}
        while self.until and self.until[oldest := next(iter(self.until))] < read_at:
            del self.until[oldest]


_known = _Known()


def covers(headers: Mapping[str, Any], token: int, since: float) -> bool:
    """Whether a call that is about to start has been revoked after the time `since`."""
    if token not in _known.tokens:
        with _known.lock:
            if not database.in_worker:
                _known.since, _known.until = None, {}  # A test may have rolled back what was read.
            database.outside_task_transaction(_known.refresh)
            _known.tokens.append(token)
    revoked = _known.until
    return bool(revoked) and any(
        (until := revoked.get(key)) and (until - LIFETIME).timestamp() > since
        for key in ((AN_ID, str(headers["id"])), *_stamps(headers["stamps"]))
    )


def revoke(ids: Iterable[object], *, terminate: bool) -> set[str]:
    """Cancel the calls that wait, and with `terminate` those that run. Return the ids of those that run."""
    running: set[str] = set()
    remaining = iter({str(each) for each in ids})
    while chunk := set(islice(remaining, CHUNK)):
        if not (chunk := chunk - _over(chunk)):
            continue
        with db.transaction():
            later = FutureTask.objects.filter(external_id__in=chunk).values_list("id", "external_id")
            due = WorkerTask.objects.filter(external_id__in=chunk)
            # Locked, so that none is claimed and then interrupted, which only `terminate` may do.
            free = due.filter(worker=None).select_for_update(skip_locked=True)
            ended = dict([*later, *free.values_list("id", "external_id")])
            started = {pk: name for pk, name in due.values_list("id", "external_id") if pk not in ended}
            # A call that goes on running must not retry, and one that is not there yet must not start.
            still_to_come = chunk - {*ended.values(), *(started.values() if terminate else ())}
            Revocation.objects.bulk_create(Revocation(stamp=AN_ID, value=each) for each in still_to_come)
            control.cancel([*ended, *(started if terminate else ())])
        running.update(map(str, started.values()))
    return running


def _over(ids: Collection[str]) -> set[str]:
    """Every worker is told of what a caller has revoked already, and should spend only one look on it."""
    among = f"external_id {db.dialect().among_texts('ids')}"
    statement = f"""SELECT external_id FROM {RUNS} WHERE {among} AND final
                    EXCEPT SELECT external_id FROM {TASKS} WHERE {among}
                    EXCEPT SELECT external_id FROM {FUTURE} WHERE {among}"""
    return {external_id for (external_id,) in db.query(statement, ids=as_json([*ids]))}


def revoke_by_stamps(stamps: Mapping[str, Any], *, terminate: bool) -> set[str]:
    """Like `revoke`, for the calls that bear any of the stamps."""
    wanted = set(_stamps(stamps))
    Revocation.objects.bulk_create(Revocation(stamp=stamp, value=value) for stamp, value in wanted)
    found = {
        external_id
        for table in (FutureTask, WorkerTask)
        for external_id, headers in chunked.scan(
            table,
            lambda rows: rows.filter(headers__contains='"stamps":').values_list("external_id", "headers"),
        )
        if not wanted.isdisjoint(_stamps(headers.get(HEADER, {}).get("headers", {}).get("stamps")))
    }
    return revoke(found, terminate=terminate)


def purge(queues: Collection[str]) -> int:
    """Cancel the calls that wait in these queues, and return how many there were."""
    calls = {"queue__in": queues, "external_id__isnull": False}
    later, due = FutureTask.objects.filter(**calls), WorkerTask.objects.filter(**calls, worker=None)
    return control.cancel([*chunked.ids_of(later), *chunked.ids_of(due)])


def _stamps(stamps: Mapping[str, Any] | None) -> Iterator[tuple[str, str]]:
    for stamp, values in (stamps or {}).items():
        for value in maybe_list(values) or ():
            yield stamp, str(value)


@duties.every(600)
def _forget_old() -> None:
    chunked.delete(Revocation.objects.filter(revoked_at__lt=Now() - LIFETIME))
