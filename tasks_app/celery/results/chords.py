"""Chords under the `belfry` result backend. A member counts in the transaction that settles it."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import msgspec
from celery import shared_task, states
from celery.exceptions import ChordError
from celery.result import GroupResult, allow_join_result, result_from_tuple
from django.db import transaction
from django.db.models import Exists, F, OuterRef, Q, Subquery
from django.db.models.functions import Now
from kombu.utils.functional import LRUCache

from tasks_app.api import context
from tasks_app.batches import counters
from tasks_app.batches.counters import Counts
from tasks_app.batches.members import expecting_member
from tasks_app.celery import database
from tasks_app.celery.calling import encrypted_calls, ids, transactions
from tasks_app.celery.calling.collecting import SuccessorCollector, collecting_calls, context_in
from tasks_app.celery.canvases.recording import Recorder
from tasks_app.celery.messages import Message
from tasks_app.celery.results.reports import Report
from tasks_app.celery.routes import app as project_app
from tasks_app.celery.routes import belfry_queue, served_queue
from tasks_app.celery.serialized import Serialized, from_text
from tasks_app.core import codec, encryption, registry
from tasks_app.engine.database import bulk, chunked, db, db_errors
from tasks_app.engine.enqueueing.enqueue import enqueue_all
from tasks_app.engine.settling import owners
from tasks_app.engine.tasks.new_tasks import NewTask
from tasks_app.engine.tasks.outcomes import Outcome
from tasks_app.models import Chord, ChordPart, TaskBatch, TaskRun, Worker
from tasks_app.models.tasks import BATCH
from tasks_app.observability import tracing

KIND = "chord"
FINISH = "belfry.finish_chord"
STRAY_PARTS = timedelta(days=1)
_COUNTED_AS = {states.SUCCESS: "succeeded", states.REVOKED: "cancelled"}

# The chords that this process has lately left to Celery's own task, which polls for their members.
_unstored: MutableMapping[str, bool] = LRUCache(limit=1000)


def begin(app: Any, group_id: str, results: Sequence[Any], body: Any) -> bool:
    """Note a chord whose members are about to be sent. Return False if the database cannot take it."""
    for member in results if type(results) is list else ():
        ids.check_id(member.id)
    ids.check_id(group_id)
    ids.check_signatures([body])
    # A header that a generator yields must not be read ahead.
    is_nested = type(results) is list and any(isinstance(each, GroupResult) for each in results)
    chord = new_chord(app, group_id, body)
    chord.nested_header = app.GroupResult(group_id, results).as_tuple() if is_nested else None

    @transaction.atomic
    def store() -> None:
        _forget(group_id)  # A signature that was frozen has the same ids each time that it is sent.
        chord.save(force_insert=True)

    if is_stored := transactions.try_to_write(f"The chord {group_id}", store):
        _unstored.pop(group_id, None)
    else:
        _unstored[group_id] = True
    return is_stored


def new_chord(app: Any, group_id: str, body: Any, *, is_encrypted: bool = False) -> Chord:
    stored = Serialized.of(body, _serializer_of(app, body))
    is_encrypted = is_encrypted or context.is_encrypted(None) or encrypted_calls.holds_encrypted(body)
    routed = app.amqp.router.route({"queue": body.options.get("queue")}, body.name).get("queue")
    return Chord(
        group_id=group_id,
        body=encryption.encrypt(stored.content) if is_encrypted else stored.content,
        content_type=stored.content_type,
        content_encoding=stored.content_encoding,
        queue=belfry_queue(routed.name if routed else app.conf.task_default_queue),
    )


def encrypt_body(group_id: str) -> None:
    """For a chord with an encrypted member. Celery tells of a chord's body before it sends any member."""

    def store() -> None:
        chord = Chord.objects.filter(group_id=group_id).exclude(body__startswith=encryption.PREFIX)
        if body := chord.values_list("body", flat=True).first():
            chord.update(body=encryption.encrypt(body))

    if group_id not in _unstored:
        database.in_callers_transaction(store)


