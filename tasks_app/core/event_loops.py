"""Recognising the thread of an event loop, on which nothing may block and Django refuses queries."""

import asyncio


def is_on_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
