"""Pages of ids, the newest first, at a cost that neither a table's size nor a page's depth changes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from django.db.models import Q, QuerySet

SCAN_ROWS = 25_000


class Source(NamedTuple):
    rows: QuerySet[Any]  # An index finds these in the order of `key`.
    wanted: Q = Q()  # This is tested row by row.
    key: str = "id"


def ids(sources: Sequence[Source], before: int | None, count: int) -> tuple[list[int], int | None]:
    """Return the highest wanted ids, and the `before` of the next page if there may be one.

    Only so many rows of a source are tested, so a page may be short, or empty, and yet not the last.
    """
    sources = [_older(each, before) for each in sources]
    floor = max(map(_last_to_test, sources), default=0)
    heads = [_head(each, floor, count + 1) for each in sources]
    # One statement, so that a row on its way from one table to another is found in one of them.
    found = sorted(heads[0].union(*heads[1:]), reverse=True) if heads else []
    return found[:count], found[count - 1] if len(found) > count else floor or None


def _older(source: Source, before: int | None) -> Source:
    rows = source.rows if before is None else source.rows.filter(**{f"{source.key}__lt": before})
    return source._replace(rows=rows.order_by(f"-{source.key}"))


def _last_to_test(source: Source) -> int:
    return (source.rows.values_list(source.key, flat=True)[SCAN_ROWS:].first() or 0) if source.wanted else 0


def _head(source: Source, floor: int, count: int) -> QuerySet[Any]:
    head = source.rows.filter(source.wanted, **{f"{source.key}__gte": floor}).values("pk")[:count]
    # SQLite takes no LIMIT directly in a UNION.
    return source.rows.model._base_manager.filter(pk__in=head).values_list(source.key, flat=True)  # type: ignore[no-any-return]
