from typing import Any

from django.apps import AppConfig
from django.apps import apps as global_apps
from django.conf import settings
from django.db.models.signals import post_migrate

BRINGS_THE_GROUPS = ("tasks_app", "0005_history")


class ProjectConfig(AppConfig):
    name = "scheduler_project"

    def ready(self) -> None:
        # Permissions are made app by app, and this one comes after those that the groups need.
        post_migrate.connect(_create_groups, sender=global_apps.get_app_config("auth"))
        if (folder := settings.HOME.path / "broker").is_dir():
            from scheduler_project import old_broker

            old_broker.keep_emptying(folder)


def _create_groups(using: str, plan: Any = None, **_: Any) -> None:
    """Only once, so that a group stays renamed or deleted. `flush`, which leaves no group, has no plan."""
    from tasks_app.operations.accounts import roles

    applied = [(each.app_label, each.name) for each, is_backwards in plan or () if not is_backwards]
    if plan is None or BRINGS_THE_GROUPS in applied:
        roles.create_groups(using)
