"""Who did what. Record an action in the transaction that carries it out."""

from collections.abc import Iterable

from django.apps import apps
from django.db.models import Model

from tasks_app.models import LoggedAction
from tasks_app.operations.access import User

# The flags of Django's own log, which cannot be imported without the admin.
ADDITION, CHANGE = 1, 2
SUBJECT_LENGTH = 200


def record(user: User, subjects: Iterable[Model], message: str, flag: int = CHANGE) -> None:
    """Enter an action in the log, and in the history that Django's admin shows for each subject."""
    subjects = list(subjects)
    append(user, subjects, message)
    if apps.is_installed("django.contrib.admin"):
        apps.get_model("admin.LogEntry").objects.log_actions(user.pk, subjects, flag, message)


def append(user: User, subjects: Iterable[Model], message: str) -> None:
    """Enter an action that Django's admin has in its history already."""
    LoggedAction.objects.bulk_create(
        LoggedAction(
            account=user.get_username(),
            kind=str(subject._meta.verbose_name),
            subject=str(subject)[:SUBJECT_LENGTH],
            message=message,
        )
        for subject in subjects
    )


def newest(count: int, before: int | None = None) -> list[LoggedAction]:
    entries = LoggedAction.objects.order_by("-id")
    return list((entries.filter(id__lt=before) if before else entries)[:count])
