"""Task bodies that do something besides writing to the ledger. BENCH_BODY names the one that a site runs."""

import asyncio
import os
from collections.abc import Callable
from functools import cache
from typing import Any

from .ledger import work

THREADS = 200


async def wait(number: int, seconds: float = 0) -> None:
    work(number)
    if seconds:
        await asyncio.sleep(seconds)


def get(number: int) -> None:
    work(number)
    if _pool().request("GET", "/").status != 200:
        raise RuntimeError("The server did not answer.")


async def get_async(number: int) -> None:
    work(number)
    async with _session().get("/", raise_for_status=True) as response:
        await response.read()


def insert(number: int) -> None:
    from django.db import connection

    work(number)
    with connection.cursor() as cursor:
        cursor.execute("INSERT INTO numbers VALUES (%s)", [number])


@cache
def _pool() -> Any:
    import urllib3

    return urllib3.connection_from_url(os.environ["BENCH_URL"], maxsize=THREADS)


@cache
def _session() -> Any:
    import aiohttp

    return aiohttp.ClientSession(os.environ["BENCH_URL"], connector=aiohttp.TCPConnector(limit=0))


def chosen() -> Callable[..., Any]:
    return globals()[os.environ.get("BENCH_BODY", "work")]
