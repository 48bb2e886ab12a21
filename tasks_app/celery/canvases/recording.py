"""Noting a canvas as its calls are sent, whether by its caller or by the parts that have ended."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

from celery.result import GroupResult
from django.db import transaction
from msgspec.structs import replace

from tasks_app.celery.calling import ids
from tasks_app.celery.canvases.outline import Outline, Planned
from tasks_app.celery.canvases.sharing import Shared, are_equal, is_reference
from tasks_app.celery.messages import HEADER, Message, described
from tasks_app.core import codec, encryption
from tasks_app.engine.database import bulk, db
from tasks_app.engine.database.dialects import as_json
from tasks_app.engine.tasks.new_tasks import NewTask, Owner
from tasks_app.models import CanvasPart, SharedSignatures, TaskCanvas
from tasks_app.models.canvases import CANVAS

PART_ROWS = 500
_PART_COLUMNS = dict(
    zip(
        Planned._fields,
        ("text", "text", "text", "text", "integer", "boolean", "boolean", "text"),
        strict=True,
    )
)


def is_canvas(headers: Mapping[str, Any], canvas: Mapping[str, Any]) -> bool:
    """A call that has only errbacks is none."""
    return bool(canvas.get("chain") or canvas.get("chord") or canvas.get("callbacks") or headers.get("group"))


class _Packed(NamedTuple):
    group: object
    canvas: Mapping[str, Any]
    packed: codec.Object
    marks: codec.Object


class Recorder:
    """Gets the calls of one canvas that one caller or one attempt sends. It writes only what is new."""

    def __init__(self) -> None:
        self.canvas_id: int | None = None
        self.retried_at = 0.0
        self.is_sending_errbacks = False
        self.open_groups = 0  # While a group is being sent, the rows of its members are written in sets.
        self.shared = Shared()
        self._has_reserved = False  # Whether signatures are stored for members that are still to come.
        self._sender: str | None = None
        self._inline_links = 0  # Of the chain that the sender carried in its own message.
        self._last: _Packed | None = None
        self._outline = Outline()
        self._noted: set[tuple[object, ...]] = set()
        self._unsaved: dict[str, Planned] = {}

    @classmethod
    def after(cls, message: Message) -> Self:
        """For what follows a call. The message has been decoded, and its task has not yet changed it."""
        recorder = cls()
        recorder.retried_at = message.stored.retried_at
        if message.stored.canvas_id:
            recorder.canvas_id, recorder._sender = message.stored.canvas_id, str(message.headers["id"])
            recorder.shared = message.shared or recorder.shared
            carried = dict(message.carried)
            if is_reference(carried.get("chain")):  # Only its next link can be sent from here.
                carried["chain"] = (message.payload[2]["chain"] or [])[-1:]
            else:
                recorder._inline_links = len(carried.get("chain") or ())
            recorder._outline.add_call(message.headers, carried, None)
            recorder._noted = {*map(_identity, recorder._outline.parts)}
            recorder._outline.parts.clear()
        return recorder

    def add(
        self, headers: Mapping[str, Any], canvas: Mapping[str, Any], serializer: str
    ) -> tuple[Mapping[str, Any], codec.Object]:
        """Note a call. Return what its message should carry of the canvas, and fields for its `Stored`."""
        marks: codec.Object = {"retried_at": self.retried_at} if self.retried_at else {}
        # The members of a chord all carry the same, which is checked, outlined and packed for the first.
        if (last := self._last) and last.group == headers.get("group") and are_equal(last.canvas, canvas):
            self._outline.add_call(headers, last.packed, self._sender)
            self._note_outlined()
            return last.packed, last.marks
        self.shared.referred.clear()
        new = {name: self.shared.without_known(value) for name, value in canvas.items()}
        ids.check_signatures(new.values())
        if not self._takes(headers, canvas):
            return canvas, marks
        self._outline.add_call(headers, new, self._sender)
        self._note_outlined()
        packed = {
            name: value if self._is_short(name, value) else self.shared.pack(canvas[name], serializer)
            for name, value in new.items()
        }
        marks |= {"canvas_id": 0} | ({"shares": sorted(self.shared.referred)} if self.shared.referred else {})
        self._last = _Packed(headers.get("group"), canvas, packed, marks) if self.open_groups else None
        return packed, marks

    def _is_short(self, name: str, value: Any) -> bool:
        """Whether that is plain without serializing it, as for the rest of a chain that was short before."""
        return not value or is_reference(value) or (name == "chain" and len(value) < self._inline_links)

    def add_group(self, group_id: str, result: Any) -> None:
        """Note a group whose members have all been sent. Without this row, its chord cannot be repaired."""
        members = result.results if str(result.id) == group_id else [result]  # Celery unwraps a lone group.
        if any(isinstance(member, GroupResult) for member in members):
            nested = as_json(described(GroupResult(group_id, members, app=result.app).as_tuple()))
            self._unsaved[group_id] = Planned(group_id, follows=self._sender, nested_header=nested)
        else:
            self._outline.parts.append(Planned(group_id, follows=self._sender))
            self._note_outlined()

    def add_broker_call(self, headers: Mapping[str, Any], canvas: Mapping[str, Any]) -> None:
        if self._takes(headers, canvas):
            self._outline.add_call(headers, canvas, self._sender)
            call = self._outline.parts[0]._replace(is_errback=self.is_sending_errbacks, went_to_broker=True)
            self._note_outlined()
            self._unsaved[call.external_id] = call

    def must_write(self, calls: Sequence[NewTask]) -> bool:
        if self.canvas_id is None:
            return any(map(_is_part, calls))
        if self._has_reserved and not self.open_groups:
            return True
        return bool(self.shared.unsaved) or len(self._unsaved) >= (PART_ROWS if self.open_groups else 1)

    @contextmanager
    def saving(self, calls: Sequence[NewTask]) -> Iterator[list[NewTask]]:
        """Yield the calls as tasks of the canvas. What they need of it is committed with the block."""
        if not self.must_write(calls):
            yield [_owned(call, self.canvas_id) for call in calls] if self.canvas_id else [*calls]
            return
        with transaction.atomic():
            canvas_id = self.canvas_id or bulk.insert_one(TaskCanvas, {"name": calls[0].type})
            _write_signatures(canvas_id, self.shared, is_reserved=bool(self.open_groups))
            if self._has_reserved and not self.open_groups:
                SharedSignatures.objects.filter(canvas=canvas_id, is_reserved=True).update(is_reserved=False)
            _write_parts(canvas_id, [*self._unsaved.values()])
            yield [_owned(call, canvas_id) for call in calls]
        self.canvas_id = canvas_id
        self._has_reserved = bool(self.open_groups and (self._has_reserved or self.shared.unsaved))
        self._unsaved.clear()
        self.shared.unsaved.clear()

    def save(self, calls: Sequence[NewTask] = ()) -> list[NewTask]:
        """Like `saving`, for calls that are stored later."""
        with self.saving(calls) as owned:
            return owned

    def _takes(self, headers: Mapping[str, Any], canvas: Mapping[str, Any]) -> bool:
        """Celery sends even a lone call's errbacks as a group, but they begin no canvas."""
        return bool(self.canvas_id) or (is_canvas(headers, canvas) and not self.is_sending_errbacks)

    def _note_outlined(self) -> None:
        for part in self._outline.parts:
            if (identity := _identity(part)) not in self._noted:
                self._noted.add(identity)
                self._unsaved[part.external_id] = part._replace(is_errback=self.is_sending_errbacks)
        self._outline.parts.clear()


