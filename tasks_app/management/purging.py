"""What the three purge commands share."""

import logging
from argparse import ArgumentParser
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any

from rich.console import Console
from rich.progress import Progress

from tasks_app.engine.database import db
from tasks_app.management.base import BelfryCommand
from tasks_app.retention import Expired, PastKeep

logger = logging.getLogger("belfry")


class PurgeCommand(BelfryCommand):
    rule: Callable[[datetime], Sequence[Expired | PastKeep]]

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--dry-run", action="store_true", help="count what would go, and remove nothing")

    def handle(self, *, dry_run: bool, verbosity: int, **_: Any) -> None:
        for expired in self.rule(db.now()):
            if dry_run:
                self.stdout.write(f"Would remove {expired.label}: {expired.count:,}")
                continue
            summary = f"Removed {expired.label}: {self.remove(expired, quiet=not verbosity):,}"
            logger.info(summary)
            if verbosity:
                self.stdout.write(summary)

    def remove(self, expired: Expired | PastKeep, *, quiet: bool) -> int:
        removed = 0
        hidden = quiet or not self.stderr.isatty()
        with Progress(console=Console(stderr=True), transient=True, disable=hidden) as bar:
            line = bar.add_task(expired.label, total=expired.count)
            for count in expired.delete():
                removed += count
                bar.advance(line, count)
        return removed
