import pytest
from django.db.models.functions import Now

from tasks_app.core import registry
from tasks_app.models import FutureTask
from tasks_app.worker import inline
from tasks_app.workflows import steps, workflow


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


@pytest.fixture
def deploy(monkeypatch, db):
    """Define the workflow "trial" anew."""

    def deploy(function, **options):
        kept = {name: each for name, each in registry._types.items() if not name.startswith("workflow.trial")}
        monkeypatch.setattr(registry, "_types", kept)
        steps.plans.pop("trial", None)
        return workflow(name="trial", **options)(function)

    yield deploy
    steps.plans.pop("trial", None)
