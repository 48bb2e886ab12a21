"""Reading a table of any size for an erasure, a page at a time.

The database cannot do the search: it neither decodes what serializers wrote, nor folds case alike everywhere.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from django.db import Error
from django.db.models import F, TextField
from django.db.models.functions import Cast

from tasks_app.celery.messages import OPEN_FORMATS
from tasks_app.core import encryption
from tasks_app.engine.database import chunked
from tasks_app.retention.matching import Wanted
from tasks_app.retention.sources import Source, text_columns

FIRST_PAGE_ROWS = 50
MOST_PAGE_ROWS = 2000
PAGE_CHARACTERS = 4_000_000

_CONTENT_TYPE = re.compile(r'"body":"[^"]*","content_type":"([^"]*)"')

Key = int | str


class Findings(NamedTuple):
    holding: dict[Key, set[str]]  # By record, the columns that hold the value.
    partial: set[Key]  # They have the text only inside a longer word.
    unreadable: set[Key]


def search(source: Source, wanted: Wanted) -> Findings:
    found, columns = Findings(defaultdict(set), set(), set()), source.columns
    for key, content_type, texts in _rows(source):
        whole, is_decrypted = _with_clear_text("\n".join(filter(None, texts)))
        if not wanted.may_be_in(whole):
            if not (is_decrypted and OPEN_FORMATS.issuperset(_formats(content_type, whole))):
                found.unreadable.add(key)
        elif not wanted.is_in(whole):
            found.partial.add(key)
        else:
            for name, text in zip(columns, texts, strict=True):
                if text and wanted.may_be_in(_with_clear_text(text)[0]):
                    found.holding[key].add(name)
    return found


def _with_clear_text(stored: str) -> tuple[str, bool]:
    """Add what its tokens hold, and say whether this process has the keys for all of them."""
    if encryption.MARKER not in stored:
        return stored, True
    parts, is_all = encryption.readable_parts(stored)
    return "\n".join([stored, *parts]), is_all


def _formats(content_type: str | None, whole: str) -> list[str]:
    """A serializer of the project's own may encrypt or compress, so that no search can see into its body."""
    return [content_type] if content_type else _CONTENT_TYPE.findall(whole)


def _rows(source: Source) -> Iterator[tuple[Key, str | None, list[str | None]]]:
    """Rows may have a few bytes or a megabyte, so each page is sized by the one before."""
    has_format = "content_type" in text_columns(source.model)
    texts: list[Any] = [Cast(name, TextField()) for name in source.columns]
    texts += ["content_type"] if has_format else []
    # The key is often "pk" too, and Django 5.2.0 gives a column only once if it is named twice.
    rows = source.rows.order_by("pk").values_list("pk", F(source.key), *texts)
    rest, size = rows, FIRST_PAGE_ROWS
    while True:
        try:
            page = [*rest[:size]]
        except Error as error:
            size = chunked.smaller_size(size, error)
            continue
        for _, key, *values in page:
            yield key, values.pop() if has_format else None, values
        if len(page) < size:
            return
        characters = sum(len(text) for row in page for text in row[2:] if text)
        fitting = size * PAGE_CHARACTERS // (characters or 1)
        rest, size = rows.filter(pk__gt=page[-1][0]), max(1, min(2 * size, fitting, MOST_PAGE_ROWS))
