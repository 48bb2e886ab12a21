"""Bringing all that is stored under the first encryption key, so that the others can be retired."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from django.apps import apps
from django.db.models import Model, QuerySet, TextField, Value
from django.db.models.functions import Cast

from tasks_app.core import encryption

PAGE_ROWS = 200
MOST_PASSES = 3


class Report(NamedTuple):
    rewritten: int
    unreadable: dict[str, int]  # By table, the values that no key fits.
    is_complete: bool  # Whether the last pass found nothing under an older key.


def reencrypt() -> Report:
    """Workers may go on meanwhile.

    A task can move from a table that a pass has yet to read into one that it has read. So only a pass that
    finds nothing to do shows that the work is done.
    """
    encryption.require_keys()
    rewritten = 0
    for _ in range(MOST_PASSES):
        outdated, unreadable = 0, Counter[str]()
        for model, column in _text_columns():
            for rows, page in _pages(model, column):
                changes = []
                for pk, old in page:
                    new, failures = encryption.reencrypt(old)
                    unreadable[model._meta.db_table] += failures
                    if new != old:
                        changes.append((pk, old, new))
                outdated += len(changes)
                for pk, old, new in changes:
                    # One row at a time, so that it holds no lock while it waits for another. If a worker has
                    # written the row since, its value stays.
                    rewritten += rows.filter(pk=pk, stored=old).update(**{column: Value(new, TextField())})
        if not outdated:
            break
    return Report(rewritten, dict(+unreadable), not outdated)


def _text_columns() -> Iterator[tuple[type[Model], str]]:
    for model in apps.get_app_config("tasks_app").get_models():
        if model._meta.managed and not model._meta.proxy:
            for field in model._meta.concrete_fields:
                if field.get_internal_type() == "TextField" and not field.primary_key:
                    yield model, field.name


def _pages(model: type[Model], column: str) -> Iterator[tuple[QuerySet[Any], list[tuple[Any, str]]]]:
    rows = model._base_manager.annotate(stored=Cast(column, TextField()))
    rest = marked = rows.filter(stored__contains=encryption.MARKER).order_by("pk").values_list("pk", "stored")
    while page := list(rest[:PAGE_ROWS]):
        yield rows, page
        rest = marked.filter(pk__gt=page[-1][0])
