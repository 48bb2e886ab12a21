"""A program that sends one message through Apprise. It reads a `Request`, and prints any failure.

Apprise and the HTTP libraries under it write URLs into log lines, traces and error reports. In a process of
their own, nothing listens to them, and all that comes out is a few fixed words or an HTTP status.
"""

import json
import re
import sys
from typing import TypedDict

BAD_URL, NO_ANSWER = "bad URL", "no answer"


class Request(TypedDict):
    url: str
    title: str
    body: str
    type: str


def send(request: Request) -> str:
    from apprise import Apprise, OverflowMode

    services = Apprise()
    if not services.add([request["url"]]):
        return BAD_URL
    # By default Apprise sends a message whole, and a service refuses for good one that is over its limit.
    if not re.search(r"[?&]overflow=", request["url"], re.I):
        for service in services:
            if service.overflow_mode == OverflowMode.UPSTREAM:
                service.overflow_mode = OverflowMode.TRUNCATE
    if result := services.notify(request["body"], request["title"], request["type"], body_format="text"):
        return ""
    status = re.search(r"error=(\d{3})\b", " ".join(entry.message for entry in result.logs()))
    return status[1] if status else NO_ANSWER


if __name__ == "__main__":
    print(send(json.load(sys.stdin)))
