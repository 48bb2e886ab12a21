"""What an attempt leaves in its run for the result backend."""

from typing import Any

import msgspec

from tasks_app.core import celery_internals

NOTHING_STORED = "{}"
TELL_CELERY = "belfry.tell_celery"  # The task for the endings that no attempt has seen.


class Report(msgspec.Struct, omit_defaults=True):
    """What an attempt gave the `belfry` result backend. It is stored with the run, as its external result."""

    state: str | None = None
    meta: str | None = None  # As the result serializer wrote it.
    is_result: bool = False  # Or else the result is ignored, and only a chord gets it.
    chord: str | None = None
    position: int | None = None
    is_unsent: bool = False  # It is for the project's own backend, which was down.


def is_belfry_backend(backend: Any) -> bool:
    return isinstance(backend, celery_internals.ResultStore)
