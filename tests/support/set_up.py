"""What `forking` loads once for the forks that have the test run's own settings."""

import gc

import scheduler_project.setup  # noqa: F401

gc.freeze()
