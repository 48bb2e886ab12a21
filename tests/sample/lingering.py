"""A coroutine that would go on for ever."""

import asyncio

from asgiref.sync import sync_to_async

from tasks_app import task
from tests.support import journal


@task
async def linger():
    journal.note("start")
    try:
        await asyncio.sleep(150)
    finally:
        await sync_to_async(journal.note)("end")
