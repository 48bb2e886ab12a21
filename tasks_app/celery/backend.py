"""The result backend `belfry`.

How a stored call ended is written with its run, at no cost of its own. Every other state has a row.
"""

import logging
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from datetime import datetime, timedelta
from itertools import count
from typing import Any, NamedTuple

import msgspec
from celery import states
from celery.exceptions import TimeoutError as ResultTimeout
from celery.result import ResultSet, result_from_tuple
from django.db import DatabaseError, transaction
from django.db.models.functions import Now
from kombu.exceptions import EncodeError

from tasks_app import conf
from tasks_app.api import context
from tasks_app.celery import attempts, database, durability
from tasks_app.celery.messages import short_repr
from tasks_app.celery.results import chords, redaction, unstored
from tasks_app.celery.results.reports import NOTHING_STORED, Report
from tasks_app.celery.routes import app as project_app
from tasks_app.celery.serialized import JSON, from_text, to_text
from tasks_app.core import celery_internals, codec, encryption, registry
from tasks_app.engine import duties
from tasks_app.engine.database import bulk, chunked, db
from tasks_app.engine.database.dialects import RUNS, as_json
from tasks_app.models import CeleryResult

NAME = "belfry"
CLEANUP_SECONDS = 600
GROUP = "group:"
TASK = "task:"

logger = logging.getLogger("belfry")

# The ids that have been read for a set of results, and what was found.
_read_ahead: ContextVar[tuple[set[str], dict[str, "_Found"]] | None] = ContextVar("read_ahead", default=None)

# The states that are to be written together, by key.
_unwritten: ContextVar[dict[str, tuple[str, str]] | None] = ContextVar("unwritten", default=None)


class _Found(NamedTuple):
    state: str
    meta: str
    at: datetime


