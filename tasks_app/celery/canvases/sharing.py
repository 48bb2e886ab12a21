"""Storing once what Celery puts into many messages: the rest of a chain, a chord's body, and callbacks.

A message then has a reference in its place. Celery keeps a chain in reverse order and takes links from the
end, so every later link refers to the same list, and only says how much of it is left.
"""

from collections.abc import Callable, Iterable, Mapping
from hashlib import blake2b
from typing import Any

from tasks_app.celery import database
from tasks_app.celery.serialized import JSON, Serialized
from tasks_app.celery.signatures import FOLLOWER_OPTIONS, MEMBER_ARGUMENTS
from tasks_app.core import codec
from tasks_app.engine.database import db
from tasks_app.exceptions import WrongState
from tasks_app.models import SharedSignatures

# Anything shorter stays in its message, which spares a short chain a query for each link.
LONGEST_INLINE = 2000
MOST_REMEMBERED = 16
REFERENCE = "__shared__"


def is_reference(value: object) -> bool:
    return isinstance(value, dict) and REFERENCE in value


class Shared:
    """The shared signatures of one canvas, as far as one attempt or one caller has met them."""

    def __init__(self) -> None:
        self.unsaved: dict[str, Serialized] = {}
        self.referred: set[str] = set()
        self.may_add = True
        self.is_encrypted = False  # Set once an encrypted call has been sent with them.
        self._read: dict[str, Serialized] = {}
        self._added: set[str] = set()
        self._values: dict[str, Any] = {}  # By digest, those that were last used at the end.
        self._read_again: Callable[[], None] | None = None

    def resolve(
        self, canvas: Mapping[str, Any], canvas_id: int, app: Any, also: Iterable[str] = ()
    ) -> codec.Object:
        """Return what a message carries, with its references replaced by what they stand for.

        What is sent next may refer to those, and to the digests in `also`.
        """

        def whole(value: Any) -> Any:
            if not is_reference(value):
                return _map_followers(value, whole)
            found = load(value[REFERENCE])
            return found[: value["count"]] if "count" in value else found

        def load(digest: str) -> Any:
            if digest not in self._read:
                self._read[digest] = database.outside_task_transaction(lambda: _fetch(canvas_id, digest))
            stored = self._read[digest]
            is_readable = stored.content_type == JSON and stored.content.startswith(" ")
            is_flat = is_readable and REFERENCE not in stored.content
            return stored.load(app) if is_flat else _map_followers(stored.load(app), whole)

        for digest in also:
            load(digest)
        # The task may change the copy that it gets, so what it sends is compared with another.
        self._read_again = lambda: self._values.update({digest: load(digest) for digest in [*self._read]})
        return {name: whole(value) for name, value in canvas.items()}

    def without_known(self, value: Any) -> Any:
        """Return the value with a reference in the place of all that has been shared already."""
        if not (self._values or self._read_again):
            return value
        return value and (self._known(value) or _map_followers(value, self.without_known))

    def _known(self, value: Any) -> codec.Object | None:
        if read_again := self._read_again:
            self._read_again = None
            read_again()
        for digest, other in reversed(self._values.items()):
            if _is_start_of(value, other):
                self._values[digest] = self._values.pop(digest)
                return self._reference(digest, value)
        return None

    def pack(self, value: Any, serializer: str) -> Any:
        """Return what a message should carry in the place of a signature or of a list of them."""
        packed = _map_followers(value, lambda inner: self._known(inner) or self.pack(inner, serializer))
        stored = Serialized.of(packed, serializer)
        if len(stored.content) <= LONGEST_INLINE or not self.may_add:
            return packed
        digest = blake2b(stored.content.encode(), digest_size=16).hexdigest()
        if digest not in self._added and digest not in self._read:
            self._added.add(digest)
            self.unsaved[digest] = stored
        self._values[digest] = value
        if len(self._values) > MOST_REMEMBERED:
            del self._values[next(iter(self._values))]
        return self._reference(digest, value)

    def _reference(self, digest: str, value: Any) -> codec.Object:
        self.referred.add(digest)
        return {REFERENCE: digest} if isinstance(value, dict) else {REFERENCE: digest, "count": len(value)}


def _is_start_of(value: Any, other: Any) -> bool:
    if isinstance(value, dict) or isinstance(other, dict):
        return are_equal(value, other)
    return are_equal([*value], [*other[: len(value)]])


def are_equal(value: object, other: object) -> bool:
    try:
        return bool(value == other)
    except Exception:  # An argument of any class may be compared here, and an array refuses that.
        return False


def _map_followers(value: Any, change: Callable[[Any], Any]) -> Any:
    """Return a copy of a signature, or of a list of them, with `change` applied to what follows each."""
    if isinstance(value, list | tuple):
        return [_map_followers(each, change) for each in value]
    if not isinstance(value, dict):
        return value
    if not FOLLOWER_OPTIONS.isdisjoint(options := value.get("options") or {}):
        followers = {
            name: change(options[name]) for name in options if name in FOLLOWER_OPTIONS and options[name]
        }
        value = {**value, "options": {**options, **followers}}
    if value.get("subtask_type") in ("chain", "group", "chord"):
        kwargs = value["kwargs"]
        members = {name: _map_followers(kwargs[name], change) for name in MEMBER_ARGUMENTS if name in kwargs}
        value = {**value, "kwargs": {**kwargs, **members}}
    return value


def _fetch(canvas_id: int, digest: str) -> Serialized:
    statement = f"""SELECT content, content_type, content_encoding FROM {SharedSignatures._meta.db_table}
                    WHERE canvas_id = %(canvas)s AND digest = %(digest)s"""
    if not (rows := db.query(statement, canvas=canvas_id, digest=digest)):
        raise WrongState(f"What follows this call in canvas {canvas_id} is no longer stored.")
    return Serialized(*rows[0])
