"""Who is calling."""

from base64 import b64decode
from collections.abc import Callable
from copy import copy
from typing import Any, NamedTuple

from django.apps import apps
from django.conf import settings
from django.contrib import auth
from django.contrib.auth.decorators import login_not_required
from django.db.transaction import non_atomic_requests
from django.http import HttpRequest, HttpResponse
from django.views.decorators.cache import never_cache
from django.views.decorators.csrf import csrf_exempt
from django.views.decorators.debug import sensitive_variables

from tasks_app.exceptions import BelfryError
from tasks_app.models import ApiToken

View = Callable[..., HttpResponse]


class Forbidden(BelfryError):
    """The caller is unknown, or may not do this."""


class Credentials(NamedTuple):
    login: str = ""
    secret: str = ""  # A password or an API token.


def endpoint(view: View) -> View:
    """Mark a view that checks its own callers, and that must answer while the database is down."""
    return non_atomic_requests(login_not_required(csrf_exempt(never_cache(sensitive_variables()(view)))))


def from_header(request: HttpRequest) -> Credentials:
    scheme, _, value = request.headers.get("Authorization", "").strip().partition(" ")
    if scheme.lower() in ("bearer", "token"):
        return Credentials(secret=value)
    if scheme.lower() != "basic":
        return Credentials()
    try:
        login, _, secret = b64decode(value).decode().partition(":")
    except ValueError:
        return Credentials()
    return Credentials(login, secret)


def token_owner(credentials: Credentials) -> Any:
    """Return the user whose token was given, or None. A login is optional, but must be that user's."""
    user = ApiToken.objects.owner_of(credentials.secret.strip()) if credentials.secret else None
    return user if user and credentials.login.strip() in ("", user.get_username()) else None


def token_owner_or_session(request: HttpRequest) -> Any:
    return token_owner(from_header(request)) or getattr(request, "user", None)


def authenticate(request: HttpRequest, credentials: Credentials) -> Any:
    """Return the user whose token or password was given, or raise Forbidden.

    Tokens cannot be guessed, so they pass a lockout: whoever guesses at a password stops no automation.
    """
    if user := token_owner(credentials):
        return user
    login = credentials.login.strip()
    if not credentials.secret:
        raise Forbidden("Give a login and a password, or an API token.")
    if not login or "\0" in login:
        raise Forbidden("The login, password or token is wrong.")
    if not _logins_are_throttled():
        raise Forbidden("This site takes only API tokens, as it does not throttle logins with django-axes.")
    attempt = copy(request)  # Axes flags the request, and its middleware would then replace the reply.
    if user := auth.authenticate(attempt, username=login, password=credentials.secret):
        return user
    if getattr(attempt, "axes_locked_out", False):
        raise Forbidden("Too many logins have failed. Try again later, or use an API token.")
    raise Forbidden("The login, password or token is wrong.")


def _logins_are_throttled() -> bool:
    if not (apps.is_installed("axes") and settings.AXES_ENABLED) or settings.AXES_ONLY_ADMIN_SITE:
        return False
    from axes.backends import AxesStandaloneBackend

    return isinstance(auth.get_backends()[0], AxesStandaloneBackend)
