"""Telling an outside monitor that a run has started or ended, so that it notices when Belfry falls silent.

A ping is stored with the change that it tells of. Workers send each job's pings in order. Pings do not use
the outbox of `notifications`, whose hourly limits, digests and days of retries would mislead a monitor.
"""

import logging
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from http.client import HTTPException
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

from django.db.models import Exists, OuterRef

from tasks_app.core import http_statuses
from tasks_app.engine import duties
from tasks_app.engine.database import db
from tasks_app.exceptions import InvalidInput
from tasks_app.models import JobRun, Ping
from tasks_app.observability import tracing

Status = JobRun.Status

EVENTS: dict[str, str] = {Status.RUNNING: "start", Status.SUCCEEDED: "success", Status.FAILED: "failure"}
# What follows a single URL, as Healthchecks has it.
SUFFIXES = {"start": "/start", "success": "", "failure": "/fail"}
LONGEST_URL = 2000
POLL_SECONDS = 2.0
TIMEOUT_SECONDS = 10
AT_ONCE = 16
RETRY_AFTER = timedelta(seconds=30)
# A ping that came any later would mislead.
GIVE_UP_AFTER = timedelta(minutes=10)

logger = logging.getLogger("belfry")


def checked_urls(value: object) -> dict[str, str] | None:
    """Return the URL of each event. A URL is a secret, so no error repeats it."""
    if isinstance(value, str) and value.strip():
        address, mark, query = _checked(value).partition("?")
        return {event: f"{address.rstrip('/')}{suffix}{mark}{query}" for event, suffix in SUFFIXES.items()}
    if isinstance(value, Mapping) and value.keys() <= SUFFIXES.keys():
        return {event: _checked(value[event]) for event in SUFFIXES if event in value} or None
    if value is None or isinstance(value, str):
        return None
    raise InvalidInput(f"A job's ping_urls is one URL, or a URL for any of {', '.join(SUFFIXES)}.")


def _checked(value: object) -> str:
    url = value.strip() if isinstance(value, str) else ""
    try:
        parts = urlsplit(url)
        is_web = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_web = False
    if not is_web or len(url) > LONGEST_URL or not all("!" <= character <= "~" for character in url):
        raise InvalidInput(
            f"A ping URL begins with http(s)://, and is at most {LONGEST_URL:,} ASCII characters, no space."
        )
    if parts.username or parts.fragment:
        raise InvalidInput("A ping URL has no user, password or fragment, since they would not be sent.")
    return url


def store(urls: object, job_id: int, status: str) -> None:
    """In the transaction that gives one of the job's runs this status."""
    if isinstance(urls, dict) and (url := urls.get(EVENTS.get(status))):
        Ping.objects.create(job_id=job_id, url=url)


@duties.every(POLL_SECONDS, if_any=[Ping.objects.all()])
def send_due() -> None:
    while pings := _claim():
        with ThreadPoolExecutor(AT_ONCE) as threads:
            failures = list(threads.map(_failure_to_send, [ping.url for ping in pings]))
        for ping, (cause, is_temporary) in zip(pings, failures, strict=True):
            if cause:
                logger.warning("A ping of job %s failed: %s", ping.job_id, cause)
            if not is_temporary:
                Ping.objects.filter(pk=ping.pk).delete()


def _claim() -> list[Ping]:
    """Take the first ping of some jobs. One that is not sent comes up again, even if this worker dies."""
    with db.transaction():
        now = db.now()
        if late := Ping.objects.filter(created_at__lt=now - GIVE_UP_AFTER).delete()[0]:
            logger.warning("%d pings were dropped, since they could not be sent in time.", late)
        earlier = Ping.objects.filter(job_id=OuterRef("job_id"), pk__lt=OuterRef("pk"))
        first = Ping.objects.filter(~Exists(earlier)).exclude(tried_at__gt=now - RETRY_AFTER).order_by("pk")
        pings = list(first.select_for_update(skip_locked=True)[:AT_ONCE])
        Ping.objects.filter(pk__in=[ping.pk for ping in pings]).update(tried_at=now)
    return pings


def _failure_to_send(url: str) -> tuple[str, bool]:
    """Why the ping did not arrive, without its URL, and whether another try might do."""
    try:
        request = Request(_checked(url), headers={"User-Agent": "Belfry"})
        with tracing.unobserved():
            urlopen(request, timeout=TIMEOUT_SECONDS).close()
    except HTTPError as answer:
        answer.close()
        return f"the monitor answered {answer.code}", http_statuses.is_temporary(answer.code)
    except (OSError, HTTPException, ValueError) as error:
        return type(getattr(error, "reason", error)).__name__, not isinstance(error, ValueError)
    return "", False
