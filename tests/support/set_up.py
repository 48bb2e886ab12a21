"""What `forking` loads once for the forks that have the test run's own settings."""

import gc

import scheduler_project.setup  # noqa: F401
from tasks_app.core import features

features.load()
gc.freeze()
