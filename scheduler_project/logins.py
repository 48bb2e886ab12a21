"""The authentication backend that turns away a client after too many failed logins."""

from typing import Any

from axes.backends import AxesStandaloneBackend
from django.http import HttpRequest


class Throttle(AxesStandaloneBackend):
    def authenticate(self, request: HttpRequest | None, **credentials: Any) -> None:
        # A script or a test has no request, which django-axes would treat as an error.
        if request is not None:
            super().authenticate(request, **credentials)