class Backend(celery_internals.ResultStore):
    accept: set[str] | None
    supports_native_join = True
    supports_autoexpire = True

    def __init__(self, app: Any, *, was_chosen: bool = True, **options: Any) -> None:
        super().__init__(app, **options)
        # A project that never asked for results must not have a task fail over one.
        self._was_chosen = was_chosen
        self._is_extended = app.conf.result_extended
        self._no_result = to_text(self.encode({"result": None}))
        if self.accept is not None and self.content_type == JSON:
            self.accept = {*self.accept, JSON}

    def as_uri(self, include_password: bool = False) -> str:
        return f"{NAME}://"

    def store_result(
        self, task_id: str, result: Any, state: str, traceback: Any = None, request: Any = None, **_: Any
    ) -> Any:
        result = self.encode_result(result, state)
        kept = redaction.of_retry(result, traceback) if state == states.RETRY else (result, traceback)
        meta = self._encoded(kept[0], state, kept[1], request)
        if not (attempt := _ending_attempt(str(task_id))):
            self._write_state(str(task_id), state, meta)
        elif attempt.report is None:
            attempt.report = Report(state, meta, is_result=True)
        elif attempt.report.state != states.SUCCESS:
            attempt.report = msgspec.structs.replace(attempt.report, state=state, meta=meta, is_result=True)
        return result

    @contextmanager
    def together(self, task_ids: Collection[str]) -> Iterator[None]:
        """For code of Celery's that goes through many calls: read their states first, and write them last."""
        ahead = _read_ahead.set(({*task_ids}, database.outside_task_transaction(lambda: _read([*task_ids]))))
        states_by_key: dict[str, tuple[str, str]] = {}
        unwritten = _unwritten.set(states_by_key)
        try:
            yield
        finally:
            _read_ahead.reset(ahead)
            _unwritten.reset(unwritten)
        if states_by_key:
            database.outside_task_transaction(lambda: _write(states_by_key))

    def _write_state(self, task_id: str, state: str, meta: str) -> None:
        if (unwritten := _unwritten.get()) is not None:
            unwritten[TASK + task_id] = state, meta
            return
        try:
            database.outside_task_transaction(lambda: _write({TASK + task_id: (state, meta)}))
        except DatabaseError as error:
            if self._was_chosen or not database.cannot_take_writes(error):
                raise
            logger.info("The state of %s is not stored: %s", task_id, error)

    def read(self, task_ids: Collection[str]) -> dict[str, codec.Object]:
        if (ahead := _read_ahead.get()) and ahead[0].issuperset(task_ids):
            found = ahead[1]
        else:
            found = database.outside_task_transaction(lambda: _read(list(task_ids)))
        if (attempt := attempts.current.get()) and (own := attempt.report) and own.is_result:
            found[attempt.id] = _Found(str(own.state), str(own.meta), self.app.now())
        return {task_id: self._meta(task_id, found.get(task_id)) for task_id in task_ids}

    def erase(self, task_id: str) -> None:
        database.outside_task_transaction(lambda: self.erase_all([task_id]))

    def erase_all(self, task_ids: Collection[str]) -> None:
        """It acts in the caller's transaction."""
        sql = db.dialect()
        statements = (
            f"DELETE FROM {CeleryResult._meta.db_table} WHERE key {sql.among_texts('keys')}",
            f"""UPDATE {RUNS} SET external_result = NULL
                WHERE external_id {sql.among_texts("ids")} AND external_result <> %(nothing)s""",
        )
        keys = as_json([TASK + task_id for task_id in task_ids])
        db.script(statements, keys=keys, ids=as_json([*task_ids]), nothing=NOTHING_STORED)

    def write_group(self, group_id: str, result: Any) -> None:
        meta = to_text(self.encode({"result": result.as_tuple()}))
        database.outside_task_transaction(lambda: _write({GROUP + group_id: ("SAVED", meta)}))

    def read_group(self, group_id: str) -> codec.Object | None:
        if row := database.outside_task_transaction(CeleryResult.objects.filter(key=GROUP + group_id).first):
            return {"result": result_from_tuple(self.decode(from_text(row.meta))["result"], self.app)}
        return None

    def erase_group(self, group_id: str) -> None:
        database.outside_task_transaction(CeleryResult.objects.filter(key=GROUP + group_id).delete)

    def wait_for_pending(
        self,
        result: Any,
        propagate: bool = True,
        callback: Any = None,
        on_interval: Any = None,
        **waiting: Any,
    ) -> Any:
        def between_looks() -> None:
            if on_interval:
                with _reading_parents_together(result) if _follows_parents(on_interval) else nullcontext():
                    on_interval()

        for _, meta in self.get_many([result.id], on_interval=between_looks, **waiting):
            if meta["status"] in states.PROPAGATE_STATES:
                between_looks()  # It raises the error of an earlier link, which is the cause.
            celery_internals.accept_meta(result, meta)
        return result.maybe_throw(propagate=propagate, callback=callback)

    def wait_for(self, task_id: str, *args: Any, **waiting: Any) -> Any:
        return next(self.get_many([task_id], *args, **waiting))[1]

    def get_many(
        self,
        task_ids: Collection[str],
        timeout: float | None = None,
        interval: float | None = 0.5,
        no_ack: bool = True,
        on_message: Callable[[codec.Object], object] | None = None,
        on_interval: Callable[[], object] | None = None,
        max_iterations: int | None = None,
        **_: Any,
    ) -> Iterator[tuple[str, codec.Object]]:
        """Yield each result when it is ready. Ask eagerly at first, and then at the `interval`."""
        waiting = {str(task_id): task_id for task_id in task_ids}
        seen: dict[str, object] = {}
        began = time.monotonic()
        for iteration in count(1):
            asked = time.monotonic()
            metas = self.read(waiting.keys())
            for key, meta in metas.items():
                if on_message and meta["status"] != states.PENDING and seen.get(key) != (said := repr(meta)):
                    seen[key] = said
                    on_message(meta)
                if meta["status"] in states.READY_STATES:
                    yield waiting.pop(key), meta
            if not waiting or iteration == max_iterations:
                return
            if on_interval:
                on_interval()
            waited, effort = time.monotonic() - began, time.monotonic() - asked
            if timeout is not None and waited >= timeout:
                raise ResultTimeout("The operation timed out.")
            time.sleep(min(0.002 + waited / 10 + 4 * effort, interval or 0.5))

    def apply_chord(self, header_result_args: Sequence[Any], body: Any, **options: Any) -> None:
        if not chords.begin(self.app, header_result_args[0], header_result_args[1], body):
            self.fallback_chord_unlock(self.app.GroupResult(*header_result_args), body, **options)

    def encrypt_chord(self, group_id: str) -> None:
        chords.encrypt_body(group_id)

    def set_chord_size(self, group_id: str, chord_size: int) -> None:
        chords.set_size(group_id, chord_size)

    def add_to_chord(self, chord_id: str, result: Any) -> None:
        chords.add_member(chord_id)

    def on_chord_part_return(self, request: Any, state: str, result: Any, **_: Any) -> None:
        if not (request.id and request.group):
            return
        attempt = _ending_attempt(str(request.id))
        report = (attempt and attempt.report) or Report()
        if report.state != state:
            report = Report(state, self._encoded(self.encode_result(result, state), state, None, request))
        report.chord, report.position = str(request.group), request.group_index
        if attempt:
            attempt.report = report
        else:
            database.outside_task_transaction(lambda: chords.record({str(request.id): report}))

    def cleanup(self) -> None:
        if self.expires:
            long_ago = Now() - timedelta(seconds=self.expires)
            chunked.delete(CeleryResult.objects.filter(stored_at__lt=long_ago))

    def _encoded(self, result: Any, state: str, traceback: str | None, request: Any) -> str:
        """An encrypted task stores its own states, and also the failures of the calls that were to follow."""
        text = self._serialized(result, state, traceback, request)
        is_encrypted = context.is_encrypted(None) or _is_encrypted_eager_call(request)
        return encryption.encrypt(text) if is_encrypted else text

    def _serialized(self, result: Any, state: str, traceback: str | None, request: Any) -> str:
        if self._is_extended:
            meta = celery_internals.full_meta(self, result, state, traceback, request)
            meta |= redaction.shown_arguments(request) if "args" in meta else {}
        else:
            meta = {"result": result}
            for key, value in (
                ("traceback", traceback),
                ("children", self.current_task_children(request)),
                ("group_id", getattr(request, "group", None)),
                ("parent_id", getattr(request, "parent_id", None)),
            ):
                if value:
                    meta[key] = value
        if result is None and len(meta) == 1:
            return self._no_result
        if self._was_chosen or getattr(request, "chord", None):
            return to_text(self.encode(meta))
        try:
            if len(text := to_text(self.encode(meta))) <= conf.MAX_PAYLOAD_BYTES.value:
                return text
            reason = (
                'It is over SCHEDULER_MAX_PAYLOAD_BYTES. CELERY_RESULT_BACKEND = "belfry" stores any size.'
            )
        except EncodeError:
            reason = f"The result serializer cannot encode this {type(result).__name__}."
        if state in states.EXCEPTION_STATES and isinstance(result, dict):
            return to_text(self.encode({"result": {**result, "exc_message": [short_repr(result)]}}))
        return to_text(self.encode({"result": None, unstored.KEY: reason}))

    def _meta(self, task_id: str, found: _Found | None) -> codec.Object:
        if found is None:
            return {"status": states.PENDING, "result": None}
        done = found.at.isoformat() if found.state in states.READY_STATES else None
        usual: codec.Object = {"task_id": task_id, "traceback": None, "children": [], "date_done": done}
        meta: codec.Object = {**usual, **self.decode(from_text(found.meta)), "status": found.state}
        if reason := meta.pop(unstored.KEY, None):
            meta["result"] = unstored.ResultNotStored(f"The result of {task_id} was not stored. {reason}")
        return self.meta_from_decoded(meta)  # type: ignore[no-any-return]


