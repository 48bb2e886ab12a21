import pytest

from tasks_app import jobs
from tasks_app.engine import inline
from tasks_app.engine.drain import Drainer


@pytest.fixture
def run_step(transactional_db):
    """Run one step as a job, in this process, and return the step's record."""

    def run(step, **definition):
        started = jobs.run(jobs.define("one step", steps=[step], **definition))
        inline.run_due(Drainer("test"))
        return started.step_runs.get()

    return run
