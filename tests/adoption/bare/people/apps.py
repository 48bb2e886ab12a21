from django.apps import AppConfig


class PeopleConfig(AppConfig):
    name = "bare.people"
    label = "users"  # It sorts after tasks_app, so only a dependency can have it migrated first.
    default_auto_field = "django.db.models.BigAutoField"
