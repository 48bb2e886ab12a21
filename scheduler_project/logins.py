"""Turning away a client after too many failed logins, and letting it back in."""

import math
from http import HTTPStatus
from typing import Any

from axes.backends import AxesStandaloneBackend
from axes.helpers import get_client_ip_address, get_client_username
from axes.models import AccessAttempt
from axes.utils import reset
from django.conf import settings
from django.db.models import Max
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.utils import timezone


class Throttle(AxesStandaloneBackend):
    def authenticate(self, request: HttpRequest | None, **credentials: Any) -> None:
        # A script or a test has no request, which django-axes would treat as an error.
        if request is not None:
            super().authenticate(request, **credentials)


def locked_out(
    request: HttpRequest, response: HttpResponse, credentials: dict[str, str] | None
) -> HttpResponse:
    username = get_client_username(request, credentials)
    attempts = AccessAttempt.objects.filter(username=username, ip_address=get_client_ip_address(request))
    last = attempts.aggregate(time=Max("attempt_time"))["time"] or timezone.now()
    until = last + settings.AXES_COOLOFF_TIME
    context = {
        "username": username,
        "until": until,
        "minutes": max(math.ceil((until - timezone.now()).total_seconds() / 60), 1),
    }
    return render(request, "locked_out.html", context, status=HTTPStatus.TOO_MANY_REQUESTS)


class UnlockOnNewPassword:
    """It is among the password validators because Django tells those, and nobody else, of a new password."""

    def validate(self, password: str, user: Any = None) -> None:
        pass

    def get_help_text(self) -> str:
        return "A new password ends a lock-out."

    def password_changed(self, password: str, user: Any) -> None:
        reset(username=user.get_username())
