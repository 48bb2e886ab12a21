"""Finding rows by what their pages print, as it is pasted. No search matches what a page would mask."""

import re
from collections.abc import Iterator, Sequence
from datetime import datetime
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

from django.db.models import Q, QuerySet

from tasks_app.celery.serialized import TAG
from tasks_app.core import registry
from tasks_app.core.masking import (
    MASK,
    arguments_json,
    masked,
    masked_repeats,
    masked_text,
    shown,
)
from tasks_app.core.notation import FLOWER_ID_PREFIX, parse_id, readable
from tasks_app.engine.database import db
from tasks_app.engine.database.dialects import as_json
from tasks_app.models import (
    CanvasPart,
    JobRun,
    TaskBatch,
    TaskCanvas,
    TaskRun,
    WorkflowKey,
    WorkflowRun,
    WorkflowView,
)
from tasks_app.operations.reading import searchable
from tasks_app.workflows import messages, steps

# Arguments and errors have no index, which every task would pay for. So a search reads this many rows.
SEARCHED_ROWS = 20_000
# Failures lie scattered among the other runs, so each of them costs a page of the table.
SEARCHED_FAILURES = 5000
MOST_FOUND = 300
MOST_WORDS = 40
LONGEST_WORD = 200
# Each word costs the database another pass over a row's text, and a few leave hardly any wrong candidates.
MOST_WORDS_IN_SQL = 4
LARGEST_PAGE = 2000
# Fewer characters would be the start of some task's id by chance: among those searched, and among all.
SHORTEST_ID_START = 6
SHORTEST_ID_START_ANYWHERE = 8

# What pages write around names and values: in JSON, in a list's `name=value` and in a Python `repr`.
# A colon between two digits is part of a time.
_BETWEEN_WORDS = rf"""[\s=,"'“”{{}}\[\]()]|(?<!\d):|:(?!\d)|{re.escape(MASK)}"""
_CUT = "…"
_HEXADECIMAL = re.compile(r"[0-9a-f][0-9a-f-]*", re.IGNORECASE)
_TASK_ID = re.compile(rf"(?:(?:task )?#|{FLOWER_ID_PREFIX})(\d+)", re.IGNORECASE)
_TASK_TITLE = re.compile(r"(\S+) #(\d+)(?:, attempt \d+)?")
# Those whose pages call a row by its number.
_NUMBERED = (JobRun, TaskBatch, TaskCanvas)

Position = datetime | int


class Found(NamedTuple):
    rows: QuerySet[Any]
    stopped_at: Position | None = None  # If there were so many that it did not look any further back.


class Word(NamedTuple):
    text: str
    is_whole_number: bool = False  # 77 is not in 1770.
    is_name: bool = False  # Of an argument, going by the `:` or `=` after it.

    @property
    def pattern(self) -> str:
        """A regular expression that Python and both databases read alike, if they ignore case."""
        if self.is_whole_number:
            return f"(^|[^0-9]){self.text}([^0-9]|$)"
        return "".join(map(self._spellings, re.findall(r"\\+|.", self.text, re.DOTALL)))

    def _spellings(self, sign: str) -> str:
        if sign.startswith("\\"):  # JSON and `repr` each double it.
            return r"\\+"
        if sign == "-" and self._may_be_uuid:  # Celery stores one without its hyphens.
            return "-?"
        if sign.isascii():
            return re.escape(sign)
        # SQLite ignores the case of ASCII letters only, and so does PostgreSQL in the C locale.
        cases = {each for each in (sign, sign.lower(), sign.upper()) if len(each) == 1}
        return f"[{''.join(sorted(cases))}]"

    @property
    def _may_be_uuid(self) -> bool:
        return len(self.text) > SHORTEST_ID_START_ANYWHERE and bool(_HEXADECIMAL.fullmatch(self.text))

    def in_field(self, field: str) -> Q:
        """A pattern is slow, so it is tried only on rows that have the longest piece with one spelling."""
        piece = max(re.split("-" if self._may_be_uuid else r"[^ -~]|\\", self.text), key=len)
        lookup = "contains" if piece.isdecimal() else "icontains"
        has_piece = Q(**{f"{field}__{lookup}": piece}) if piece else Q()
        if piece == self.text and not self.is_whole_number:
            return has_piece
        return has_piece & Q(**{f"{field}__iregex": self.pattern})


