from typing import Any

from django.apps import AppConfig
from django.apps import apps as global_apps
from django.conf import settings
from django.db.models.signals import post_migrate


class ProjectConfig(AppConfig):
    name = "scheduler_project"

    def ready(self) -> None:
        # Permissions are made app by app, and this one comes after those that the groups need.
        post_migrate.connect(_create_groups, sender=global_apps.get_app_config("auth"))
        if (folder := settings.HOME.path / "broker").is_dir():
            from scheduler_project import old_broker

            old_broker.keep_emptying(folder)


def _create_groups(using: str, apps: Any = None, **_: Any) -> None:
    from tasks_app.operations import roles

    if apps is None or {"auth", "tasks_app"} <= {app.label for app in apps.get_app_configs()}:
        roles.create_groups(using)
