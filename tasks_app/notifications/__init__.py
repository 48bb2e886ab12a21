"""Telling people about failures.

The `observer` sees every final outcome and finds its subject among the `subjects`. `alerts` decides what to
say, in the `wording` that is free of secrets, and stores it in the transaction that settles the task. A
worker then gives each notification its `recipients`, and sees to the `delivery` of a `mail` to each
address and a message to each of the `alert_urls`.
"""

from tasks_app.notifications.delivery import problems, send_pending
from tasks_app.notifications.observer import (
    Notice,
    ongoing,
    report_failure,
    report_lasting,
    report_warning,
    report_warnings,
)
from tasks_app.notifications.sender import is_mail_configured, send_test_mail
from tasks_app.notifications.subjects import Subject, describer, type_scope

__all__ = [
    "Notice",
    "Subject",
    "describer",
    "is_mail_configured",
    "ongoing",
    "problems",
    "report_failure",
    "report_lasting",
    "report_warning",
    "report_warnings",
    "send_pending",
    "send_test_mail",
    "type_scope",
]
