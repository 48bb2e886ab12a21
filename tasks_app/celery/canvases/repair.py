"""Letting the rest of a canvas go on when a part that failed is retried.

A link needs little for that, since it carries what follows it. The chords that wait for it need more: the
result backend has counted its failure, so `joining` takes them over.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from tasks_app.celery import durability
from tasks_app.celery.calling.collecting import context_in
from tasks_app.celery.canvases import joining
from tasks_app.celery.canvases.outline import Outline, Signature
from tasks_app.celery.canvases.snapshot import CanvasSnapshot, PartState
from tasks_app.celery.messages import Message
from tasks_app.celery.results import chords
from tasks_app.celery.routes import app, served_queue
from tasks_app.celery.tasks import CeleryTaskType
from tasks_app.core import registry
from tasks_app.engine.database import db, db_errors
from tasks_app.engine.enqueueing.enqueue import enqueue_all
from tasks_app.engine.tasks.new_tasks import Owner
from tasks_app.exceptions import BelfryError, WrongState
from tasks_app.models import CanvasPart, Chord, FutureTask, TaskRun, Worker, WorkerTask
from tasks_app.models.canvases import CANVAS
from tasks_app.models.tasks import ENCRYPTED

NOT_ON_RECORD = (
    "Its chord cannot go on, because not all its members are on record. It was sent before Belfry kept "
    "canvases, or in part through the broker, or its history has been purged. Send it again."
)


class _Followers(Outline):
    """What follows a retried call, with the calls of it that will not be stored."""

    def __init__(self) -> None:
        super().__init__()
        self._for_broker: dict[str | None, str] = {}

    def add(self, signature: Signature, follows: str | None, member_of: str | None = None) -> str | None:
        last = super().add(signature, follows, member_of)
        if not signature.get("subtask_type"):
            known, options = registry.lookup(signature["task"]), signature.get("options") or {}
            task = known.task if isinstance(known, CeleryTaskType) else None
            if not (task and durability.is_durable(task, options.get("durable"))):
                self._for_broker[options.get("task_id")] = signature["task"]
        return last

    def awaited_broker_call(self) -> str | None:
        """Return the type of a call for the broker that one of the retried call's chords waits for."""
        before: dict[str | None, list[str | None]] = defaultdict(list)
        for part in self.parts:
            before[part.external_id].append(part.follows)
            before[part.chord].append(part.external_id)
        unvisited: list[str | None] = [*self.bodies]
        while unvisited:
            if (node := unvisited.pop()) is None:
                continue
            if node in self._for_broker:
                return self._for_broker[node]
            unvisited += before.pop(node, ())
        return None


