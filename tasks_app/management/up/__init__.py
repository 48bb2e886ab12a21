"""The parts of `manage.py up`, which runs a project's services while you develop."""
