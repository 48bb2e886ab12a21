"""Working on many items at once, without letting one that fails stop the others."""

from collections.abc import Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class Halving(Generic[T]):
    """Yields all the items as one part, and then the halves of each part that is `split`, in order.

    parts = Halving(items)
    for part in parts:
        try:
            work_on(part)
        except Exception:
            if not parts.split(part):
                report(part[0])
    """

    def __init__(self, items: list[T]) -> None:
        self._stack = [items] if items else []

    def __iter__(self) -> Iterator[list[T]]:
        while self._stack:
            yield self._stack.pop()

    def split(self, part: list[T]) -> bool:
        """Have its halves come next. Return False if it is a single item, which is then the faulty one."""
        if middle := len(part) // 2:
            self._stack += part[middle:], part[:middle]
        return bool(middle)
