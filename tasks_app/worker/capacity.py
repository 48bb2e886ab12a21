"""How much a process claims: what should take a moment, judging by how long each type took lately."""

import math
from collections import defaultdict

from tasks_app.engine.outcomes import Outcome

CLAIM_SECONDS = 0.05
CLAIM_ROWS = 1000
CLAIM_BYTES = 8 * 1024 * 1024


class Durations(dict[str, float]):
    def learn(self, outcomes: list[Outcome]) -> None:
        durations = defaultdict(list)
        for outcome in outcomes:
            durations[outcome.task.type].append(outcome.duration or 0.0)
        for task_type, seconds in durations.items():
            mean = sum(seconds) / len(seconds)
            # Slowness is believed at once, and speed by degrees.
            self[task_type] = max(mean, (mean + self.get(task_type, mean)) / 2)


class Capacity:
    def __init__(self, durations: Durations, last_handled: int) -> None:
        self.look = min(max(2 * last_handled, 8), CLAIM_ROWS)
        self.is_full = False
        self._durations = durations
        self._count, self._seconds, self._size = 0, 0.0, 0

    def take(self, task_type: str, options: str, alone: bool, size: int) -> bool:
        estimate = math.inf if alone else self._durations.get(task_type, math.inf)
        self._size += size
        # A task joins if at least half of it fits.
        if self._count and (self._seconds + estimate / 2 >= CLAIM_SECONDS or self._size > CLAIM_BYTES):
            self.is_full = True
            return False
        self._count += 1
        self._seconds += estimate
        return True

    def starts_at_once(self, task_type: str, options: str) -> bool:
        return False
