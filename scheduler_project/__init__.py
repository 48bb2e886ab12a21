"""Belfry on its own: a Django project around `tasks_app`, configured from the environment."""

from scheduler_project.celery import app as celery_app

__all__ = ["celery_app"]
