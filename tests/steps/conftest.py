import pytest

from tasks_app import jobs
from tasks_app.worker import inline


@pytest.fixture
def run_step(transactional_db):
    """Run one step as a job, in this process, and return the step's record."""

    def run(step, **definition):
        started = jobs.run(jobs.define("one step", steps=[step], **definition))
        inline.run_due()
        return started.step_runs.get()

    return run
