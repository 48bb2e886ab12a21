"""Celery's calls: delay, the canvas, results, revoke and inspect."""

from collections.abc import Iterator

from ..figures import Figure
from ..lab import Lab
from ..sizes import without_and_with_workers


def run(lab: Lab) -> Iterator[Figure]:
    return without_and_with_workers(lab, "Celery calls", 1_000, f"{__package__}._celery_calls")
