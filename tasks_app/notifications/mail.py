"""A notification as a mail, by the settings."""

import re
from collections.abc import Iterable, Mapping
from email.utils import formataddr, getaddresses, parseaddr
from typing import Any, Literal

from django.conf import settings
from django.core.mail import EmailMessage, get_connection
from django.core.mail.backends.base import BaseEmailBackend
from django.utils.encoding import punycode
from django.utils.html import escape

from tasks_app import conf
from tasks_app.exceptions import BelfryError, InvalidInput
from tasks_app.models import Notification

TEMPLATE: conf.Setting[dict[str, Any]] = conf.Setting(
    "SCHEDULER_JOB_FAILURE_EMAIL",
    dict[Literal["to", "from", "subject", "body", "is_html"], str | list[str] | bool | None],
    {},
)
TO: conf.Setting[list[str]] = conf.Setting("SCHEDULER_JOB_FAILURE_EMAIL_TO", list[str], [])

TIMEOUT_SECONDS = 30
MAX_SUBJECT_LENGTH = 300
NO_SERVER = "No mail server is set up. Set EMAIL_URL, or EMAIL_BACKEND in a project of your own."
NO_RECIPIENT = "There is nobody to mail. Set SCHEDULER_JOB_FAILURE_EMAIL_TO."


def is_mail_configured() -> bool:
    """Whether every failure is mailed: there is a way to send, and somebody to send to."""
    return has_server() and bool(recipients())


def has_server() -> bool:
    return settings.EMAIL_BACKEND != "django.core.mail.backends.dummy.EmailBackend"


def recipients(extra: str | Iterable[str] = ()) -> list[str]:
    usual = _addresses(TEMPLATE.value.get("to") or ()) + _addresses(TO.value)
    admins = [admin if isinstance(admin, str) else admin[1] for admin in settings.ADMINS]
    return list(dict.fromkeys((usual or admins) + _addresses(extra)))


def connection() -> BaseEmailBackend:
    # Django would wait for ever for a server that does not answer.
    backend: BaseEmailBackend = get_connection(timeout=settings.EMAIL_TIMEOUT or TIMEOUT_SECONDS)
    return backend


def compose(notification: Notification) -> EmailMessage:
    base_url = conf.BASE_URL.value.rstrip("/")
    link = notification.link and base_url + notification.link
    subject, body, is_html = notification.title, f"{notification.body}\n\n{link}".strip(), False
    if notification.kind == Notification.Kind.FAILURE:
        template, facts = TEMPLATE.value, {**notification.facts, "link": link}
        if template.get("subject"):
            subject = _expand(template["subject"], facts)
        if template.get("body"):
            is_html = template.get("is_html") is True
            shown = {name: escape(value) for name, value in facts.items()} if is_html else facts
            body = _expand(template["body"], shown)
    message = _message(subject, body, recipients(notification.extra_recipients or ()))
    message.extra_headers["Message-ID"] = _message_id(notification, message.from_email)
    message.content_subtype = "html" if is_html else "plain"
    return message


def send_test_mail(to: str | Iterable[str] = ()) -> list[str]:
    """Send a mail at once, by default to those who get failure mail, and return its recipients."""
    if not has_server():
        raise BelfryError(NO_SERVER)
    if not (addresses := _addresses(to) if to else recipients()):
        raise InvalidInput(f"{to!r} is not a mail address." if to else NO_RECIPIENT)
    message = _message("Scheduler Test Mail", "Belfry can send you its failure mail.", addresses)
    try:
        connection().send_messages([message])
    except (OSError, ValueError) as error:
        raise BelfryError(f"The test mail could not be sent: {error}") from error
    return addresses


def _message(subject: str, body: str, to: list[str]) -> EmailMessage:
    one_line = " ".join(subject.split())[:MAX_SUBJECT_LENGTH]
    sender = TEMPLATE.value.get("from") or settings.SERVER_EMAIL
    return EmailMessage(one_line, body, sender, to, headers={"Auto-Submitted": "auto-generated"})


def _message_id(notification: Notification, sender: str) -> str:
    """The same from every worker, so that a mail which is sent again can be known for a copy."""
    domain = punycode(parseaddr(sender)[1].rpartition("@")[2]) or "localhost"
    return f"<belfry.{notification.pk}.{notification.created_at.timestamp():f}@{domain}>"


def _expand(template: str, facts: Mapping[str, str]) -> str:
    """In one pass, so that a value that looks like a placeholder stays as it is."""
    return re.sub(f"#({'|'.join(facts)})#", lambda match: facts[match[1]], template)


def _addresses(given: str | Iterable[str]) -> list[str]:
    fields = [given] if isinstance(given, str) else given
    pairs = [pair for field in fields for pair in getaddresses([field.replace(";", ",").strip(", \n")])]
    return [formataddr(pair) if pair[1].isascii() else pair[1] for pair in pairs if pair[1]]
