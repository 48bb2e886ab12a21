"""/healthz and /metrics."""

from contextlib import suppress
from http import HTTPStatus
from typing import NotRequired, TypedDict

from django.db import Error
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.views.decorators.http import require_safe

from tasks_app.engine.database import db_errors
from tasks_app.http import callers
from tasks_app.http.deadline import promptly
from tasks_app.operations.accounts import access
from tasks_app.operations.monitoring import health

TEXT = "text/plain; charset=utf-8"


class Health(TypedDict):
    healthy: bool
    problems: NotRequired[list[str]]
    warnings: NotRequired[list[str]]


@callers.endpoint
@require_safe
def healthz(request: HttpRequest) -> HttpResponse:
    try:
        answer = promptly(lambda: _health(request))
    except Error as error:
        if not db_errors.is_transient(error):
            raise
        answer = {"healthy": False}
    return JsonResponse(answer, status=HTTPStatus.OK if answer["healthy"] else HTTPStatus.SERVICE_UNAVAILABLE)


@callers.endpoint
@require_safe
def metrics(request: HttpRequest) -> HttpResponse:
    try:
        return promptly(lambda: _metrics(request))
    except Error as error:
        if not db_errors.is_transient(error):
            raise
        return HttpResponse("The database is not available.\n", TEXT, HTTPStatus.SERVICE_UNAVAILABLE)


def _health(request: HttpRequest) -> Health:
    """Anyone may learn whether all is well. Only an operator learns what is not."""
    problems = health.check()
    answer: Health = {"healthy": not problems}
    with suppress(Error):  # Without the database, nobody can be recognised.
        user = callers.token_owner_or_session(request)
        if user and access.may_monitor(user):
            answer["problems"] = problems
            if warnings := health.warnings():
                answer["warnings"] = warnings
    return answer


def _metrics(request: HttpRequest) -> HttpResponse:
    from tasks_app.http.metrics import CONTENT_TYPE, exposition

    user = callers.token_owner(callers.from_header(request))
    if user is None:
        challenge = {"WWW-Authenticate": "Bearer"}
        return HttpResponse("Give an API token.\n", TEXT, HTTPStatus.UNAUTHORIZED, headers=challenge)
    if not access.may_monitor(user):
        refusal = "This account may not view the jobs of every tenant.\n"
        return HttpResponse(refusal, TEXT, HTTPStatus.FORBIDDEN)
    return HttpResponse(exposition(), CONTENT_TYPE)
