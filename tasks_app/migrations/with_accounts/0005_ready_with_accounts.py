from typing import Any

from django.db import connections, migrations
from django.db.migrations.executor import MigrationExecutor
from django.db.migrations.recorder import MigrationRecorder
from django.db.models.signals import post_migrate
from django.dispatch import receiver

LINK = ("tasks_app", "0005_link_accounts")
READY = ("tasks_app", "0005_ready_without_accounts")


class Migration(migrations.Migration):
    replaces = [READY]
    dependencies = [LINK]


@receiver(post_migrate)
def link_accounts_that_came_later(app_config: Any, using: str, **_: Any) -> None:
    """`migrate` does not look for a gap in the history of an app whose newest migration is applied."""
    if app_config.label == "tasks_app":
        applied = MigrationRecorder(connections[using]).applied_migrations()
        if READY in applied and LINK not in applied:
            MigrationExecutor(connections[using]).migrate([LINK])
