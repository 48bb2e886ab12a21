"""Tasks need no accounts. Only tokens and the members of tenants do, and exist where a project has them."""

from django.apps import apps
from django.conf import settings

NONE = "This project has no accounts. Add 'django.contrib.auth' to INSTALLED_APPS, and migrate."


def exist() -> bool:
    """Whether the app of AUTH_USER_MODEL is installed. It can be asked while models are being loaded."""
    return settings.AUTH_USER_MODEL.partition(".")[0] in {app.label for app in apps.get_app_configs()}
