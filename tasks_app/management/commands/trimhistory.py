from typing import Any

from tasks_app.core import registry
from tasks_app.engine.database import db
from tasks_app.engine.settling import history
from tasks_app.management.base import BelfryCommand
from tasks_app.models import TaskRun
from tasks_app.models.workflows import WORKFLOW
from tasks_app.workflows import messages


class Command(BelfryCommand):
    help = "Take the real arguments out of runs that earlier releases stored, where nothing can need them."

    def handle(self, *, verbosity: int, **_: Any) -> None:
        registry.discover()  # Only a task's code tells which of its arguments by position is a secret.
        changed = last = 0
        all_ids = TaskRun.objects.order_by("id").values_list("id", flat=True)
        while ids := list(all_ids.filter(id__gt=last)[: history.READ_ROWS]):
            spent = history.trimmable_runs().filter(id__range=(ids[0], ids[-1])).values_list("id", flat=True)
            with db.transaction():
                changed += history.trim([*spent.filter(owner_kind=WORKFLOW)], messages.without_map)
                changed += history.trim([*spent.exclude(owner_kind=WORKFLOW)])
            last = ids[-1]
        if verbosity:
            self.stdout.write(f"Trimmed task runs: {changed:,}")