def _is_encrypted_eager_call(request: Any) -> bool:
    """It has no row, but `task_store_eager_result` stores its result."""
    known = registry.lookup(request.task) if getattr(request, "is_eager", False) and request.task else None
    return bool(known and known.options.encrypt)


def _ending_attempt(task_id: str) -> attempts.Attempt | None:
    attempt = attempts.current.get()
    return attempt if attempt and attempt.id == task_id and attempt.body_is_over else None


def _write(states_by_key: Mapping[str, tuple[str, str]]) -> None:
    """As in Celery's own backends, nothing replaces a success."""
    table, now = CeleryResult._meta.db_table, db.dialect().now
    keys = sorted(states_by_key)  # Several workers write the same ones, and must lock them in one order.
    given, parameters = bulk.select_values(
        {
            "key": ("text", keys),
            "state": ("text", [states_by_key[key][0] for key in keys]),
            "meta": ("text", [states_by_key[key][1] for key in keys]),
        }
    )
    statement = f"""
        INSERT INTO {table} (key, state, meta, stored_at) SELECT *, {now} FROM ({given}) AS new WHERE true
        ON CONFLICT (key) DO UPDATE SET state = excluded.state, meta = excluded.meta, stored_at = {now}
        WHERE {table}.state <> 'SUCCESS'"""
    with transaction.atomic() if db.in_transaction() else nullcontext():
        db.query(statement, **parameters)


