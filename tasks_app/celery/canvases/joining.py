"""Sending the body of a chord that has been repaired.

The result backend has counted a failure, and none has a way to take that back. So Belfry judges from the
members' tasks when all have succeeded, and reads their results by the backend's public calls.
"""

from collections.abc import Sequence
from typing import Any

import msgspec
from celery import states
from celery.exceptions import ChordError
from celery.result import GroupResult, result_from_tuple

from tasks_app.api.context import current_task
from tasks_app.api.tasks import task
from tasks_app.celery.canvases.outline import Outline
from tasks_app.celery.canvases.snapshot import CanvasSnapshot, Part, PartState
from tasks_app.celery.results import chords
from tasks_app.celery.results.reports import Report
from tasks_app.celery.routes import app
from tasks_app.celery.running.endings import tell_celery
from tasks_app.celery.serialized import from_text
from tasks_app.core.trimming import CELERYS_JOIN
from tasks_app.engine import control
from tasks_app.engine.database import db, db_errors
from tasks_app.engine.settling import owners
from tasks_app.engine.tasks import outcomes
from tasks_app.engine.tasks.outcomes import Outcome
from tasks_app.exceptions import WrongState
from tasks_app.models import CanvasPart, Chord, FutureTask, TaskRun, WorkerTask
from tasks_app.models.canvases import CANVAS

LOOK_SECONDS = 2.0


@task(type="belfry.join_chord", attempts=10)
def join_chord(canvas_id: int, group_id: str, repaired_at: float) -> None:
    """Wait until the members are over, and then send the body or fail it."""
    # A later repair has a task of its own, which sees the member that it has retried.
    if (chord := Chord.objects.filter(group_id=group_id, repaired_at=repaired_at).first()) is None:
        return
    if _has_live_members(canvas_id, group_id):
        raise _later()
    is_celery_busy = _is_celery_busy(group_id)  # Asked first, so that what it has sent by now is seen below.
    snapshot = CanvasSnapshot(canvas_id)
    is_complete = snapshot.is_complete(group_id)
    if is_celery_busy or (not is_complete and snapshot.is_under_way()):
        raise _later()
    members = snapshot.members[group_id]
    last = max(members, key=lambda member: member.run_id or 0)
    with chords.concluding(chord, last.id) as (body, family, recorder):
        recorder.canvas_id, recorder.retried_at = canvas_id, repaired_at
        if snapshot.has_sent_body(group_id, body_ids(body)):
            return
        try:
            body.apply_async((_results(chord, body, members),), **family)
        except Exception as error:
            if db_errors.is_transient(error):
                raise
            recorder.is_sending_errbacks = True
            _fail(
                chord, body, error if isinstance(error, ChordError) else ChordError(f"Join error: {error!r}")
            )


@owners.handler(CANVAS)
def _ended(endings: list[Outcome]) -> None:
    """When a part ends that descends from a retry, the canvas's repaired chords look at once."""
    if repaired := {e.task.owner_id for e in endings if '"retried_at":' in (e.task.stored_headers or "")}:
        joins = FutureTask.objects.filter(owner_kind=CANVAS, owner_id__in=repaired, type=join_chord.type)
        if free := [*joins.select_for_update(skip_locked=True).values_list("id", flat=True)]:
            control.hasten(free)


def body_ids(body: Any) -> list[str]:
    outline = Outline()
    outline.add(body, None)
    return [part.external_id for part in outline.parts if part.type]


def needs_results(body: Any) -> bool:
    match body.get("subtask_type"):
        case "chain":
            return any(map(needs_results, [*body["kwargs"]["tasks"]][:1]))
        case "group":
            return any(map(needs_results, body["kwargs"]["tasks"]))
    return not body.get("immutable")


def results_of(members: Sequence[Part]) -> dict[str, Any]:
    """Return the results of members that have succeeded. Raise WrongState if one is no longer to be had."""
    runs = TaskRun.objects.filter(id__in=db.id_list([member.run_id or 0 for member in members]))
    reports = dict(runs.exclude(external_result=None).values_list("id", "external_result"))
    backend, results = app.backend, {}
    for member in members:
        report = msgspec.json.decode(reports.get(member.run_id or 0) or "{}", type=Report)
        if report.state == states.SUCCESS and report.meta:
            results[member.id] = backend.decode(from_text(report.meta))["result"]
        elif (meta := backend.get_task_meta(member.id, cache=False))["status"] == states.SUCCESS:
            results[member.id] = meta["result"]
        else:
            raise WrongState(
                f"The body of its chord needs the result of {member.type}[{member.id}], which the result "
                "backend does not have. It has expired, or was ignored or forgotten."
            )
    return results


def _later() -> outcomes.Ended:
    return outcomes.Ended(outcomes.not_started(current_task(), LOOK_SECONDS))


def _has_live_members(canvas_id: int, group_id: str) -> bool:
    """A large chord asks this many times, and it costs less than reading every part."""
    members = CanvasPart.objects.filter(canvas=canvas_id, chord=group_id).values("external_id")
    return any(table.objects.filter(external_id__in=members).exists() for table in (WorkerTask, FutureTask))


def _is_celery_busy(group_id: str) -> bool:
    """Whether the backend has yet to hear of an ending, or a task of Celery's polls for this chord."""
    telling = WorkerTask.objects.filter(type=tell_celery.type).values("id")
    polling = {"type": CELERYS_JOIN, "data__contains": group_id}
    due, later = (table.objects.filter(**polling).values("id") for table in (WorkerTask, FutureTask))
    return bool(telling.union(due, later))


def _results(chord: Chord, body: Any, members: Sequence[Part]) -> list[Any]:
    if unsuccessful := [member for member in members if member.state is not PartState.SUCCEEDED]:
        culprit = min(unsuccessful, key=lambda member: member.state is PartState.UNSENT)
        run = TaskRun.objects.filter(pk=culprit.run_id or 0).only("error").first()
        how = f"raised {run.error}" if run and run.error else f"is {culprit.state}"
        raise ChordError(f"Dependency {culprit.id} {how}")
    if not needs_results(body):
        return []
    results = results_of(members)
    if not chord.nested_header:
        return [*results.values()]

    def nested(result: Any) -> Any:
        return [*map(nested, result)] if isinstance(result, GroupResult) else results[str(result.id)]

    return [*nested(result_from_tuple(chord.nested_header, app))]


def _fail(chord: Chord, body: Any, error: ChordError) -> None:
    """A body's errbacks run for the first failure only."""
    if not (chord.has_failed or has_failed(body)):
        app.backend.chord_error_from_stack(body, error)
        return
    for part_id in body_ids(body):
        app.backend.store_result(part_id, error, states.FAILURE)


def has_failed(body: Any) -> bool:
    """Whether the backend says that the body, which was never sent, has failed."""
    ids = body_ids(body)
    metas = (app.backend.get_task_meta(each, cache=False) for each in {*ids[:1], *ids[-1:]})
    return any(meta["status"] in states.PROPAGATE_STATES for meta in metas)
