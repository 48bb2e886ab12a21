"""Who did what. Record an action in the transaction that carries it out."""

from collections.abc import Iterable

from django.apps import apps
from django.db import connection
from django.db.models import Model
from django.utils import timezone

from tasks_app.engine.database import bulk
from tasks_app.models import ApiToken, LoggedAction
from tasks_app.operations.accounts.access import User

# The flags of Django's own log, which cannot be imported without the admin.
ADDITION, CHANGE = 1, 2
SUBJECT_LENGTH = 200


def record(user: User, subjects: Iterable[Model], message: str, flag: int = CHANGE) -> None:
    """Enter an action on rows of one model in the log, and in the history that Django's admin shows.

    A `user` of None stands for the command line. Django's history takes only the actions of accounts.
    """
    subjects = list(subjects)
    append(user, subjects, message)
    if subjects and user is not None and apps.is_installed("django.contrib.admin"):
        entries, content_types = apps.get_model("admin.LogEntry"), apps.get_model("contenttypes.ContentType")
        shared = {
            "action_time": timezone.now(),
            "user_id": entries._meta.get_field("user").get_db_prep_value(user.pk, connection),
            "content_type_id": content_types.objects.get_for_model(subjects[0]).pk,
            "action_flag": flag,
            "change_message": message,
        }
        ids = [str(subject.pk) for subject in subjects]
        bulk.insert(entries, {"object_id": ids, "object_repr": _names(subjects)}, shared)


def append(user: User, subjects: Iterable[Model], message: str) -> None:
    """Enter an action that Django's admin has in its history already."""
    if subjects := list(subjects):
        kind = str(subjects[0]._meta.verbose_name)
        account = "the command line" if user is None else str(user.get_username())
        shared = {"account": account, "kind": kind, "message": message}
        bulk.insert(LoggedAction, {"subject": _names(subjects)}, shared)


def whose(token: ApiToken) -> str:
    return f"It acts as {token.user.get_username()}."


def _names(subjects: Iterable[Model]) -> list[str]:
    return [str(subject)[:SUBJECT_LENGTH] for subject in subjects]


def newest(count: int, before: int | None = None) -> list[LoggedAction]:
    entries = LoggedAction.objects.order_by("-id")
    return list((entries.filter(id__lt=before) if before else entries)[:count])
