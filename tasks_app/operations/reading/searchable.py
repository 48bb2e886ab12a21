"""The text of a call that the database searches: its stored arguments, without what pages mask or hide.

Each candidate is held against its page anyway, so no secret is ever found. But that is slow. If thousands of
rows hold one secret, a search for it would take a second, and so betray that the guess was right.
What is left out here does not depend on the search, so a right guess costs what a wrong one does.
"""

import re
from collections import Counter, defaultdict
from os.path import commonprefix
from typing import Any

import msgspec
from django.db.models import Case, Expression, F, QuerySet, TextField, Value, When
from django.db.models.functions import Left, Replace

from tasks_app.core import codec
from tasks_app.core.masking import MASK, SHOWN_HEADER, masked, masked_by_name, may_hold_secrets
from tasks_app.engine.database.dialects import as_json

# The rules of masking are too much for SQL, so a sample says which secrets are common: one row in so many.
# It is a prime, lest the types of tasks take turns in step with it.
SAMPLE_EVERY = 97
SAMPLE_ROWS = 250
SAMPLE_CHARACTERS = 2000
MOST_REPLACED = 12  # Each is another pass over every row.

_NAME_AND_TEXT = re.compile(r'(?P<start>"(?P<name>[^"\\]{1,100})": ?")(?:[^"\\]|\\.)*+"')

Replacement = tuple[str, str]  # Stored JSON that pages mask in whichever row it is, and what they show of it.


def arguments(rows: QuerySet[Any]) -> Expression:
    """For searching these rows of tasks or runs."""
    data: F | Expression = F("data")
    for stored, shown in _common_secrets(rows):
        data = Replace(data, Value(stored), Value(shown), output_field=TextField())
    # A caller may have given other arguments to show, as with `argsrepr`.
    has_others = When(headers__contains=f'"{SHOWN_HEADER}":{{', then="headers")
    return Case(has_others, default=data, output_field=TextField())


def _common_secrets(rows: QuerySet[Any]) -> list[Replacement]:
    """The longest come first, since one may be the beginning of another."""
    sample = rows.alias(turn=F("pk") % SAMPLE_EVERY).filter(turn=0).order_by()
    texts = sample.values_list(Left("data", SAMPLE_CHARACTERS), flat=True)[:SAMPLE_ROWS]
    found: Counter[Replacement] = Counter()
    by_start = defaultdict(list)
    for text in filter(may_hold_secrets, texts):
        for pair in _NAME_AND_TEXT.finditer(text):
            if masked_by_name({pair["name"]: "/"}) == {pair["name"]: MASK}:  # PWD may be a directory.
                by_start[pair["start"]].append(pair[0])
                found[pair[0], pair["start"]] += 1
            elif may_hold_secrets(pair[0]) and (shown := _masked_pair(pair[0])):
                found[pair[0], shown] += 1
    for start, pairs in by_start.items():  # Keys that differ may begin alike, as with `sk_live_`.
        if (beginning := commonprefix(pairs)) != start:  # noqa: RUF071  These are no paths.
            found[beginning, start] = len(pairs)
    common = [replacement for replacement, count in found.most_common(MOST_REPLACED) if count > 1]
    return sorted(common, key=lambda replacement: -len(replacement[0]))


def _masked_pair(text: str) -> str | None:
    try:
        pair = codec.decode(f"{{{text}}}")
    except msgspec.DecodeError:  # The row is damaged.
        return None
    return as_json(shown)[1:-1] if (shown := masked(pair)) != pair else None
