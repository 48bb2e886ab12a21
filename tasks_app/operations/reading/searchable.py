"""The text of a call that the database searches: its stored arguments, without what pages mask or hide.

Each candidate is held against its page anyway, so no secret is ever found. But that is slow. If thousands of
rows hold one secret, a search for it would take a second, and so betray that the guess was right.
What is left out here does not depend on the search, so a right guess costs what a wrong one does.
"""

import re
from collections import Counter
from typing import Any

import msgspec
from django.db import connection
from django.db.models import Case, Expression, ExpressionWrapper, F, Func, QuerySet, TextField, Value, When
from django.db.models.functions import Left

from tasks_app.core import codec
from tasks_app.core.masking import MASK, SHOWN_HEADER, masked, masked_by_name, may_hold_secrets
from tasks_app.engine.database.dialects import as_json

# The rules of masking are too much for SQL, so a sample says which secrets are common: one row in so many.
# It is a prime, lest the types of tasks take turns in step with it.
SAMPLE_EVERY = 97
SAMPLE_ROWS = 250
SAMPLE_CHARACTERS = 2000
MOST_LEFT_OUT = 20

_NAME_AND_TEXT = re.compile(r'"([^"\\]{1,100})": ?"(?:[^"\\]|\\.)*+"')


class _Without(Func):
    """Text without all that matches a regular expression."""

    template = "regexp_replace(%(expressions)s, '', 'g')"
    output_field = TextField()

    def as_sqlite(self, compiler: Any, connection: Any, **context: Any) -> Any:
        return self.as_sql(compiler, connection, template="belfry_without(%(expressions)s)", **context)


class Arguments:
    """For searching these rows of tasks or runs."""

    def __init__(self, rows: QuerySet[Any]) -> None:
        common = [each for each, count in _secrets_in_sample(rows).most_common(MOST_LEFT_OUT) if count > 1]
        self._secrets = "|".join(pattern for pattern, _ in common)
        self._shown_of_them = "\n".join(shown for _, shown in common)
        if common and connection.vendor == "sqlite":
            connection.connection.create_function("belfry_without", 2, _without, deterministic=True)

    def text_for(self, word: re.Pattern[str]) -> Expression:
        """A secret goes with its name, and with the rest of its URL or command. The word may be in those."""
        data: Expression = ExpressionWrapper(F("data"), TextField())
        if self._secrets and not word.search(self._shown_of_them):
            data = _Without(data, Value(self._secrets))
        # A caller may have given other arguments to show, as with `argsrepr`.
        return Case(
            When(headers__contains=f'"{SHOWN_HEADER}":{{', then="headers"),
            default=data,
            output_field=TextField(),
        )


def _secrets_in_sample(rows: QuerySet[Any]) -> Counter[tuple[str, str]]:
    """Count patterns for what every page masks, in whichever row, each with what it shows in that place."""
    sample = rows.alias(turn=F("pk") % SAMPLE_EVERY).filter(turn=0).order_by()
    texts = sample.values_list(Left("data", SAMPLE_CHARACTERS), flat=True)[:SAMPLE_ROWS]
    found: Counter[tuple[str, str]] = Counter()
    for text in filter(may_hold_secrets, texts):
        for pair in _NAME_AND_TEXT.finditer(text):
            if masked_by_name({pair[1]: "/"}) == {pair[1]: MASK}:  # Not so PWD, if it is a directory.
                found[rf'"{re.escape(pair[1])}": ?"[^"\\]*', pair[1]] += 1
            elif may_hold_secrets(pair[0]) and (shown := _masked_pair(pair[0])):
                found[re.escape(pair[0]), shown] += 1
    return found


def _masked_pair(text: str) -> str | None:
    try:
        pair = codec.decode(f"{{{text}}}")
    except msgspec.DecodeError:  # The row is damaged.
        return None
    return as_json(shown) if (shown := masked(pair)) != pair else None


def _without(text: str, pattern: str) -> str:
    return re.sub(pattern, "", text)
