"""How far a task says it has got."""

from typing import NamedTuple


class Progress(NamedTuple):
    done: float
    total: float | None = None

    @classmethod
    def of(cls, stored: list[float] | None) -> "Progress | None":
        return cls(*stored) if stored else None

    @property
    def fraction(self) -> float | None:
        """From 0 to 1, if the total is known."""
        if self.total is None:
            return None
        return min(self.done / self.total, 1.0) if self.total else 1.0

    def __str__(self) -> str:
        if self.total is None:
            return f"{_shown(self.done)} done"
        return f"{_shown(self.done)} of {_shown(self.total)} ({int(100 * (self.fraction or 0) + 1e-9)}%)"


def as_stored(done: float, total: float | None) -> str:
    """A task may give any kind of number, such as a Decimal."""
    return f"[{_plain(done)},{'null' if total is None else _plain(total)}]"


def _plain(number: float) -> float:
    return int(number) if number == int(number) else float(number)


def _shown(number: float) -> str:
    return f"{round(number, 2):,}"
