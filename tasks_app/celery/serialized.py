"""What Celery's serializers write, as text in the database."""

from base64 import b64decode, b64encode
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple, Self

import msgspec
from kombu import serialization
from kombu.utils import json as celery_json

from tasks_app.core import celery_internals, codec, encryption

JSON = "application/json"
TAG = '"__type__"'  # How Celery's JSON marks a datetime, a Decimal and their like.


class Serialized(NamedTuple):
    content: str  # From `to_text`.
    content_type: str
    content_encoding: str

    @classmethod
    def of(cls, value: Any, serializer: str) -> Self:
        content_type, encoding, raw = serialization.dumps(value, serializer)
        return cls(to_text(raw), content_type, encoding)

    def load(self, app: Any) -> Any:
        """Return a new copy of the value, if the project accepts its kind of content."""
        raw = from_text(self.content)
        if self.content_type == JSON and isinstance(raw, str) and TAG not in raw and reads_as_is(app):
            with suppress(msgspec.DecodeError):  # Such as NaN, which Python alone takes for JSON.
                return codec.decode(raw)
        accepted = accepted_content(app)
        return serialization.loads(raw, self.content_type, self.content_encoding, accept=accepted)


@lru_cache(maxsize=8)
def accepted_content(app: Any) -> set[str] | None:
    return serialization.prepare_accept_content(app.conf.accept_content)


@lru_cache(maxsize=8)
def reads_as_is(app: Any) -> bool:
    """Whether the project's decoder would give back JSON without tags just as it is."""
    is_accepted = JSON in (accepted_content(app) or [JSON])
    return is_accepted and celery_internals.decoder_of(JSON) is celery_json.loads


def to_text(serialized: str | bytes) -> str:
    """Return what a serializer wrote as text that any database takes. `from_text` undoes it."""
    if isinstance(serialized, str) and serialized.isascii() and "\0" not in serialized:
        return " " + serialized
    return b64encode(serialized.encode() if isinstance(serialized, str) else serialized).decode()


def from_text(text: str) -> str | bytes:
    """It also undoes `encryption.encrypt`, whose text begins as none from `to_text` does."""
    if text.startswith("{"):
        text = encryption.decrypt(text)
    return text[1:] if text.startswith(" ") else b64decode(text)
