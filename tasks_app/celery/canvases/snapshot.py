"""How far a canvas has got, read from the tasks of its parts."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from tasks_app.celery.results.reports import NOTHING_STORED, TELL_CELERY
from tasks_app.engine import hooks
from tasks_app.engine.database import db
from tasks_app.engine.database.dialects import FUTURE, RUNS, TASKS
from tasks_app.exceptions import WrongState
from tasks_app.models import CanvasPart, Chord, TaskCanvas, WorkerTask
from tasks_app.models.canvases import CANVAS
from tasks_app.models.runs import FAILURES

_PARTS = CanvasPart._meta.db_table


class PartState(StrEnum):
    UNSENT = "unsent"
    SCHEDULED = "scheduled"
    WAITING = "waiting"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"
    IGNORED = "ignored"  # It raised `Ignore`, as a task does that has replaced itself.
    FORWARDED = "forwarded"


class CanvasStatus(StrEnum):
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"
    FORWARDED = "forwarded"  # A part went to the broker, so Belfry cannot tell how the canvas ends.
    STOPPED = "stopped"  # No part has failed, but some were never sent, as when a task drops its chain.


LIVE = frozenset({PartState.SCHEDULED, PartState.WAITING, PartState.RUNNING})
RETRIABLE = frozenset({PartState.FAILED, PartState.CANCELLED})


@dataclass(slots=True)
class Part:
    """One call of a canvas. `id` is Celery's, and `task_id` that of its latest task, once it has one."""

    id: str
    type: str
    follows: str | None
    chord: str | None
    position: int | None
    is_errback: bool
    state: PartState
    task_id: int | None = None
    run_id: int | None = None


class _Task(NamedTuple):
    type: str
    state: PartState
    id: int | None = None
    run_id: int | None = None
    was_absorbed: bool = False


class CanvasSnapshot:
    """A canvas as it stood at one moment."""

    def __init__(self, canvas_id: int) -> None:
        # The order of these reads matters. A worker deletes a chord's row in the transaction that stores its
        # body. If we read the tasks before that commit and the chords after it, we would see neither, and
        # take a canvas that is under way for one that has stopped. So chords are read before tasks. Likewise
        # the parts come last, since a task that we saw as ended may have added some.
        chords = CanvasPart.objects.filter(canvas=canvas_id, type=None).values("external_id")
        self._open_chords = {*Chord.objects.filter(group_id__in=chords).values_list("group_id", flat=True)}
        tasks = _latest_tasks(canvas_id)
        # What follows a call that `unique` has absorbed is sent later, by a task that belongs to no canvas.
        self._awaits_telling = False
        if any(task.was_absorbed for task in tasks.values()):
            self._awaits_telling = WorkerTask.objects.filter(type=TELL_CELERY).exists()
            tasks = _latest_tasks(canvas_id)  # It may have sent them just now.
        rows = db.query(
            f"""SELECT external_id, type, follows, chord, position, is_errback, went_to_broker
                FROM {_PARTS} WHERE canvas_id = %(canvas)s ORDER BY id""",
            canvas=canvas_id,
        )
        self.groups = {part_id for part_id, task_type, *_ in rows if task_type is None}
        self.parts: dict[str, Part] = {}
        for part_id, task_type, follows, chord, position, is_errback, went_to_broker in rows:
            if task_type is not None:
                planned = _Task(task_type, PartState.FORWARDED if went_to_broker else PartState.UNSENT)
                task, place = tasks.get(part_id, planned), (follows, chord, position, bool(is_errback))
                self.parts[part_id] = Part(part_id, task.type, *place, task.state, task.id, task.run_id)

    @classmethod
    def of(cls, canvas: TaskCanvas) -> "CanvasSnapshot":
        """It is kept with the row, since a page and each of its buttons ask."""
        if "snapshot" not in vars(canvas):
            vars(canvas)["snapshot"] = cls(canvas.pk)
        snapshot: CanvasSnapshot = vars(canvas)["snapshot"]
        return snapshot

    @cached_property
    def members(self) -> dict[str, list[Part]]:
        """The members of each chord, in the order of their results."""
        by_chord = defaultdict(list)
        for part in self.parts.values():
            if part.chord:
                by_chord[part.chord].append(part)
        return {chord: sorted(parts, key=_place) for chord, parts in by_chord.items()}

    def is_complete(self, chord: str) -> bool:
        return all(member.state is PartState.SUCCEEDED for member in self.members.get(chord, ()))

    def is_under_way(self) -> bool:
        """Whether a part is live, or about to be sent."""
        if self._awaits_telling and self.unfinished:
            return True
        is_joining = any(chord in self.members and self.is_complete(chord) for chord in self._open_chords)
        return is_joining or any(part.state in LIVE for part in self.parts.values())

    @property
    def status(self) -> CanvasStatus:
        if self.is_under_way():
            return CanvasStatus.RUNNING
        states = {part.state for part in self.parts.values() if not part.is_errback}
        for state in PartState.FAILED, PartState.CANCELLED, PartState.FORWARDED:
            if state in states:
                return CanvasStatus(state)
        return CanvasStatus.STOPPED if PartState.UNSENT in states else CanvasStatus.SUCCEEDED

    @property
    def failures(self) -> list[Part]:
        """The parts that hold the canvas up until they are retried."""
        return [part for part in self.parts.values() if part.state in RETRIABLE and not part.is_errback]

    @property
    def unfinished(self) -> list[Part]:
        """The parts that may yet run without a retry. One that was replaced has passed its id on."""
        states = LIVE | {PartState.UNSENT, PartState.IGNORED}
        return [part for part in self.parts.values() if part.state in states and not part.is_errback]

    def failure_before(self, part_id: str) -> Part | None:
        """Return a part whose failure keeps this one from being sent."""
        unvisited, seen = [part_id], {part_id}
        while unvisited:
            before = [each for each in self._before(unvisited.pop()) if each not in seen]
            seen.update(before)
            unvisited += before
        earlier = (part for part in self.failures if part.id in seen)
        return next(earlier, None) or (None if self.is_under_way() else next(iter(self.failures), None))

    def stages(self) -> list[list[Part]]:
        """The parts in the order of their turns. Those of one stage do not wait for one another."""
        depths = dict.fromkeys(self.parts, 0)
        graph = {node: self._before(node) for node in (*self.parts, *self.members)}
        with suppress(CycleError):  # Only if a caller has used one id twice.
            for node in TopologicalSorter(graph).static_order():
                earlier = max((depths[each] for each in graph.get(node, ())), default=0)
                depths[node] = earlier + (node in self.parts)
        stages = defaultdict(list)
        for part in self.parts.values():
            stages[depths[part.id]].append(part)
        return [stages[depth] for depth in sorted(stages)]

    def _before(self, node: str) -> list[str]:
        if part := self.parts.get(node):
            return [part.follows] if part.follows else []
        return [member.id for member in self.members.get(node, ())]

    def has_sent_body(self, chord: str, body_ids: Iterable[str]) -> bool:
        # A task that replaces itself with a chord gives its id to the body. It is older than the members.
        first_member = min((member.task_id or 0 for member in self.members.get(chord, ())), default=0)
        return any(
            (part.task_id or 0) > first_member
            if part.state is PartState.IGNORED
            else part.state is not PartState.UNSENT
            for part in map(self.parts.get, body_ids)
            if part
        )


