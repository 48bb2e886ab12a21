"""Handing a mail to the server, and telling its failures apart."""

from contextlib import suppress
from smtplib import SMTPDataError, SMTPRecipientsRefused, SMTPSenderRefused
from typing import Any

import django
from django.conf import settings
from django.core import mail
from django.core.mail import EmailMessage
from django.core.mail.backends import smtp
from django.core.mail.backends.base import BaseEmailBackend
from django.utils.encoding import force_str

from tasks_app.core import codec

TIMEOUT_SECONDS = 30


class ServerUnavailable(Exception):
    """No other mail would fare better."""


class NotTaken(Exception):
    """This message may reach this address later."""


class Refused(Exception):
    """This mail will never reach this address."""


class Mailer:
    """One connection, with a message for each address: Django does not tell if only some were refused."""

    def __init__(self) -> None:
        self._backend: BaseEmailBackend | None = None

    def send(self, message: EmailMessage, address: str) -> None:
        backend = self._connect()
        message.to = [address]
        try:
            backend.send_messages([message])
        except Exception as error:
            self.close()
            if _is_final(error):
                raise Refused(describe(error)) from error
            raise

    def close(self) -> None:
        if self._backend:
            with suppress(OSError):
                self._backend.close()

    def _connect(self) -> BaseEmailBackend:
        try:
            self._backend = self._backend or _new_backend()
            self._backend.open()
        except Exception as error:
            raise ServerUnavailable(describe(error)) from error
        return self._backend


def configured() -> dict[str, dict[str, Any]] | None:
    """The project's MAILERS. Where it has them, Django refuses to give any of the EMAIL_ settings."""
    return getattr(settings, "MAILERS", None) if django.VERSION >= (6, 1) else None


def _new_backend() -> BaseEmailBackend:
    """With a timeout, since Django would wait for ever for a server that does not answer."""
    if configured() is None:
        backend: BaseEmailBackend = mail.get_connection(timeout=settings.EMAIL_TIMEOUT or TIMEOUT_SECONDS)
    else:
        backend = mail.mailers.default
        if isinstance(backend, smtp.EmailBackend):
            backend.timeout = backend.timeout or TIMEOUT_SECONDS
    return backend


def describe(error: Exception) -> str:
    """The cause on one line, for the inbox and the health check."""
    if isinstance(error, Refused | ServerUnavailable | NotTaken):
        return str(error)
    if isinstance(error, SMTPSenderRefused):
        text = f"The server answered the sender {error.sender} with {_reply(error)[1]}"
    elif isinstance(error, SMTPRecipientsRefused | SMTPDataError):
        text = f"The server answered {_reply(error)[1]}"
    else:
        text = f"{type(error).__name__}: {error}"
    return " ".join(codec.storable(text, edge=500).split())


def _is_final(error: Exception) -> bool:
    if isinstance(error, SMTPRecipientsRefused | SMTPSenderRefused | SMTPDataError):
        return _reply(error)[0] >= 500
    return isinstance(error, ValueError)  # The address cannot be encoded.


def _reply(error: SMTPRecipientsRefused | SMTPSenderRefused | SMTPDataError) -> tuple[int, str]:
    """The code of the server's reply, and its whole text."""
    [(code, text)] = (
        error.recipients.values() if isinstance(error, SMTPRecipientsRefused) else [error.args[:2]]
    )
    return code, f"{code} {force_str(text, errors='replace')}"
