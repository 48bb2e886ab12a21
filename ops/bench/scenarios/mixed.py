"""Drain ten task types, mixed, with 1 kB payloads."""

import random
from collections.abc import Callable, Iterator
from pydoc_data.topics import topics

from .. import client
from ..figures import Figure, Measure, Target
from ..lab import Lab
from ..systems import TYPES, System
from ..trial import Trial

DRAIN = Measure("Drain ten types with 1 kB payloads", "tasks/s", (Target(1.5, times="pgqueuer-*"),))
PADDING = random.Random(0).randbytes(500).hex()


def run(lab: Lab) -> Iterator[Figure]:
    for system in lab.systems("belfry", "pgqueuer-*"):
        yield DRAIN.of(system.name, drain(lab, system))
        if system.name == "belfry":
            # The history looks for secrets among the arguments, which takes longest in words.
            yield DRAIN.of("belfry, prose", drain(lab, system, enqueue_prose))
            # The tasks of a claim then lie scattered in the table.
            yield DRAIN.of("belfry, three priorities", drain(lab, system, BENCH_PRIORITIES="3"))


def enqueue_hex(numbers: range) -> None:
    client.enqueue_mixed(numbers, padding=PADDING)


def enqueue_prose(numbers: range) -> None:
    """As `enqueue_hex`, but each task has another kilobyte of Python's manual."""
    text = " ".join(" ".join(topics.values()).split())
    for turn, first in enumerate(range(0, len(numbers), 20)):
        starts = {number: number * 1000 % (len(text) - 1000) for number in numbers[first : first + 20]}
        calls = ({"number": number, "padding": text[at : at + 1000]} for number, at in starts.items())
        client.app().enqueue_many(calls, turn % TYPES)


def drain(
    lab: Lab, system: System, enqueue: Callable[[range], None] = enqueue_hex, **environment: str
) -> float:
    with lab.site(system, BENCH_TYPES=str(TYPES), **environment) as site:
        return Trial(site).drain(lab.scaled(system.load * 2 // 3), enqueue)
