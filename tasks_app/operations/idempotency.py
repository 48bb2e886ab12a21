"""Acting once on a request that its sender may repeat."""

import json
from collections.abc import Callable
from hashlib import sha256

from tasks_app.engine import db
from tasks_app.exceptions import InvalidInput
from tasks_app.models import IdempotencyKey
from tasks_app.operations.access import User


class KeyReused(InvalidInput):
    """The key has come before, with another request."""


def once(user: User, key: str | None, request: object, make: Callable[[], int]) -> tuple[int, bool]:
    """Return the id of what the request made, and whether that was now. A refusal does not use up its key."""
    with db.transaction():
        if key is None:
            return make(), True
        own_key, fingerprint = _digest(f"{user.pk}\n{key}"), _digest(json.dumps(request, sort_keys=True))
        db.lock_named(own_key)
        if earlier := IdempotencyKey.objects.filter(pk=own_key).first():
            if earlier.request != fingerprint:
                raise KeyReused("This key has come before, with another request.")
            return earlier.made_id, False
        return IdempotencyKey.objects.create(
            digest=own_key, request=fingerprint, made_id=make()
        ).made_id, True


def _digest(text: str) -> str:
    return sha256(text.encode()).hexdigest()
