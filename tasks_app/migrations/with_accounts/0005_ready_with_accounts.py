from typing import Any

from django.db import connections, migrations
from django.db.migrations.recorder import MigrationRecorder
from django.db.models.signals import post_migrate
from django.dispatch import receiver

LINK = ("tasks_app", "0005_link_accounts")


class Migration(migrations.Migration):
    replaces = [("tasks_app", "0005_ready_without_accounts")]
    dependencies = [LINK]


@receiver(post_migrate)
def stay_unrecorded_until_linked(app_config: Any, using: str, **_: Any) -> None:
    """A project adds accounts, and runs `migrate auth` alone. Django then records this migration, since what
    it replaces is applied. With its dependency still to come, every later `migrate` would be refused.
    """
    if app_config.label == LINK[0]:
        recorder = MigrationRecorder(connections[using])
        applied = recorder.applied_migrations()
        if LINK not in applied and (this := (LINK[0], __name__.rpartition(".")[2])) in applied:
            recorder.record_unapplied(*this)
