"""The parts of `manage.py up`, which runs all of Belfry on one machine."""
