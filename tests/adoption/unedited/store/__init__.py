"""A project whose tests were written before it had Belfry."""

from store.celery import app

__all__ = ["app"]