def words_of(text: str) -> list[Word]:
    """Without the punctuation that they were pasted with, unless there is nothing else."""
    names = set(re.findall(r"""\b(\w++)\\?["']?[:=](?<!\d:)""", text))
    parts = [part.strip("\\") for part in re.split(_BETWEEN_WORDS, text)]
    words = [
        Word(whole[:LONGEST_WORD], part.isdecimal() and len(part) <= LONGEST_WORD, part in names)
        for part in dict.fromkeys(parts)
        if (whole := part.rstrip(_CUT))
    ]
    return words[:MOST_WORDS] or [Word(text[:LONGEST_WORD])]


def having_words(fields: Sequence[str], text: str) -> Q:
    """Rows with each word in one of the fields, or at the start of one that is written as `^field`."""

    def has(field: str, word: Word) -> Q:
        if field.startswith("^"):
            return Q(**{f"{field[1:]}__istartswith": word.text})
        return Word(word.text).in_field(field)  # In a name, a number may be part of a longer one.

    return Q(*(reduce(or_, [has(field, word) for field in fields]) for word in words_of(text)))


def edge(rows: QuerySet[Any], cursor: str, size: int) -> Position | None:
    """Where the newest `size` rows end along an indexed field, or None if there are no more than those."""
    found: Position | None = rows.order_by(f"-{cursor}").values_list(cursor, flat=True)[size:].first()
    return found


def by_number(rows: QuerySet[Any], text: str) -> QuerySet[Any] | None:
    """Look up a job run, a batch or a canvas by `#77`, or by the title of its page."""
    if rows.model not in _NUMBERED:
        return None
    if text.startswith("#") and (number := parse_id(text)) is not None:
        return rows.filter(pk=number)
    numbers = [parse_id(digits) for digits in re.findall(r"\d+", text)[:MOST_WORDS]]
    titled = [row.pk for row in rows.filter(pk__in=numbers) if str(row).lower() == text.lower()]
    return rows.filter(pk__in=titled) if titled else None


def _with_id(rows: QuerySet[Any], field: str, text: str) -> list[int]:
    """The rows whose indexed field has this id, in capitals or not, or begins so."""
    start = text.lower().rstrip(_CUT)
    wanted = [Q(**{f"{field}__in": {text, text.lower()}})]
    # A number is more likely an argument.
    if len(start) >= SHORTEST_ID_START_ANYWHERE and _HEXADECIMAL.fullmatch(start) and not start.isdecimal():
        # Whatever the collation, an index serves a range, which it may not do for LIKE.
        wanted.append(Q(**{f"{field}__range": (start, f"{start}z"), f"{field}__startswith": start}))
    looks = (list(rows.filter(each).order_by().values_list("pk", flat=True)[:MOST_FOUND]) for each in wanted)
    return next(filter(None, looks), [])


def canvas_id(text: str) -> int | None:
    """The latest canvas that has a call or a group with this id in Celery."""
    parts = CanvasPart.objects.filter(pk__in=_with_id(CanvasPart.objects.all(), "external_id", text))
    return max(parts.values_list("canvas_id", flat=True), default=None)


def tasks_by_id(rows: QuerySet[Any], text: str) -> QuerySet[Any] | None:
    """Look up any of a task's ids in the whole table. A bare number is more likely an argument."""
    number = "task_id" if rows.model is TaskRun else "id"
    if (given := _TASK_ID.fullmatch(text)) and (task_id := parse_id(given[1])) is not None:
        return rows.filter(**{number: task_id})
    # An error such as "Order #77" looks like a title, but names no type.
    if (title := _TASK_TITLE.fullmatch(text)) and (task_id := parse_id(title[2])) is not None:
        titled = rows.filter(type=title[1], **{number: task_id})
        return titled if titled.order_by().exists() else None
    if calls := _with_id(rows, "external_id", text):
        return rows.filter(pk__in=calls)
    # The id that a caller holds is that of a group or of a last link, which may never have been sent.
    if canvas := canvas_id(text):
        return rows.filter(external_id__in=CanvasPart.objects.filter(canvas=canvas).values("external_id"))
    return None


