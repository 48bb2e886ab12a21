import getpass
from typing import Any

from django.contrib.auth.management.commands import changepassword
from django.contrib.auth.models import User

from tasks_app.operations.acting import action_log


class Command(changepassword.Command):
    def handle(self, *args: Any, **options: Any) -> str | None:
        done = super().handle(*args, **options)
        changed = User.objects.filter(username=options["username"] or getpass.getuser())
        action_log.record(None, changed, "Changed password.")
        return done
