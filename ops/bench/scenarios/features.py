"""Flow control, batches, maps, undo, holidays, follow-ups, backfills, job files and logs, from Python."""

from collections.abc import Iterator

from ..figures import Figure
from ..lab import Lab
from ..sizes import without_and_with_workers


def run(lab: Lab) -> Iterator[Figure]:
    return without_and_with_workers(lab, "calls", 1_000, f"{__package__}._features")
