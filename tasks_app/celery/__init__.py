"""Adopting a project's own Celery tasks and django-celery-beat rows."""
