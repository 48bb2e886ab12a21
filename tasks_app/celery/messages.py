"""A Celery message as a task stores it: its arguments by name as the data, and the rest as a header."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Self
from uuid import NAMESPACE_OID, uuid5

import msgspec
from celery.app.task import Context
from celery.utils.saferepr import saferepr
from kombu import serialization
from kombu.utils import json as celery_json

from tasks_app.celery.canvases.sharing import Shared
from tasks_app.celery.routes import belfry_priority, celery_queue
from tasks_app.celery.serialized import JSON, TAG, accepted_content, from_text, reads_as_is, to_text
from tasks_app.core import celery_internals, codec, encryption, registry
from tasks_app.core.masking import SHOWN_HEADER
from tasks_app.core.options import TaskOptions
from tasks_app.engine.database import db_errors
from tasks_app.engine.database.dialects import as_json
from tasks_app.engine.tasks.claimed import ClaimedTask
from tasks_app.exceptions import InvalidInput
from tasks_app.models import FutureTask, TaskRun, WorkerTask

HEADER = "celery"
FORMAT_1_KEY = "__celery__"  # Where release 0.1 kept positional arguments and headers, among the data.
# Any other serializer may be there to keep the arguments from view, as by encrypting them.
OPEN_FORMATS = {JSON, "application/x-python-serialize", "application/x-msgpack", "application/x-yaml"}
OPEN_SERIALIZERS = {"json", "pickle", "msgpack", "yaml"}
NO_REPRS = {"argsrepr": "(...)", "kwargsrepr": "{...}"}
ENCRYPTED_REPRS = dict.fromkeys(NO_REPRS, encryption.PLACEHOLDER)
SHOWN_LENGTH = 1024

_USUAL_HEADERS: codec.Object = {
    **dict.fromkeys(("shadow", "eta", "expires", "group", "group_index", "parent_id", "stamped_headers")),
    "lang": "py",
    "retries": 0,
    "timelimit": [None, None],
    "ignore_result": False,
    "replaced_task_nesting": 0,
    "argsrepr": "()",
    "kwargsrepr": "{}",
    "stamps": {},
}
_NO_CANVAS = dict.fromkeys(("callbacks", "errbacks", "chain", "chord"))
_SCALARS = frozenset({str, int, bool, type(None)})

Body = tuple[list[Any], codec.Object, codec.Object]  # The arguments by position and by name, and the canvas.


class Stored(msgspec.Struct, omit_defaults=True):
    """The header. It leaves out whatever is usual."""

    headers: codec.Object = {}
    properties: codec.Object = {}
    places: codec.Object = {}  # From `TaskType.split_call`.
    canvas: codec.Object = {}
    # A body that is not plain JSON, from `to_text`. The task's data then only describes it.
    body: str | None = None
    content_type: str = JSON
    content_encoding: str = "utf-8"
    links_sent: bool = False
    canvas_id: int | None = None  # It is 0 until a new canvas has its row.
    shares: list[str] = []  # The digests that the canvas refers to, which `sharing` resolves.
    refusal: str | None = None  # Why the call must fail without starting.
    retried_at: float = 0  # When somebody last retried it by hand, which lifts earlier revocations.


class _Headers(msgspec.Struct):
    celery: Stored | None = None
    sentry: Any = None


_decode_headers = msgspec.json.Decoder(_Headers).decode


def stored_places(headers: str | None) -> codec.Object | None:
    """The header for `TaskType.join_call`, or None if the task's data only describes its call."""
    stored = (_decode_headers(headers).celery if headers else None) or Stored()
    return _decrypted(stored).places if stored.body is None else None


def encrypted_header(header: codec.Object) -> codec.Object:
    """Return a header from `pack` with all that holds arguments encrypted, each part in its own place."""
    changed: codec.Object = {}
    if "canvas" in header:
        changed["canvas"] = encryption.encrypt_value(header["canvas"])
    if "args" in header["places"]:  # They do not fit the task, so its data cannot have them by name.
        changed["places"] = encryption.encrypt_value(header["places"])
    if "body" in header:
        changed["body"] = encryption.encrypt(header["body"])
    return header | changed


def _decrypted(stored: Stored) -> Stored:
    """`from_text` sees to the body."""
    stored.canvas, stored.places = map(encryption.decrypt_value, (stored.canvas, stored.places))
    return stored


def canvas_id_in(headers: object) -> int | None:
    """Return the canvas of the task that has these headers. Its owner may be something else."""
    match headers:
        case {"celery": {"canvas_id": int(canvas_id)}}:
            return canvas_id
    return None


class _Row(NamedTuple):
    """Of a task's row or a run, what a claimed task has and a message needs."""

    id: int
    type: str
    data: str
    attempt: int
    crashes: int
    stored_headers: str | None
    external_id: str | None
    options: TaskOptions


def hides_arguments(serializer: str) -> bool:
    """Whether the serializer is the project's own. That may also have taken the name of one of Celery's."""
    content_type = celery_internals.content_type_of(serializer)
    return serializer not in OPEN_SERIALIZERS or content_type not in OPEN_FORMATS


