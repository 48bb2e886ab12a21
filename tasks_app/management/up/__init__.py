"""The parts of `manage.py up`, which runs a project's worker and beat as one service."""