def _serializer_of(app: Any, body: Any) -> str:
    """The project's usual one may be unable to write the arguments, or may show what this one encrypts."""
    while links := getattr(body, "tasks", None):
        body = app.signature(next(iter(links)))
    task = app.tasks.get(body.name)
    return str((body.options.get("serializer") or task.serializer) if task else app.conf.task_serializer)


def set_size(group_id: str, size: int) -> None:
    @transaction.atomic
    def store() -> None:
        if Chord.objects.filter(group_id=group_id, size=None).update(size=size):
            counters.add(_key(group_id), Counts(members=size))
            counters.arm(_key(group_id))

    if group_id not in _unstored:
        database.in_callers_transaction(store)


def add_member(group_id: str) -> None:
    database.in_callers_transaction(lambda: counters.add(_key(group_id), Counts(members=1)))


def record(reports: Mapping[str, Report]) -> None:
    """Count the members with these ids, unless they have been counted before."""
    given, parameters = bulk.select_values(
        {
            "member_id": ("text", [*reports]),
            "group_id": ("text", [report.chord for report in reports.values()]),
            "position": ("integer", [report.position for report in reports.values()]),
            "state": ("text", [report.state for report in reports.values()]),
            "meta": ("text", [report.meta for report in reports.values()]),
        }
    )
    with transaction.atomic(savepoint=False):
        counted = db.query(
            f"""INSERT INTO {ChordPart._meta.db_table} (member_id, group_id, position, state, meta)
                SELECT * FROM ({given}) AS new WHERE true ON CONFLICT DO NOTHING RETURNING group_id, state""",
            **parameters,
        )
        changes: dict[str, Counter[str]] = defaultdict(Counter)
        for group_id, state in counted:
            changes[group_id][_COUNTED_AS.get(state, "failed")] += 1
        for group_id, change in changes.items():
            counters.add(_key(group_id), Counts(**change))


@owners.observer("chords")
def _observe(endings: list[Outcome]) -> None:
    reports = {
        str(ending.task.external_id): msgspec.json.decode(stored, type=Report)
        for ending in endings
        if (stored := ending.task.external_result) and '"chord":' in stored
    }
    if members := {member_id: report for member_id, report in reports.items() if report.chord}:
        record(members)


@counters.on_end(KIND)
def _ended(key: str) -> bool:
    if (
        chord := Chord.objects.filter(group_id=key.removeprefix(f"{KIND}:"), repaired_at=None)
        .only("queue")
        .annotate(is_encrypted=Q(body__startswith=encryption.PREFIX))
        .first()
    ):
        queue = served_queue(chord.queue, list(Worker.objects.alive()))
        parts = ChordPart.objects.filter(group_id=chord.group_id)
        # The body gets the members' results, and inherits from the task that sends it.
        is_encrypted = chord.is_encrypted or parts.filter(meta__startswith=encryption.PREFIX).exists()
        options = registry.require(FINISH).options.replace(queue=queue, encrypt=is_encrypted or None)
        member = parts.values("member_id")[:1]
        headers = TaskRun.objects.filter(external_id=Subquery(member)).values_list("headers", flat=True)
        found = headers.order_by("external_id").first() or {}
        # The body is sent in a member's context, as it is on Celery.
        data, inherited = codec.encode({"group_id": chord.group_id}), context_in(found)
        finish = NewTask(FINISH, data, options, headers=inherited, has_met_middleware=True)
        enqueue_all([*tracing.following(found, [finish])])
    return True