def pack(
    task_type: registry.TaskType,
    body: Sequence[Any],
    headers: Mapping[str, Any],
    properties: Mapping[str, Any],
    serializer: str,
    hidden: Mapping[str, str],
) -> tuple[str, codec.Object]:
    """Return a task's data and headers. `hidden` has the caller's own `argsrepr` or `kwargsrepr`."""
    content_type, encoding, raw = serialization.dumps(body, serializer)
    task_id = str(headers["id"])  # An id of another type, such as a UUID, stays among the headers as it is.
    usual = {**_USUAL_HEADERS, "task": task_type.name, "id": task_id, "root_id": task_id}
    own_headers = {k: v for k, v in headers.items() if k not in usual or usual[k] != v}
    own_properties = {k: v for k, v in properties.items() if v is not None}
    if own_properties.get("correlation_id") == task_id:
        del own_properties["correlation_id"]
    header: codec.Object = {"headers": own_headers, "properties": own_properties}
    if not _SCALARS.issuperset(map(type, (*own_headers.values(), *own_properties.values()))):
        header = _as_plain(header)
    if plain := _plain_body(content_type, raw):
        args, kwargs, canvas = plain
        if canvas != _NO_CANVAS:
            header["canvas"] = canvas
    else:
        args, kwargs = ((), {}) if hides_arguments(serializer) else body[:2]
        args, kwargs = [*map(described, args)], {name: described(value) for name, value in kwargs.items()}
        header |= {"body": to_text(raw), "content_type": content_type, "content_encoding": encoding}
    data, header["places"] = task_type.split_call(args, kwargs)
    if not hidden:
        return codec.encode(data), {HEADER: header}
    by_position = {"args": hidden["argsrepr"]} if "argsrepr" in hidden else task_type.split_call(args, {})[0]
    by_name = {"kwargs": hidden["kwargsrepr"]} if "kwargsrepr" in hidden else kwargs
    return codec.encode(data), {HEADER: header, SHOWN_HEADER: by_position | by_name}


class Message(msgspec.Struct):
    """A stored call, with the attributes of a message that kombu has received."""

    headers: codec.Object
    properties: codec.Object
    delivery_info: codec.Object
    content: str | bytes | Body  # Serialized, or as plain JSON values.
    content_type: str = JSON
    content_encoding: str = "utf-8"
    was_published: bool = True  # Or else enqueued through Belfry's own interface.
    stored: Stored = msgspec.field(default_factory=Stored)
    has_tags: bool = True
    is_encrypted: bool = False
    # These are set by `decode`.
    payload: Any = None
    carried: codec.Object = {}  # The canvas as it is stored, with its references.
    shared: Shared | None = None

    @classmethod
    def of(cls, task: ClaimedTask | _Row, task_type: registry.TaskType | None, data: codec.Object) -> Self:
        stored = _decode_headers(task.stored_headers).celery if task.stored_headers else None
        was_published = stored is not None
        has_tags = TAG in task.data or TAG in str(task.stored_headers)
        if task.options.encrypt:
            stored, has_tags = stored and _decrypted(stored), True
        if stored is None:
            stored = _made_up(task, data)
        elif has_tags:
            stored.headers, stored.properties = (
                codec.untagged(stored.headers),
                codec.untagged(stored.properties),
            )
        task_id = task.external_id or str(uuid5(NAMESPACE_OID, f"{task.type}#{task.id}"))
        headers = {**_USUAL_HEADERS, "stamps": {}, "task": task.type, "id": task_id, "root_id": task_id}
        headers.update(stored.headers)
        delivery_info = {
            "exchange": "",
            "routing_key": celery_queue(task.options.queue),
            "priority": stored.properties.get("priority", 0),
            "redelivered": bool(task.crashes) or task.attempt > headers["retries"] + 1,
        }
        call = task_type.join_call(data, stored.places) if task_type else ([], data)
        content = (*call, stored.canvas or {**_NO_CANVAS}) if stored.body is None else from_text(stored.body)
        properties = {"correlation_id": task_id, "reply_to": "", **stored.properties}
        kind = stored.content_type, stored.content_encoding
        message = cls(headers, properties, delivery_info, content, *kind, was_published, stored, has_tags)
        message.is_encrypted = bool(task.options.encrypt)
        return message

    @property
    def body(self) -> str | bytes:
        return as_json(self.content) if isinstance(self.content, tuple) else self.content

    @classmethod
    def of_row(cls, row: WorkerTask | FutureTask | TaskRun) -> Self:
        task_id, headers = row.task_id if isinstance(row, TaskRun) else row.pk, as_json(row.headers or {})
        task = _Row(
            task_id,
            row.type,
            as_json(row.data),
            row.attempt,
            0,
            headers,
            row.external_id,
            TaskOptions.from_json(as_json(row.options)),
        )
        return cls.of(task, registry.lookup(row.type), dict(row.decrypted().data))

    def whole_body(self, app: Any) -> str | bytes:
        """Return the body with all of its canvas, for a worker that does not read the database."""
        if not self.stored.shares:
            return self.body
        self.decode(app)
        serializer = celery_internals.serializer_of(self.content_type)
        body: str | bytes = serialization.dumps(self.payload, serializer)[2]
        return body

    def decode(self, app: Any, *, with_canvas: bool = True) -> None:
        """Read the body, if the project accepts its kind of content."""
        if self.was_published and isinstance(self.content, tuple) and not self.has_tags and reads_as_is(app):
            body = self.content
        elif self.was_published:
            body = serialization.loads(
                self.body, self.content_type, self.content_encoding, accept=accepted_content(app)
            )
        else:
            body = celery_json.loads(self.body)
            self.headers |= {
                "argsrepr": saferepr(tuple(body[0]), SHOWN_LENGTH),
                "kwargsrepr": saferepr(body[1], SHOWN_LENGTH),
            }
            if self.is_encrypted:
                self.headers |= ENCRYPTED_REPRS
        args, kwargs, self.carried = body
        canvas = self.carried
        if with_canvas and self.stored.shares and self.stored.canvas_id:
            self.shared = Shared()
            # A run that was trimmed has no canvas, but the body of its chord may share what it shared.
            is_trimmed = not self.stored.canvas and self.stored.body is None
            also = self.stored.shares if is_trimmed else ()
            canvas = self.shared.resolve(canvas, self.stored.canvas_id, app, also)
        if self.stored.links_sent:
            canvas = canvas | {"callbacks": None, "chain": None}
        self.payload = args, kwargs, canvas

    def decode_if_possible(self, app: Any) -> None:
        """For a call that is over. If it cannot be read, that is why it failed."""
        try:
            self.decode(app)
        except Exception as error:
            if db_errors.is_transient(error):
                raise
            self.payload, self.carried = ((), {}, {}), {}

    def request(self, hostname: str) -> codec.Object:
        """Return what a worker gives the tracer, for a message that has been decoded."""
        return {
            **self.headers,
            **self.payload[2],
            "properties": self.properties,
            "reply_to": self.properties["reply_to"],
            "correlation_id": self.properties["correlation_id"],
            "delivery_info": self.delivery_info,
            "hostname": hostname,
            "is_eager": False,
        }

    def take_call_of(self, other: "Message") -> None:
        """Take its arguments and the headers that its caller added, but keep the id and the canvas."""
        self.payload = *other.payload[:2], self.payload[2]
        own = {key: value for key, value in self.headers.items() if hasattr(Context, key)}
        self.headers = {key: value for key, value in other.headers.items() if not hasattr(Context, key)} | own


