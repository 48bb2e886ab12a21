"""A project that had Django and Celery before it had Belfry."""

from host.celery import app

__all__ = ["app"]
