"""The measurements that scenarios share, taken in the same way for every system."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from . import client
from .site import Site


class Trial:
    """Hands out task numbers on a site whose workers have started and warmed up."""

    def __init__(self, site: Site, processes: int = 2) -> None:
        self.site = site
        self.issued = 0
        self.workers = site.start_workers(processes)
        self.run(1)
        site.wait_until_quiet()
        self.run(200, client.enqueue_mixed)
        site.wait_until_quiet()

    def numbers(self, count: int) -> range:
        self.issued += count
        return range(self.issued - count, self.issued)

    def run(self, count: int, enqueue: Callable[[range], object] = client.enqueue_many) -> None:
        """Put tasks through, untimed."""
        numbers = self.numbers(count)
        self.site.call(enqueue, numbers)
        self.wait_until_finished(numbers)

    def wait_until_started(self, numbers: range) -> float:
        """Return when the last of them started."""
        ledger = self.site.ledger
        self.site.wait_until(lambda: ledger.all_started(numbers), f"{len(numbers):,} tasks to start")
        ledger.check_ran_once(numbers)
        return max(ledger.start_times(numbers))

    def wait_until_finished(self, numbers: range) -> float:
        """Return when the system was first seen to hold no task: all acknowledged, or recorded as done."""
        site = self.site
        site.wait_until(lambda: site.ledger.all_started(numbers), f"{len(numbers):,} tasks to start")
        finished = site.wait_until(lambda: not site.call(client.unfinished), "the bookkeeping")
        site.ledger.check_ran_once(numbers)
        return finished

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Freeze the warm workers while a backlog builds, to keep start-up and enqueueing out of a drain."""
        with ExitStack() as frozen:
            for worker in self.workers:
                frozen.enter_context(worker.frozen())
            yield
            if "DATABASE_URL" in self.site.environment and self.site.system.uses_postgres:
                self.site.sql("ANALYZE")

    def drain(
        self, count: int, enqueue: Callable[..., object] = client.enqueue_many, **arguments: Any
    ) -> float:
        """Tasks a second, from the first task's start to the end of the last one's bookkeeping."""
        numbers = self.numbers(count)
        with self.paused():
            self.site.call(enqueue, numbers, **arguments)
        finished = self.wait_until_finished(numbers)
        return count / (finished - min(self.site.ledger.start_times(numbers)))

    def start_rate(self, numbers: range) -> float:
        """Tasks a second, from the first start to the last: for a queue that does not become empty."""
        last = self.wait_until_started(numbers)
        return len(numbers) / (last - min(self.site.ledger.start_times(numbers)))

    def latencies(self, count: int) -> list[float]:
        """Milliseconds from the call that enqueues a task to its start, one task at a time."""
        numbers = self.numbers(count)
        sent = self.site.call(client.enqueue_at_leisure, numbers)
        self.wait_until_finished(numbers)
        return [
            (self.site.ledger.starts[number] - at) * 1000 for number, at in zip(numbers, sent, strict=True)
        ]
