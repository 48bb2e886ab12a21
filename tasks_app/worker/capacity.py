"""What a process has room for: a sequence of tasks that should take a moment, or one for each free runner."""

import math
from collections import Counter, defaultdict
from functools import lru_cache
from typing import NamedTuple

from django.db import DEFAULT_DB_ALIAS, connections

from tasks_app.core import registry
from tasks_app.core.options import MAX_PER_PROCESS, TaskOptions
from tasks_app.engine.claiming.claim import Claim, Remainder
from tasks_app.engine.claiming.heads import MIN_ROWS_TO_READ
from tasks_app.engine.tasks.claimed import ClaimedTask
from tasks_app.engine.tasks.outcomes import Outcome

CLAIM_SECONDS = 0.05
CLAIM_ROWS = 2000
CLAIM_BYTES = 8 * 1024 * 1024
DEFAULT_PER_PROCESS = 20


class Needs(NamedTuple):
    """How a task runs."""

    runners: int  # How many of its type may run at once in a process. With 0, it runs on the main thread.
    is_coroutine: bool = False
    only_waits: bool = False
    at_most_once: bool = False
    alone: bool = False


@lru_cache(maxsize=4096)
def needs_of(type_name: str, stored_options: str) -> Needs:
    try:
        task_type, options = registry.lookup(type_name), TaskOptions.from_json(stored_options)
    except Exception:  # The attempt meets the same error, and records it.
        return Needs(0)
    if task_type is None:
        return Needs(0)
    at_most_once, is_coroutine = options.on_crash == "fail", task_type.is_coroutine and not options.atomic
    # On SQLite an atomic task holds the one write lock, which the engine needs for any task beside it.
    if options.atomic and connections[DEFAULT_DB_ALIAS].vendor == "sqlite":
        return Needs(0, at_most_once=at_most_once, alone=True)
    usual = DEFAULT_PER_PROCESS if task_type.only_waits or (is_coroutine and not at_most_once) else 1
    runners = options.per_process or task_type.options.per_process or usual
    return Needs(runners if runners > 1 else 0, is_coroutine, task_type.only_waits, at_most_once)


class Durations(dict[str, float]):
    """How long each type has taken this process lately."""

    def learn(self, outcomes: list[Outcome]) -> None:
        """From one sequence. What passes between its tasks, as for start marks, counts towards them."""
        if not outcomes:
            return
        durations = defaultdict(list)
        for outcome in outcomes:
            durations[outcome.task.type].append(outcome.duration or 0.0)
        first, last = outcomes[0], outcomes[-1]
        span = (last.started or 0) + (last.duration or 0) - (first.started or 0)
        gap = (span - sum(map(sum, durations.values()))) / len(outcomes)
        for task_type, seconds in durations.items():
            mean = sum(seconds) / len(seconds) + gap
            # Slowness is believed at once, and speed by degrees.
            self[task_type] = max(mean, (mean + self.get(task_type, mean)) / 2)


