"""Which chords have been repaired, for the members that end under a result backend of the project's own."""

import time

from tasks_app.celery import database
from tasks_app.models import Chord

# A member that misses a repair does no lasting harm. At worst the backend fails the body, as it would have
# done had the repair come a moment later, or sends it, which `joining` then sees.
FRESH_SECONDS = 0.1

_chords: set[str] = set()
_read_at = -FRESH_SECONDS


def is_repaired(group_id: str, *, must_know: bool) -> bool:
    global _chords, _read_at
    if must_know or time.monotonic() > _read_at + FRESH_SECONDS:
        repaired = Chord.objects.filter(repaired_at__isnull=False).values_list("group_id", flat=True)
        _chords, _read_at = database.outside_task_transaction(lambda: {*repaired.all()}), time.monotonic()
    return group_id in _chords
