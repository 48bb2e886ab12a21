"""A new Django project with django-celery-beat."""

from . import celery_settings

SECRET_KEY = celery_settings.SECRET_KEY
DATABASES = celery_settings.DATABASES
INSTALLED_APPS = [*celery_settings.INSTALLED_APPS, "django_celery_beat"]
TIME_ZONE = "UTC"
