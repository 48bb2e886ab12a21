"""Counting rows for a page. A count stops at a cap, so that a large table cannot make the page slow."""

from typing import Any, NamedTuple, Self

from django.db.models import QuerySet

COUNT_CAP = 10_000


class Amount(NamedTuple):
    number: int
    is_capped: bool = False

    @classmethod
    def up_to_cap(cls, number: int) -> Self:
        return cls(number, number == COUNT_CAP)

    def __str__(self) -> str:
        return f"{self.number:,}{'+' if self.is_capped else ''}"


def capped(rows: QuerySet[Any]) -> Amount:
    return Amount.up_to_cap(rows.order_by().values("pk")[:COUNT_CAP].count())


def total(counts: list[Amount]) -> Amount:
    return Amount(sum(each.number for each in counts), any(each.is_capped for each in counts))
