"""Functions that run in a site's client, the same for every system."""

import random
import time
from bisect import bisect
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

from .site import app
from .systems import types_in_use


def install() -> None:
    app().install()


def unfinished() -> int:
    return app().unfinished()


def enqueue_many(numbers: range, **arguments: Any) -> float:
    """Return the seconds that it took."""
    began = time.monotonic()
    app().enqueue_many({"number": number, **arguments} for number in numbers)
    return time.monotonic() - began


def enqueue_mixed(numbers: range, **arguments: Any) -> None:
    """Change the task type after every 20 tasks."""
    for turn, first in enumerate(range(0, len(numbers), 20)):
        calls = ({"number": number, **arguments} for number in numbers[first : first + 20])
        app().enqueue_many(calls, turn % types_in_use())


def enqueue_each(numbers: range) -> float:
    """Return the seconds that it took."""
    began = time.monotonic()
    app().enqueue_each(numbers)
    return time.monotonic() - began


def enqueue_at_leisure(numbers: range) -> list[float]:
    """Return when each call began. The pauses are uneven, so as not to fall in step with a poller."""
    pauses = random.Random(0)
    sent = []

    def paced() -> Iterator[int]:
        for number in numbers:
            time.sleep(pauses.uniform(0.01, 0.04))
            sent.append(time.monotonic())
            yield number

    app().enqueue_each(paced())
    return sent


def enqueue_at_random(numbers: range, rate: float, *, together: bool) -> list[float]:
    """Return when each call began. They come as a Poisson process, with so many a second.

    A caller that is late sends what is due one by one, or with `together` in one call.
    """
    gaps, sent = random.Random(0), list[float]()
    due = list(accumulate((gaps.expovariate(rate) for _ in numbers), initial=time.monotonic()))[1:]

    def next_due() -> range:
        first = len(sent)
        time.sleep(max(due[first] - time.monotonic(), 0))
        now = time.monotonic()
        sent.extend([now] * (max(bisect(due, now) - first, 1) if together else 1))
        return numbers[first : len(sent)]

    if not together:
        app().enqueue_each(next_due()[0] for _ in numbers)
    while len(sent) < len(numbers):
        batch = next_due()
        (enqueue_each if len(batch) == 1 else enqueue_many)(batch)
    return sent