def id_for(celery_id: str) -> int | None:
    """Return the latest canvas that has a call or a group with this id."""
    parts = CanvasPart.objects.filter(external_id=celery_id.replace("\0", "")).order_by("canvas_id")
    return parts.values_list("canvas_id", flat=True).last()


def _task_in_the_way(celery_id: str) -> int | None:
    if (canvas_id := id_for(celery_id)) is None:
        return None
    if failure := CanvasSnapshot(canvas_id).failure_before(celery_id):
        return failure.task_id
    raise WrongState(f"{celery_id} is a group or an unsent call of canvas {canvas_id}. Use `Canvas.of`.")


hooks.upstream_failure_finders.append(_task_in_the_way)


def _place(member: Part) -> tuple[bool, int]:
    return member.position is None, member.position or 0


def _latest_tasks(canvas_id: int) -> dict[str, _Task]:
    """One statement, so that a task on its way from one table to another is found in one of them."""
    # A caller may use an id again, and a frozen signature always does. So the tasks of other canvases do not
    # count, unless such a canvas continues this one, as when a task of Celery's own sends a chord's body.
    sequels = f"""SELECT head.canvas_id FROM {_PARTS} AS planned JOIN {_PARTS} AS head USING (external_id)
                  WHERE planned.canvas_id = %(canvas)s
                  AND planned.follows IS NOT NULL AND head.follows IS NULL"""
    own = f"""external_id IN (SELECT external_id FROM {_PARTS} WHERE canvas_id = %(canvas)s)
              AND create_time >= (SELECT created_at FROM {TaskCanvas._meta.db_table} WHERE id = %(canvas)s)
              AND (owner_id = %(canvas)s OR coalesce(owner_kind, '') <> %(kind)s
                   OR owner_id IN ({sequels}))"""
    rows = db.query(
        f"""SELECT id, external_id, type, CASE WHEN lock_token IS NULL THEN 'waiting' ELSE 'running' END,
                   CAST(NULL AS bigint), false
            FROM {TASKS} WHERE {own}
            UNION ALL SELECT id, external_id, type, 'scheduled', NULL, false FROM {FUTURE} WHERE {own}
            UNION ALL SELECT task_id, external_id, type, CASE
                WHEN status = 'succeeded' AND external_result = %(nothing)s THEN 'ignored' ELSE status END,
                id, absorbed_by IS NOT NULL
            FROM {RUNS} WHERE final AND {own}
            ORDER BY 1""",
        canvas=canvas_id,
        kind=CANVAS,
        nothing=NOTHING_STORED,
    )
    return {
        part_id: _Task(task_type, PartState.FAILED if state in FAILURES else PartState(state), task_id, *run)
        for task_id, part_id, task_type, state, *run in rows
    }
