"""How many attempts ended and how, how long they waited and how long they took."""

from collections import Counter
from collections.abc import Sequence
from enum import Enum
from typing import Self

import msgspec

from tasks_app.models.runs import FAILURES

# The upper ends of a histogram's buckets, in seconds. One more has no end. Stored counts depend on them.
BOUNDS = (0.001, 0.005, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0, 30.0, 60.0, 300.0, 900.0, 3600.0, 14400.0)


class Period(Enum):
    """The recent past, as so many stretches of so many seconds. The last of them is not over."""

    HOUR = 60, 60
    DAY = 48, 1800
    WEEK = 42, 4 * 3600
    MONTH = 31, 24 * 3600

    def __init__(self, stretches: int, width: int) -> None:
        self.stretches = stretches
        self.width = width

    def starts(self, now: float) -> range:
        last = int(now) // self.width * self.width
        return range(last - (self.stretches - 1) * self.width, last + 1, self.width)


class Histogram(msgspec.Struct, array_like=True):
    counts: list[int] = msgspec.field(default_factory=lambda: [0] * (len(BOUNDS) + 1))
    seconds: float = 0.0

    @classmethod
    def total(cls, parts: Sequence[Self]) -> Self:
        counts = [*map(sum, zip(*[part.counts for part in parts], strict=True))]
        return cls(counts, sum([part.seconds for part in parts])) if parts else cls()

    @property
    def count(self) -> int:
        return sum(self.counts)

    @property
    def mean(self) -> float | None:
        return self.seconds / self.count if self.count else None

    def quantile(self, share: float) -> float | None:
        """An estimate, made as Prometheus makes it: as if the values in a bucket were evenly spread."""
        rank = share * self.count
        for low, high, count in zip((0, *BOUNDS), (*BOUNDS, BOUNDS[-1]), self.counts, strict=True):
            if count and rank <= count:
                return low + (high - low) * rank / count
            rank -= count
        return None


class Numbers(msgspec.Struct, array_like=True):
    """The histograms count only attempts that really started."""

    statuses: dict[str, int] = {}
    wait: Histogram = msgspec.field(default_factory=Histogram)
    duration: Histogram = msgspec.field(default_factory=Histogram)

    @classmethod
    def total(cls, parts: Sequence[Self]) -> Self:
        statuses: Counter[str] = Counter()
        for part in parts:
            for status, count in part.statuses.items():
                statuses[status] += count
        waits, durations = [part.wait for part in parts], [part.duration for part in parts]
        return cls(dict(statuses), Histogram.total(waits), Histogram.total(durations))

    @property
    def runs(self) -> int:
        return sum(self.statuses.values())

    @property
    def failures(self) -> int:
        return sum(self.statuses.get(status, 0) for status in FAILURES)

    @property
    def failure_rate(self) -> float | None:
        return self.failures / self.runs if self.runs else None


decode = msgspec.json.Decoder(Numbers).decode