def _identity(part: Planned) -> tuple[object, ...]:
    """A part is written again if it is sent otherwise than it was planned, as after `replace`."""
    return part.external_id, part.type, part.chord, part.position


def _is_part(call: NewTask) -> bool:
    return "canvas_id" in call.headers[HEADER]


def _owned(call: NewTask, canvas_id: int) -> NewTask:
    if not _is_part(call):
        return call
    headers = {**call.headers, HEADER: {**call.headers[HEADER], "canvas_id": canvas_id}}
    return replace(call, headers=headers, owner=call.owner or Owner(CANVAS, canvas_id, None))


def _write_signatures(canvas_id: int, shared: Shared, *, is_reserved: bool) -> None:
    statement = f"""INSERT INTO {SharedSignatures._meta.db_table}
                        (canvas_id, digest, content, content_type, content_encoding, is_reserved)
                    VALUES (%(canvas)s, %(digest)s, %(content)s, %(content_type)s, %(content_encoding)s,
                            %(is_reserved)s)
                    ON CONFLICT DO NOTHING"""
    for digest, stored in sorted(shared.unsaved.items()):
        if shared.is_encrypted:
            stored = stored._replace(content=encryption.encrypt(stored.content))
        db.query(statement, canvas=canvas_id, digest=digest, is_reserved=is_reserved, **stored._asdict())


def _write_parts(canvas_id: int, parts: list[Planned]) -> None:
    if not parts:
        return
    columns = zip(_PART_COLUMNS.items(), zip(*parts, strict=True), strict=True)
    given, parameters = bulk.select_values(
        {name: (kind, [*values]) for (name, kind), values in columns}, {"canvas_id": ("bigint", canvas_id)}
    )
    table = CanvasPart._meta.db_table
    db.query(
        f"""INSERT INTO {table} ({", ".join(_PART_COLUMNS)}, canvas_id)
            SELECT * FROM ({given}) AS new WHERE true
            ON CONFLICT (external_id, canvas_id) DO UPDATE SET
                type = excluded.type,
                chord = coalesce(excluded.chord, {table}.chord),
                position = coalesce(excluded.position, {table}.position),
                went_to_broker = excluded.went_to_broker OR {table}.went_to_broker,
                nested_header = coalesce(excluded.nested_header, {table}.nested_header)""",
        **parameters,
    )
