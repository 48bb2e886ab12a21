from typing import Any

from django.contrib import admin
from django.core.management.commands import check


class Command(check.Command):
    def handle(self, *app_labels: Any, **options: Any) -> None:
        admin.autodiscover()  # Otherwise only `urls` loads the pages, which may be after their checks.
        super().handle(*app_labels, **options)