class Capacity:
    """The room for one claim, whose first task decides whether it runs in sequence or concurrently."""

    def __init__(
        self,
        durations: Durations,
        rows_to_read: int = MIN_ROWS_TO_READ,
        *,
        most: int = CLAIM_ROWS,
        busy: Counter[str] | None = None,
        main_thread_is_free: bool = True,
        gives_way: bool = False,
    ) -> None:
        """`busy` counts the runners in use by type. Without it, every task runs in sequence.

        One that `gives_way` takes nothing from behind a task that needs the main thread.
        """
        self.rows_to_read = min(max(rows_to_read, MIN_ROWS_TO_READ), CLAIM_ROWS)
        self.is_full = self.needs_mark = False
        self.is_concurrent = self._lacks_runner = self._lacks_main_thread = False
        self._durations = durations
        self._busy = None if busy is None else dict(busy)
        self._most = min(most, MAX_PER_PROCESS - (busy.total() if busy else 0))
        self._main_thread_is_free = main_thread_is_free
        self._gives_way = gives_way
        self._count, self._seconds, self._size, self._has_at_most_once_task = 0, 0.0, 0, False

    def take(self, task_type: str, options: str, alone: bool, size: int) -> bool:
        if self._count >= self._most or (self._count and self._size + size > CLAIM_BYTES):
            self.is_full, self._lacks_runner = True, not self._count
            return False
        needs = needs_of(task_type, options)
        if needs.runners and not alone and self._busy is not None:
            if (self._count and not self.is_concurrent) or not self._take_runner(
                self._busy, task_type, needs
            ):
                return False
        elif self.is_concurrent or not self._main_thread_is_free:
            self._lacks_main_thread, self.is_full = True, self._gives_way
            return False
        else:
            estimate = math.inf if alone or needs.alone else self._durations.get(task_type, math.inf)
            # A task joins if at least half of it fits.
            if self._count and self._seconds + estimate / 2 >= CLAIM_SECONDS:
                self.is_full = True
                return False
            self._seconds += estimate
            self._has_at_most_once_task |= needs.at_most_once
            self.needs_mark = self._has_at_most_once_task and self._count > 0
        self._count += 1
        self._size += size
        return True

    def starts_at_once(self, task_type: str, options: str) -> bool:
        return self._busy is not None and needs_of(task_type, options).runners > 0

    def share(self, task_type: str, options: str) -> float | None:
        needs = needs_of(task_type, options)
        if self._most < 1:
            return None
        if needs.runners and self._busy is not None:
            return 1 if self._busy.get(task_type, 0) < needs.runners else None
        if not self._main_thread_is_free:
            return None
        # Only quick tasks that need no start marks come together. Any others go alone.
        is_quick = self._durations.get(task_type, math.inf) < CLAIM_SECONDS / MIN_ROWS_TO_READ
        may_share = is_quick and not needs.at_most_once and self._most >= MIN_ROWS_TO_READ
        return 1 / MIN_ROWS_TO_READ if may_share else 1

    def shortage(self) -> Remainder | None:
        if self._lacks_main_thread and (self._lacks_runner or not self._count):
            return Remainder.NEEDS_MAIN_THREAD
        return Remainder.NEEDS_RUNNER if self._lacks_runner else None

    def _take_runner(self, busy: dict[str, int], task_type: str, needs: Needs) -> bool:
        if (count := busy.get(task_type, 0)) >= needs.runners:
            self._lacks_runner = True
            # Later tasks of the type may allow more company than this one, as after a crash.
            # If they took each runner that came free, its turn would never come.
            busy[task_type] = MAX_PER_PROCESS
            return False
        busy[task_type] = count + 1
        self.is_concurrent = True
        return True


class PoolCapacity(Capacity):
    """In a pool of threads or greenlets, every task takes one of the pool's places."""

    def take(self, task_type: str, options: str, alone: bool, size: int) -> bool:
        self.is_concurrent = True
        self.is_full = self._lacks_runner = self._count >= self._most
        self._count += not self.is_full
        return not self.is_full

    def starts_at_once(self, task_type: str, options: str) -> bool:
        return True

    def share(self, task_type: str, options: str) -> float | None:
        return 1 if self._most > 0 else None


class Planner:
    """Sizes a process's next claim by how its last ones went."""

    def __init__(self) -> None:
        self.durations = Durations()
        self._rows_to_read = MIN_ROWS_TO_READ
        self._last_concurrent: ClaimedTask | None = None

    def rows_to_read(self, busy: Counter[str]) -> int:
        """How many rows the next claim should read."""
        if last := self._last_concurrent:  # More of its type are likely to follow.
            self._rows_to_read = (
                needs_of(last.type, last.stored_options).runners - busy[last.type] + MIN_ROWS_TO_READ
            )
        self._rows_to_read = min(max(self._rows_to_read, MIN_ROWS_TO_READ), CLAIM_ROWS)
        return self._rows_to_read

    def note(self, claim: Claim) -> None:
        self._last_concurrent = claim.tasks[-1] if claim.tasks and claim.is_concurrent else None
        # With room for nothing that it saw, it looks further for a task of another type.
        self._rows_to_read = 2 * (
            claim.handled or self._rows_to_read * (claim.remainder is not Remainder.NOTHING)
        )
