"""Removing a canvas's shared signatures, and so its last real arguments, once no part can read them."""

from tasks_app.celery.results.reports import TELL_CELERY
from tasks_app.engine import duties
from tasks_app.engine.database import db
from tasks_app.engine.database.dialects import FUTURE, RUNS, TASKS
from tasks_app.models import CanvasPart, Chord, SharedSignatures

SWEEP_SECONDS = 60.0
SWEEP_CANVASES = 100
_SIGNATURES = SharedSignatures._meta.db_table


@duties.every(SWEEP_SECONDS, if_any=[SharedSignatures.objects.all()])
def remove_spent() -> None:
    last = 0
    canvases = SharedSignatures.objects.order_by("canvas_id").values_list("canvas_id", flat=True).distinct()
    while ids := list(canvases.filter(canvas_id__gt=last)[:SWEEP_CANVASES]):
        db.query(_removing(ids))
        last = ids[-1]


def _removing(canvas_ids: list[int]) -> str:
    """One statement, so that it sees either a part that is ending or the next, which that ending stores.

    A caller that is still sending a group has no task to show for that: its first members may be over
    before it stores the next, which refer to the same signatures. So it reserves them until it is done.
    """
    of_parts = f"{CanvasPart._meta.db_table} AS part WHERE part.canvas_id = canvas.id AND EXISTS"
    readers = [
        f"{TASKS} WHERE external_id = part.external_id",
        f"{FUTURE} WHERE external_id = part.external_id",
        f"{Chord._meta.db_table} WHERE group_id = part.external_id",
        f"""{RUNS} WHERE external_id = part.external_id AND final AND retried_as IS NULL
            AND status NOT IN ('succeeded', 'forwarded')""",
    ]
    needs = [
        f"{_SIGNATURES} WHERE canvas_id = canvas.id AND is_reserved",
        # That task sends what follows an absorbed call, and belongs to no canvas.
        *(f"{table} WHERE type = '{TELL_CELERY}'" for table in (TASKS, FUTURE)),
        *(f"{of_parts} (SELECT 1 FROM {reader})" for reader in readers),
    ]
    canvases = db.dialect().number_rows("id", [[each] for each in canvas_ids])
    return f"""DELETE FROM {_SIGNATURES} WHERE canvas_id IN (
                   SELECT id FROM (SELECT id FROM {canvases}) AS canvas
                   WHERE {" AND ".join(f"NOT EXISTS (SELECT 1 FROM {need})" for need in needs)})"""
