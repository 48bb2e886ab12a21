"""A project with Celery and nothing else. `.ci/installs` runs it too, on the plain wheel."""

from bare.celery import app

__all__ = ["app"]
