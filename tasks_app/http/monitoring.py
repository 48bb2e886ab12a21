"""/healthz and /metrics."""

from contextlib import suppress
from http import HTTPStatus
from typing import Any

from django.db import Error as DatabaseError
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.views.decorators.http import require_safe

from tasks_app.engine import db
from tasks_app.http import access
from tasks_app.http.deadline import promptly
from tasks_app.models.jobs import tenants_of
from tasks_app.operations import health

TEXT = "text/plain; charset=utf-8"


@access.endpoint
@require_safe
def healthz(request: HttpRequest) -> HttpResponse:
    try:
        answer = promptly(lambda: _health(request))
    except db.OUTAGES:
        answer = {"healthy": False}
    return JsonResponse(answer, status=HTTPStatus.OK if answer["healthy"] else HTTPStatus.SERVICE_UNAVAILABLE)


@access.endpoint
@require_safe
def metrics(request: HttpRequest) -> HttpResponse:
    try:
        return promptly(lambda: _metrics(request))
    except db.OUTAGES:
        return HttpResponse("The database is not available.\n", TEXT, HTTPStatus.SERVICE_UNAVAILABLE)


def _health(request: HttpRequest) -> dict[str, Any]:
    """Anyone may learn whether all is well. Only an operator learns what is not."""
    problems = health.check()
    answer: dict[str, Any] = {"healthy": not problems}
    with suppress(DatabaseError):  # Without the database, nobody can be recognised.
        user = access.token_owner(access.from_header(request)) or getattr(request, "user", None)
        if user and _sees_everything(user):
            answer["problems"] = problems
    return answer


def _metrics(request: HttpRequest) -> HttpResponse:
    from tasks_app.http import gauges

    user = access.token_owner(access.from_header(request))
    if user is None:
        challenge = {"WWW-Authenticate": "Bearer"}
        return HttpResponse("Give an API token.\n", TEXT, HTTPStatus.UNAUTHORIZED, headers=challenge)
    if not _sees_everything(user):
        refusal = "This account may not view the jobs of every tenant.\n"
        return HttpResponse(refusal, TEXT, HTTPStatus.FORBIDDEN)
    return HttpResponse(gauges.exposition(), gauges.CONTENT_TYPE)


def _sees_everything(user: Any) -> bool:
    return bool(user.has_perm("tasks_app.view_job")) and tenants_of(user) is None