def _read(task_ids: list[str]) -> dict[str, _Found]:
    """Return the latest state of each call that has one. But a success is the last word."""
    sql = db.dialect()
    rows = db.query(
        f"""SELECT 0, substr(key, {len(TASK) + 1}), state, meta, stored_at FROM {CeleryResult._meta.db_table}
            WHERE key {sql.among_texts("keys")}
            UNION ALL
            SELECT id, external_id, NULL, external_result, finished_at FROM {RUNS}
            WHERE external_id {sql.among_texts("ids")} AND external_result IS NOT NULL
            ORDER BY 1""",
        keys=as_json([TASK + task_id for task_id in task_ids]),
        ids=as_json(task_ids),
    )
    found: dict[str, _Found] = {}
    for run_id, task_id, state, stored, moment in rows:
        at, earlier = db.to_datetime(moment), found.get(task_id)
        if not run_id:
            found[task_id] = _Found(state, stored, at)
            continue
        report = msgspec.json.decode(stored, type=Report)
        if report.is_result and (not earlier or earlier.at <= at or report.state == states.SUCCESS):
            found[task_id] = _Found(str(report.state), str(report.meta), at)
    return found


def _follows_parents(on_interval: Any) -> bool:
    """`AsyncResult.get` always passes a promise, which has no function unless it looks at the parents."""
    return getattr(on_interval, "fun", None) is not None


@contextmanager
def _reading_parents_together(result: Any) -> Iterator[None]:
    """While a caller waits for a chord, Celery asks each member at each look whether it has failed."""
    open_ids: list[str] = []
    while (result := result.parent) is not None:
        if isinstance(result, ResultSet) and type(result.results) is list:
            open_ids += [str(each.id) for each in result.results if celery_internals.is_unread(each)]
    outer = _read_ahead.set(
        (set(open_ids), database.outside_task_transaction(lambda: _read(open_ids))) if open_ids else None
    )
    try:
        yield
    finally:
        _read_ahead.reset(outer)


def choose(usual_choice: Callable[..., Any], app: Any) -> Any:
    if app.backend_cls or app.conf.result_backend or not durability.is_on(app):
        return usual_choice(app)
    return Backend(app, was_chosen=False)


@duties.every(CLEANUP_SECONDS)
def _clean_up() -> None:
    if isinstance(backend := project_app.backend, Backend):
        backend.cleanup()
        chords.clean_up()
