"""When a task under a rate or a pace may start."""

import time

import msgspec


class StartMargin:
    """More time for a process whose tasks start late, as after slow commits. Or none of them ever would."""

    seconds = 0.0


class Permit(msgspec.Struct):
    """When a task under a rate or a pace may start, in seconds since the epoch by the database's clock."""

    earliest: float
    latest: float
    clock_offset: float  # Added to time.monotonic(), this gives that clock, and never less.
    counted: list[tuple[int, int, float]]  # Each bucket's key and end, and its window if it is a rate's.
    started: float | None = None
    missed: bool = False

    @property
    def delay(self) -> float:
        return max(self.earliest - time.monotonic() - self.clock_offset, 0)

    def wait(self) -> bool:
        """Call this just before the task's body. Return whether it may still start."""
        if delay := self.delay:
            time.sleep(delay)
        self.started = time.monotonic() + self.clock_offset
        self.missed = self.started > self.latest
        StartMargin.seconds = (
            max(StartMargin.seconds, self.latest - self.earliest)
            if self.missed
            else StartMargin.seconds * 0.98
        )
        return not self.missed
