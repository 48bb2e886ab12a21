"""Belfry's pages in Django's admin. `catalogue` lists them, and `base` is what they share."""

from importlib import import_module

from django.apps import apps
from django.contrib import admin

from tasks_app.admin.catalogue import CLASSES
from tasks_app.admin.lazy import LazyPages


def guard_periodic_pages() -> None:
    """Combine the pages of django-celery-beat, or those that the project has put there, with `periodic`."""
    if not apps.is_installed("django_celery_beat"):
        return
    import_module("django_celery_beat.admin")
    for model in filter(admin.site.is_registered, apps.get_app_config("django_celery_beat").get_models()):
        if not issubclass(theirs := type(admin.site.get_model_admin(model)), LazyPages):
            admin.site.unregister(model)
            admin.site.register(model, LazyPages, ours="periodic:PeriodicPages", theirs=theirs)  # type: ignore[arg-type]


for _model, _name in CLASSES.items():
    admin.site.register(_model, LazyPages, ours=_name)  # type: ignore[arg-type]
guard_periodic_pages()
