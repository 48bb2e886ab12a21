"""A notification as a message to a chat, a pager or a webhook. A URL is a secret, so it goes by its place."""

import json
import re
import subprocess
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from urllib.parse import parse_qs, urlencode

from tasks_app import conf
from tasks_app.core import http_statuses
from tasks_app.models import Notification
from tasks_app.notifications import apprise_call
from tasks_app.notifications.mailer import NotTaken, Refused, ServerUnavailable

URLS = conf.ALERT_URLS

PREFIX = "Alert URL "
TIMEOUT_SECONDS = 60
NOT_INSTALLED = f"{URLS.name} needs Apprise: pip install 'django-belfry[alerts]'"
TYPES: dict[str, str] = {Notification.Kind.FAILURE: "failure", Notification.Kind.RECOVERY: "success"}

_SCHEME = r"[A-Za-z][A-Za-z0-9]{,30}(?=://)"
# A URL may hold commas of its own.
_BETWEEN_URLS = re.compile(rf"[\s,]+(?={_SCHEME})")
# As in @channel, <!here>, <@U123>, <at>Ada</at> and <users/all>, but not in a mail address.
_MENTION = re.compile(r"(?<![^\W_])@|@(?=everyone|here)|<(?=!|at\b|users/)", re.I)


def by_name() -> dict[str, str]:
    """The URLs, under names such as "Alert URL 1 (slack)"."""
    entries = [URLS.value] if isinstance(URLS.value, str) else URLS.value
    urls = filter(None, (url.strip(", \t\r\n") for entry in entries for url in _BETWEEN_URLS.split(entry)))
    return {
        f"{PREFIX}{place} ({scheme[0].lower() if (scheme := re.match(_SCHEME, url)) else '?'})": url
        for place, url in enumerate(dict.fromkeys(urls), 1)
    }


def is_name(address: str) -> bool:
    return address.startswith(PREFIX)


def faults() -> Iterator[str]:
    """What is wrong with the setting, as far as that shows without Apprise."""
    if by_name() and not find_spec("apprise"):
        yield NOT_INSTALLED
    for place, url in enumerate(by_name().values(), 1):
        if not re.match(_SCHEME, url):
            yield f"Entry {place} of {URLS.name} is not a URL."


def send(notification: Notification, name: str) -> None:
    if (url := by_name().get(name)) is None:
        raise Refused(f"It is not in {URLS.name}")
    if not find_spec("apprise"):
        raise ServerUnavailable(NOT_INSTALLED)
    # A long message loses its end, so the link comes first.
    link = notification.url if conf.BASE_URL.value else ""
    failure = _call_apprise(
        apprise_call.Request(
            url=for_subject(url, notification.subject_key),
            title=_without_mentions(" ".join(notification.title.split())),
            body=f"{link}\n\n{_without_mentions(notification.masked_body)}".strip(),
            type=TYPES.get(notification.kind, "warning"),
        )
    )
    if failure == apprise_call.BAD_URL:
        raise Refused("Apprise cannot read the URL")
    if failure.isdecimal():
        is_temporary = http_statuses.is_temporary(int(failure))
        raise (NotTaken if is_temporary else Refused)(f"The service answered {failure}")
    if failure:
        raise NotTaken("The service could not be reached, or did not take the message")


def for_subject(url: str, subject_key: str) -> str:
    """PagerDuty gets one incident for a subject, which its recovery resolves. It would open another."""
    if not url.lower().startswith("pagerduty://"):
        return url
    address, _, query = url.partition("?")
    ours = {"action": "map", "dedup": f"belfry:{subject_key}"}
    missing = urlencode({name: value for name, value in ours.items() if name not in parse_qs(query)})
    return f"{address}?{'&'.join(filter(None, (query, missing)))}"


def _without_mentions(text: str) -> str:
    return _MENTION.sub("\\g<0>\N{ZERO WIDTH SPACE}", text)


def _call_apprise(request: apprise_call.Request) -> str:
    command = [sys.executable, "-P", apprise_call.__file__]
    try:
        ran = subprocess.run(
            command, input=json.dumps(request), capture_output=True, text=True, timeout=TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        return apprise_call.NO_ANSWER
    return apprise_call.NO_ANSWER if ran.returncode else ran.stdout.strip()
