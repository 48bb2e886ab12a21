"""Tasks that end at a given time, and coroutines that wait for them."""

import asyncio
import random
import time

import scheduler_project.setup  # noqa: F401

# isort: split
from tasks_app import TaskHandle, task

SECONDS_TO_START = 4


@task(per_process=5000)
async def end_at(moment: float) -> float:
    await asyncio.sleep(moment - time.monotonic())
    return time.monotonic()


def delays(count: int, over_seconds: float) -> list[float]:
    """Return the milliseconds from each task's last line until its waiter has the result."""
    end_at.enqueue(0).wait(60)
    first, chance = time.monotonic() + SECONDS_TO_START, random.Random(0)
    handles = end_at.enqueue_many({"moment": first + chance.uniform(0, over_seconds)} for _ in range(count))

    async def delay(handle: TaskHandle[float]) -> float:
        ended = await handle.aresult(60)
        return (time.monotonic() - ended) * 1000

    async def wait_for_all() -> list[float]:
        return await asyncio.gather(*map(delay, handles))

    return asyncio.run(wait_for_all())
