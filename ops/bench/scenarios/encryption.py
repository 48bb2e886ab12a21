"""The cost of encrypt=True, for empty tasks and for those with a kilobyte of arguments."""

import base64
import json
import os
import time
from collections.abc import Iterator

from ..figures import Figure, Measure
from ..lab import Lab
from ..trial import Trial

SIZES = {"empty tasks": 0, "tasks with 1 KB": 1000}
ENQUEUE = {size: Measure(f"Encryption: enqueue {name} in bulk", "tasks/s") for name, size in SIZES.items()}
DRAIN = {size: Measure(f"Encryption: drain {name}", "tasks/s") for name, size in SIZES.items()}


def run(lab: Lab) -> Iterator[Figure]:
    if not lab.systems("belfry"):
        return
    key, count = base64.urlsafe_b64encode(os.urandom(32)).decode(), lab.scaled(20_000)
    for subject, options in ("belfry", {}), ("belfry, encrypted", {"encrypt": True}):
        with lab.site(BENCH_OPTIONS=json.dumps(options), SCHEDULER_ENCRYPTION_KEYS=key) as site:
            trial = Trial(site)
            for size in SIZES.values():
                yield DRAIN[size].of(subject, trial.drain(count, enqueue, size=size))
                with trial.paused():
                    seconds = site.call(enqueue, numbers := trial.numbers(count), size=size)
                trial.wait_until_finished(numbers)
                yield ENQUEUE[size].of(subject, count / seconds)


def enqueue(numbers: range, size: int) -> float:
    """Return how many seconds it took."""
    from ..systems.belfry_app import enqueue_many

    padding, began = {"padding": "x" * size} if size else {}, time.monotonic()
    enqueue_many({"number": number, **padding} for number in numbers)
    return time.monotonic() - began