def _made_up(task: ClaimedTask | _Row, data: codec.Object) -> Stored:
    """For a call that Celery never saw, as from `Task.named` or a job's step."""
    options, released = task.options, data.pop(FORMAT_1_KEY, {})
    headers = {"retries": task.attempt - 1, "timelimit": [options.timeout, None], "ignore_result": None}
    priority = {"priority": belfry_priority(options.priority)} if options.priority else {}
    if task.stored_headers and (trace := _decode_headers(task.stored_headers).sentry):
        headers["headers"] = trace  # Where Sentry's integration for Celery looks.
    places = {"args": released["args"]} if released else {}
    return Stored(headers | released.get("headers", {}), priority, places)


def _plain_body(content_type: str, raw: str | bytes) -> Any:
    if content_type == JSON:
        with suppress(msgspec.DecodeError, UnicodeError):  # Such as NaN, which Python alone takes for JSON.
            return codec.decode(raw)
    return None


def _as_plain(value: Any) -> Any:
    try:
        return codec.decode(celery_json.dumps(value))
    except (TypeError, ValueError, RecursionError, msgspec.DecodeError) as error:
        raise InvalidInput(str(error)) from None


def tagged(data: Mapping[str, Any]) -> codec.Object:
    """Return arguments as plain JSON values, with Celery's tags on a datetime, a Decimal or a UUID."""
    plain = {}
    for name, value in data.items():
        try:
            plain[name] = _as_plain(value)
        except InvalidInput as error:
            raise InvalidInput(f"Celery cannot serialize the argument {name!r}: {error}.") from None
    return plain


def described(value: Any) -> Any:
    """Return any value as JSON that can be stored: Celery's or, failing that, the beginning of its `repr`."""
    if value is None:
        return None
    with suppress(InvalidInput):
        codec.encode(plain := _as_plain(value))
        return plain
    return codec.storable(short_repr(value))


def described_result(result: Any, *, is_ignored: bool) -> Any:
    """Like `described`, but a `repr` is marked, or it could pass for the result itself.

    A task with `ignore_result` may return any object. That must not fail whoever only waits for its end.
    """
    if result is None:
        return None
    try:
        plain = _as_plain(result)
    except InvalidInput:
        if is_ignored:
            return None
    else:
        with suppress(InvalidInput):
            codec.encode(plain)
            return plain
    return {codec.REPR_KEY: codec.storable(short_repr(result))}


def short_repr(value: object) -> str:
    return saferepr(value, SHOWN_LENGTH)[: 2 * SHOWN_LENGTH]
