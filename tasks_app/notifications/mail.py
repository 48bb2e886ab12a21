"""A notification as a mail, and who gets it, by the settings."""

import re
from collections.abc import Iterable, Mapping
from email.utils import getaddresses, parseaddr

import msgspec
from django.conf import settings
from django.core.mail import EmailMessage
from django.utils.encoding import punycode
from django.utils.html import escape

from tasks_app import conf
from tasks_app.core import codec
from tasks_app.models import Notification
from tasks_app.notifications import mailer


class Template(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    to: str | list[str] | None = None
    sender: str | None = msgspec.field(default=None, name="from")
    subject: str | None = None
    body: str | None = None
    is_html: bool | None = None


TEMPLATE = conf.Setting("SCHEDULER_JOB_FAILURE_EMAIL", Template, Template())
TO: conf.Setting[list[str]] = conf.Setting("SCHEDULER_JOB_FAILURE_EMAIL_TO", list[str], [])

MAX_SUBJECT_LENGTH = 300
NO_SERVER = "No mail server is set up. Set EMAIL_URL, or MAILERS or EMAIL_BACKEND in a project of your own."
NO_RECIPIENT = "There is nobody to mail. Set SCHEDULER_JOB_FAILURE_EMAIL_TO."

_DUMMY = "django.core.mail.backends.dummy.EmailBackend"
# What lies between commas and semicolons, except those in quotes or in a comment.
_MAILBOX = re.compile(r'(?:"[^"]*"|\([^()]*\)|[^,;])+')


def has_server() -> bool:
    if (mailers := mailer.configured()) is None:
        return settings.EMAIL_BACKEND != _DUMMY
    return "default" in mailers and mailers["default"].get("BACKEND") != _DUMMY


def addresses(extra: object = ()) -> list[str]:
    """Those who get all failure mail, and then the extra ones."""
    usual = parse_addresses(TEMPLATE.value.to) + parse_addresses(TO.value)
    admins = [admin if isinstance(admin, str) else admin[1] for admin in settings.ADMINS]
    return parse_addresses((usual or admins) + parse_addresses(extra))


def parse_addresses(given: object) -> list[str]:
    """Return each address once. What cannot be read stays as it is, to be refused on record."""
    fields = given if isinstance(given, Iterable) and not isinstance(given, str) else [given or ""]
    mailboxes = [each.strip() for field in fields for each in _MAILBOX.findall(codec.storable(str(field)))]
    found: dict[str, str] = {}
    for mailbox in filter(None, mailboxes):
        for address in [address for _, address in getaddresses([mailbox]) if address] or [mailbox]:
            found.setdefault(address.lower(), address)
    return list(found.values())


def compose(notification: Notification) -> EmailMessage:
    link = notification.url
    subject, body, is_html = notification.title, f"{notification.masked_body}\n\n{link}".strip(), False
    if notification.kind == Notification.Kind.FAILURE:
        template = TEMPLATE.value
        facts = {name: notification.masked(text) for name, text in notification.facts.items()} | {
            "link": link
        }
        if template.subject:
            subject = _expand(template.subject, facts)
        if template.body:
            is_html = bool(template.is_html)
            shown = {name: escape(value) for name, value in facts.items()} if is_html else facts
            body = _expand(template.body, shown)
    message = _message(subject, body)
    message.extra_headers["Message-ID"] = _message_id(notification, message.from_email)
    message.content_subtype = "html" if is_html else "plain"
    message.message()  # A fault in the settings shows here, where it is not taken for one of an address.
    return message


def _message(subject: str, body: str) -> EmailMessage:
    one_line = " ".join(subject.split())[:MAX_SUBJECT_LENGTH]
    sender = TEMPLATE.value.sender or settings.SERVER_EMAIL
    return EmailMessage(one_line, body, sender, headers={"Auto-Submitted": "auto-generated"})


def _message_id(notification: Notification, sender: str) -> str:
    """The same from every worker, so that a mail which is sent again can be known for a copy."""
    domain = punycode(parseaddr(sender)[1].rpartition("@")[2]) or "localhost"
    return f"<belfry.{notification.pk}.{notification.created_at.timestamp():f}@{domain}>"


def _expand(template: str, facts: Mapping[str, str]) -> str:
    """In one pass, so that a value that looks like a placeholder stays as it is."""
    return re.sub(f"#({'|'.join(facts)})#", lambda match: facts[match[1]], template)
