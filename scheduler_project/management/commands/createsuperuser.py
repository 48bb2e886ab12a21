from typing import Any

from django.contrib.auth.management.commands import createsuperuser
from django.contrib.auth.models import User

from tasks_app.operations.acting import action_log


class Command(createsuperuser.Command):
    def handle(self, *args: Any, **options: Any) -> None:
        superusers = User.objects.filter(is_superuser=True)
        earlier = list(superusers.values_list("pk", flat=True))
        super().handle(*args, **options)
        action_log.record(None, superusers.exclude(pk__in=earlier), "Added. Superuser status: yes.")
