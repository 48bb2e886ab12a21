"""Sending one notification to one recipient, which is a mail address or the name of an alert URL."""

from collections.abc import Iterable
from contextlib import closing

from django.utils import timezone

from tasks_app.exceptions import BelfryError, InvalidInput
from tasks_app.models import Notification
from tasks_app.notifications import alert_urls, mail
from tasks_app.notifications.mailer import Mailer, ServerUnavailable, describe


def can_send() -> bool:
    return mail.has_server() or bool(alert_urls.by_name())


def is_mail_configured() -> bool:
    """Whether every failure goes out: there is a way to send, and somebody to send to."""
    return bool(everybody())


def everybody(extra_addresses: object = ()) -> list[str]:
    addresses = mail.addresses(extra_addresses) if mail.has_server() else []
    return list(dict.fromkeys([*addresses, *alert_urls.by_name()]))


def send(mailer: Mailer, notification: Notification, address: str) -> None:
    if alert_urls.is_name(address):
        alert_urls.send(notification, address)
    elif mail.has_server():
        mailer.send(mail.compose(notification), address)
    else:
        raise ServerUnavailable(mail.NO_SERVER)


def send_test_mail(to: str | Iterable[str] = ()) -> list[str]:
    """Send a mail at once, by default to all who get failure mail. Return them, if it went to them all."""
    if not can_send():
        raise BelfryError(mail.NO_SERVER)
    if not (addresses := mail.parse_addresses(to) if to else everybody()):
        raise InvalidInput(f"{to!r} is not a mail address." if to else mail.NO_RECIPIENT)
    test = Notification(
        id=0,
        subject_key="test",
        title="Scheduler Test Mail",
        body="Belfry can send you its failure mail.",
        created_at=timezone.now(),
    )
    failures: dict[str, str] = {}
    with closing(Mailer()) as mailer:
        for address in (each for each in addresses if each not in failures):
            try:
                send(mailer, test, address)
            except ServerUnavailable as error:
                later = addresses[addresses.index(address) :]
                alike = [each for each in later if alert_urls.is_name(each) == alert_urls.is_name(address)]
                failures |= dict.fromkeys(alike, describe(error))
            except Exception as error:  # Each mail back end has errors of its own.
                failures[address] = describe(error)
    if failures:
        causes = "; ".join(f"{address}: {cause}" for address, cause in failures.items())
        reached = ", ".join(address for address in addresses if address not in failures)
        raise BelfryError(f"The test mail could not be sent to {causes}. It went to {reached or 'nobody'}.")
    return addresses
