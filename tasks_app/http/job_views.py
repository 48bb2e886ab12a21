"""The list of job instances and the live status of jobs, as JSON."""

from collections.abc import Callable, Mapping
from http import HTTPStatus

from django.db import Error
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.views.decorators.http import require_safe

from tasks_app.engine.database import db_errors
from tasks_app.exceptions import InvalidInput
from tasks_app.http import callers
from tasks_app.jobs import records
from tasks_app.operations.accounts import access


@callers.endpoint
@require_safe
def instances(request: HttpRequest) -> HttpResponse:
    def answer(user: access.User) -> Mapping[str, object]:
        return records.instance_list(user, offset=_number(request, "offset"), limit=_number(request, "limit"))

    return _reply(request, "tasks_app.view_jobrun", answer)


@callers.endpoint
@require_safe
def status(request: HttpRequest) -> HttpResponse:
    return _reply(request, "tasks_app.view_job", records.scheduler_status)


def _reply(
    request: HttpRequest, permission: str, answer: Callable[[access.User], Mapping[str, object]]
) -> HttpResponse:
    try:
        user = callers.token_owner_or_session(request)
        if user is None or not user.is_authenticated:
            challenge = {"WWW-Authenticate": "Bearer"}
            return _refusal(HTTPStatus.UNAUTHORIZED, "Log in, or give an API token.", challenge)
        if not access.may(user, permission):
            return _refusal(HTTPStatus.FORBIDDEN, f"This account lacks the permission {permission}.")
        return JsonResponse(answer(user))
    except InvalidInput as error:
        return _refusal(HTTPStatus.BAD_REQUEST, str(error))
    except Error as error:
        if not db_errors.is_transient(error):
            raise
        return _refusal(HTTPStatus.SERVICE_UNAVAILABLE, "The database is not available.")


def _refusal(code: HTTPStatus, message: str, headers: dict[str, str] | None = None) -> HttpResponse:
    return JsonResponse({"success": False, "message": message}, status=code, headers=headers)


def _number(request: HttpRequest, name: str) -> int:
    text = request.GET.get(name, "").strip()
    try:
        return int(text or 0)
    except ValueError:
        raise InvalidInput(f"The {name} must be a whole number, not {text!r:.80}.") from None
