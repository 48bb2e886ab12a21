"""The database's time for pages, since the times on them are the database's and this host's may be wrong."""

from datetime import datetime

from asgiref.local import Local
from django.core.signals import request_started
from django.dispatch import receiver
from django.utils import timezone

from tasks_app.engine.database import db

_request = Local()


def now() -> datetime:
    """Ask the database once for each request, however many times its page shows."""
    if getattr(_request, "skew", None) is None:
        _request.skew = db.now() - timezone.now()
    moment: datetime = timezone.now() + _request.skew
    return moment


@receiver(request_started)
def _forget(**_: object) -> None:
    _request.skew = None