@shared_task(name=FINISH, ignore_result=True, acks_late=True, attempts=10)  # type: ignore[call-overload,untyped-decorator]
def _finish(group_id: str) -> None:
    """Send a chord's body with the results of its members, or fail it with the first of their errors."""
    unrepaired = Chord.objects.filter(group_id=group_id, repaired_at=None)
    members = ChordPart.objects.filter(group_id=group_id).values_list("member_id", flat=True)
    chord, last = database.outside_task_transaction(lambda: (unrepaired.first(), members.last()))
    if chord is None:
        return
    with concluding(chord, last or group_id) as (body, family, recorder):
        _finish.push_request(id=family["parent_id"], root_id=family["root_id"])
        try:
            body.delay(_results(chord))
        except Exception as error:
            if db_errors.is_transient(error):
                raise
            recorder.is_sending_errbacks = True
            failure = error if isinstance(error, ChordError) else ChordError(f"Join error: {error!r}")
            project_app.backend.chord_error_from_stack(body, failure)
        finally:
            _finish.pop_request()


@contextmanager
def concluding(chord: Chord, last_member: str) -> Iterator[tuple[Any, dict[str, str], Recorder]]:
    """Yield a chord's body and its ancestors. What the block sends is stored once, as the chord ends.

    On Celery the member that ends last sends the body, which takes its parent and its root from that.
    """
    app = project_app
    body = app.signature(Serialized(chord.body, chord.content_type, chord.content_encoding).load(app))
    run = database.outside_task_transaction(TaskRun.objects.filter(external_id=last_member).last)
    message = Message.of_row(run) if run else None
    if message:
        message.decode_if_possible(app)
    family = {"parent_id": last_member, "root_id": message.headers["root_id"] if message else last_member}
    batch_id = run.owner_id if run and run.owner_kind == BATCH else None
    with collecting_calls(successors := SuccessorCollector(message, batch_id)):
        yield body, family, successors.recorder
    calls = successors.pop_calls()

    def finish() -> None:
        with db.transaction():
            # A repeat of this task finds no row. Nor does a task that a repair has overtaken meanwhile.
            if Chord.objects.filter(group_id=chord.group_id, repaired_at=chord.repaired_at).delete()[0]:
                forget_members([chord.group_id])
                enqueue_all(calls)

    database.outside_task_transaction(finish)


def _owes_body(batch: TaskBatch) -> bool:
    """A chord's row goes in the transaction that stores its body, which then keeps the batch open itself."""
    waiting = ChordPart.objects.filter(group_id__in=Chord.objects.values("group_id"))
    return waiting.filter(Exists(batch.member_runs.filter(external_id=OuterRef("member_id")))).exists()


expecting_member.append(_owes_body)


def _results(chord: Chord) -> list[Any]:
    backend = project_app.backend
    if chord.nested_header:
        with allow_join_result():
            header: Any = result_from_tuple(chord.nested_header, project_app)
            return list(header.join_native(timeout=project_app.conf.result_chord_join_timeout))
    parts = ChordPart.objects.filter(group_id=chord.group_id).order_by(
        F("position").asc(nulls_last=True), "id"
    )
    results = []
    for member_id, state, meta in database.outside_task_transaction(
        lambda: [*parts.values_list("member_id", "state", "meta")]
    ):
        result = backend.decode(from_text(meta))["result"]
        if state in states.PROPAGATE_STATES:
            error = backend.exception_to_python(result)
            raise ChordError(f"Dependency {member_id} raised {error!r}") from error
        results.append(result)
    return results


def clean_up() -> None:
    """Delete the parts that came after their chord had ended, as from a member that was retried by hand."""
    stray = ChordPart.objects.filter(stored_at__lt=Now() - STRAY_PARTS)
    for group_id in (
        stray.exclude(group_id__in=Chord.objects.all()).values_list("group_id", flat=True).distinct()
    ):
        _forget(group_id)


def _forget(group_id: str) -> None:
    Chord.objects.filter(group_id=group_id).delete()
    forget_members([group_id])


def forget_members(group_ids: Sequence[str]) -> None:
    chunked.delete(ChordPart.objects.filter(group_id__in=group_ids))
    counters.forget([*map(_key, group_ids)])


def _key(group_id: str) -> str:
    return f"{KIND}:{group_id}"