class Repair:
    """For the parts of one canvas that are retried together. Without an id, it is one that has no record."""

    def __init__(self, canvas_id: int | None) -> None:
        self._canvas_id = canvas_id
        self._snapshot = CanvasSnapshot(canvas_id) if canvas_id else None
        self._later_ids: set[str] = set()
        self._waiting_chords: dict[str, tuple[Any, TaskRun]] = {}
        # Thousands of members may have the same canvas after them, so these are worked out once.
        self._admitted: set[object] = set()
        self._objections: dict[str, str | None] = {}

    def admit(self, run: TaskRun) -> None:
        """Raise WrongState if the canvas could not finish after a retry of this run."""
        try:
            self._admit(run)
        except Exception as error:  # The project's serializer and its result backend have a say.
            if isinstance(error, BelfryError) or db_errors.is_transient(error):
                raise
            raise WrongState(f"What follows this call cannot be read: {error!r}.") from error

    def carry_out(self, retried_at: float) -> set[str]:
        """Take over the chords. Return the ids to which the backend has passed the failures on."""
        if not (self._canvas_id and self._snapshot):
            return self._later_ids
        for group_id, (body, run) in sorted(self._waiting_chords.items()):
            if not self._snapshot.has_sent_body(group_id, joining.body_ids(body)):
                _take_over(self._canvas_id, group_id, app.signature(body), run, retried_at)
        without_ending = PartState.UNSENT, PartState.IGNORED
        return self._later_ids & {p.id for p in self._snapshot.parts.values() if p.state in without_ending}

    def _admit(self, run: TaskRun) -> None:
        message = Message.of_row(run)
        message.decode(app, with_canvas=False)
        if (followers := (message.headers["group"], repr(message.carried))) in self._admitted:
            return
        message.decode(app)
        outline = _Followers()
        outline.add_call(message.headers, message.payload[2], None)
        for group_id, body in outline.bodies.items():
            if group_id not in self._objections:
                self._objections[group_id] = self._objection(group_id, body)
            if objection := self._objections[group_id]:
                raise WrongState(objection)
        # A process that lacks the project's tasks cannot tell which of them are stored.
        if registry.lookup(run.type) and (task_type := outline.awaited_broker_call()):
            raise WrongState(
                f"Its chord cannot go on, because {task_type} would go to the broker, "
                "so Belfry could not tell how that ends."
            )
        self._admitted.add(followers)
        self._later_ids.update(part.external_id for part in outline.parts if part.type)
        self._waiting_chords |= {group_id: (body, run) for group_id, body in outline.bodies.items()}

    def _objection(self, group_id: str, body: Mapping[str, Any]) -> str | None:
        snapshot = self._snapshot
        if snapshot is None or group_id not in snapshot.groups:
            return NOT_ON_RECORD
        if snapshot.has_sent_body(group_id, joining.body_ids(body)):
            return None
        for part in snapshot.parts.values():
            if part.state is PartState.FORWARDED and not part.is_errback:
                return (
                    f"Its chord cannot go on, because {part.type}[{part.id}] went to the broker, "
                    "so Belfry cannot tell how that ended."
                )
            if part.state is PartState.UNSENT and part.follows is None:
                return NOT_ON_RECORD
        try:
            if joining.needs_results(body):
                members = snapshot.members.get(group_id, ())
                joining.results_of([member for member in members if member.state is PartState.SUCCEEDED])
        except WrongState as refusal:
            return str(refusal)
        return None


def _take_over(canvas_id: int, group_id: str, body: Any, run: TaskRun, retried_at: float) -> None:
    parts = CanvasPart.objects.filter(canvas=canvas_id).values("external_id")
    is_encrypted = any(
        table.objects.filter(ENCRYPTED, external_id__in=parts).exists()
        for table in (WorkerTask, FutureTask, TaskRun)
    )
    chord = chords.new_chord(app, group_id, body, is_encrypted=is_encrypted)
    nested = CanvasPart.objects.get(canvas=canvas_id, external_id=group_id).nested_header
    table = Chord._meta.db_table
    db.query(
        f"""INSERT INTO {table} (group_id, body, content_type, content_encoding, queue, nested_header,
                                 repaired_at, has_failed)
            VALUES (%(id)s, %(body)s, %(type)s, %(encoding)s, %(queue)s, %(nested)s, %(now)s, %(has_failed)s)
            ON CONFLICT (group_id) DO UPDATE
            SET repaired_at = excluded.repaired_at, has_failed = excluded.has_failed OR {table}.has_failed""",
        id=group_id,
        body=chord.body,
        type=chord.content_type,
        encoding=chord.content_encoding,
        queue=chord.queue,
        nested=nested,
        now=retried_at,
        has_failed=joining.has_failed(body),
    )
    queue = served_queue(chord.queue, list(Worker.objects.alive()))
    arguments = {"canvas_id": canvas_id, "group_id": group_id, "repaired_at": retried_at}
    join = joining.join_chord.using(queue=queue, run_after=joining.LOOK_SECONDS, encrypt=is_encrypted or None)
    call = join.call_for(arguments)
    owner, context = Owner(CANVAS, canvas_id, None), context_in(run.headers)
    enqueue_all([replace(call, owner=owner, headers=context, has_met_middleware=True)])