def tasks(rows: QuerySet[Any], text: str, cursor: str, most: int) -> Found:
    """The newest rows that have each word in their labels, arguments or error. Pass a window of them."""
    words = words_of(text)
    fields = ["type", "name", "queue", *(["error"] if rows.model is TaskRun else [])]
    patterns = [(word, re.compile(word.pattern, re.IGNORECASE)) for word in words]
    # The database finds the candidates, and each is then held against what its page shows.
    # Names are the same in most calls, and what has a digit is mostly the rarest.
    rarest = sorted(words, key=lambda word: (word.is_name, not re.search(r"\d", word.text)))
    candidates = rows.alias(arguments=searchable.arguments(rows)).filter(
        *(_may_show(word, [*fields, "arguments"]) for word in rarest[:MOST_WORDS_IN_SQL])
    )
    columns = candidates.order_by(f"-{cursor}", "-pk").values_list(
        "pk", cursor, "external_id", "headers", "data", *fields
    )
    found, stopped_at = [], None
    for pk, position, external_id, *call in _in_growing_pages(columns, most):
        visible = _as_shown(*call)
        if all(pattern.search(visible) or _begins(external_id, word) for word, pattern in patterns):
            found.append(pk)
        if len(found) == most:
            stopped_at = position
            break
    return Found(rows.filter(pk__in=db.id_list(found)), stopped_at)


def _in_growing_pages(rows: QuerySet[Any, Any], size: int) -> Iterator[Any]:
    """The first page mostly does. A cursor would have the server work out every row beforehand."""
    start = 0
    while True:
        page = list(rows[start : start + size])
        yield from page
        if len(page) < size:
            return
        start, size = start + size, min(4 * size, LARGEST_PAGE)


def _may_show(word: Word, fields: list[str]) -> Q:
    """A condition that holds for every row whose page has the word, and for few others."""
    if len(word.text) >= SHORTEST_ID_START:  # Digits that begin a UUID are stored with more after them.
        word = word._replace(is_whole_number=False)
    places = [word.in_field(field) for field in fields]
    if len(word.text) >= SHORTEST_ID_START:
        places.append(Q(external_id__istartswith=word.text))
    if word.is_name:  # What is stored by position gets its name only when it is shown.
        places.append(Q(data__contains='"args"'))
    return reduce(or_, places)


def _begins(external_id: str | None, word: Word) -> bool:
    return len(word.text) >= SHORTEST_ID_START and (external_id or "").lower().startswith(word.text.lower())


def _as_shown(headers: Any, data: Any, task_type: str, name: str | None, queue: str, error: str = "") -> str:
    stored, given = arguments_json(task_type, data), masked(shown(task_type, data, headers))
    arguments = as_json(given)
    if TAG in arguments:  # The form that edits a call shows Celery's tags.
        arguments += as_json(readable(given))
    texts = [masked_repeats(arguments, stored), error and masked_text(error, stored)]
    return "\n".join([task_type, name or "", queue, *texts])


def workflow_runs_by_key(rows: QuerySet[WorkflowRun], text: str) -> QuerySet[WorkflowRun] | None:
    """The runs with this id, or that were started with this key, or that a view holds under it."""
    registry.discover()
    key, number = text.strip(), parse_id(text)
    ids = [key, *(messages.digest(workflow, key) for workflow in steps.plans)]
    in_views = [
        messages.digest(store, view, value)
        for store, view in WorkflowView.objects.values_list("store", "name")
        for value in ([key] if number is None else [key, number])
    ]
    found = [
        *WorkflowRun.objects.filter(key__in=ids).values_list("pk", flat=True),
        *_with_id(WorkflowRun.objects.all(), "key", key.rpartition(" ")[2]),  # Its title ends with its id.
        *WorkflowKey.objects.filter(digest__in=in_views).values_list("run", flat=True)[:MOST_FOUND],
    ]
    return rows.filter(pk__in=found) if found else None
