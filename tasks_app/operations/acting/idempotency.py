"""Acting once on a request that its sender may repeat.

The key commits in one transaction with what the request made. The admin's forms need `admin.once` instead: an
action on many rows commits in parts, so its form is noted before the work begins.
"""

import json
from collections.abc import Callable
from hashlib import sha256

from django.conf import settings
from django.utils.crypto import salted_hmac

from tasks_app.engine.database import db
from tasks_app.exceptions import InvalidInput
from tasks_app.models import IdempotencyKey
from tasks_app.operations.accounts.access import User


class KeyReused(InvalidInput):
    """The key has come before, with another request."""


def once(user: User, key: str | None, request: object, make: Callable[[], int]) -> tuple[int, bool]:
    """Return the id of what the request made, and whether that was now. A refusal does not use up its key."""
    with db.transaction():
        if key is None:
            return make(), True
        own_key, fingerprints = _digest(f"{user.pk}\n{key}"), _fingerprints(request)
        db.lock_named(own_key)
        if earlier := IdempotencyKey.objects.filter(pk=own_key).first():
            if earlier.request not in fingerprints:
                raise KeyReused("This key has come before, with another request.")
            return earlier.made_id, False
        return IdempotencyKey.objects.create(
            digest=own_key, request=fingerprints[0], made_id=make()
        ).made_id, True


def _fingerprints(request: object) -> list[str]:
    """The one to store, and then those that earlier secret keys and earlier releases would have stored.

    The history shows all of a request but its secrets. With a plain digest, whoever has a copy of the
    database could test guesses at those.
    """
    text, secrets = json.dumps(request, sort_keys=True), [settings.SECRET_KEY, *settings.SECRET_KEY_FALLBACKS]
    keyed = [salted_hmac("belfry.idempotency", text, each, algorithm="sha256") for each in secrets]
    return [*(each.hexdigest() for each in keyed), _digest(text)]


def _digest(text: str) -> str:
    return sha256(text.encode()).hexdigest()
