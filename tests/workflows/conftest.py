import pytest
from django.db.models.functions import Now

from tasks_app.models import FutureTask
from tasks_app.worker import inline


@pytest.fixture
def work(db):
    """Run what is due in this process, on every queue but `spare`. With `hurry`, later tasks are due too."""

    def run(spare=(), hurry=False):
        if hurry:
            FutureTask.objects.update(execution_time=Now())
        inline.run_due(lambda queue: queue.partition(".")[0] not in spare)

    return run


@pytest.fixture
def no_grace(settings):
    """What this code lacks is offered to other workers once, and is then given up."""
    settings.SCHEDULER_UNKNOWN_TYPE_GRACE = 1e-6
