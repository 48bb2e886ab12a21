"""django-celery-beat's `PeriodicTask` rows under Belfry's scheduler.

Each row has a bookmark. `timing` says when a row is due, `firing` turns that into the task that `calls`
describes, and `bookmarks` notices the rows that have changed.
"""

from importlib import import_module

from django.apps import apps

# Without the app its models cannot be imported, and a system check says what to do.
if apps.is_installed("django_celery_beat"):
    import_module(f"{__name__}.firing")
    import_module(f"{__name__}.declared")
