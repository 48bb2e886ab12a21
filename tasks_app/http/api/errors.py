"""Every refusal in one shape."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from http import HTTPStatus
from typing import Any

from django.core.exceptions import RequestDataTooBig, SuspiciousOperation
from django.db import Error
from django.http import HttpRequest, HttpResponse, JsonResponse
from ninja import NinjaAPI
from ninja.errors import AuthenticationError, HttpError, ValidationError
from pydantic import BaseModel

from tasks_app.engine.database import db_errors
from tasks_app.exceptions import InvalidInput, LimitReached, NotFound, WrongState
from tasks_app.http.callers import Forbidden

STATUSES: dict[type[Exception], HTTPStatus] = {
    SuspiciousOperation: HTTPStatus.BAD_REQUEST,
    Forbidden: HTTPStatus.FORBIDDEN,
    NotFound: HTTPStatus.NOT_FOUND,
    WrongState: HTTPStatus.CONFLICT,
    RequestDataTooBig: HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
    InvalidInput: HTTPStatus.UNPROCESSABLE_ENTITY,
    LimitReached: HTTPStatus.TOO_MANY_REQUESTS,
}
MOST_FAULTS = 20

logger = logging.getLogger("belfry")


class Fault(BaseModel):
    field: str
    message: str


class Refusal(BaseModel):
    detail: str
    errors: list[Fault]


def or_refusal(answer: Any, *statuses: int) -> dict[int | frozenset[int], Any]:
    """The responses of an operation, for its description."""
    refusals = frozenset({*map(int, STATUSES.values()), 401, 503})
    return {frozenset(statuses or [200]): answer, refusals: Refusal}


@contextmanager
def blaming(field: str, kind: type[Exception] | tuple[type[Exception], ...] = InvalidInput) -> Iterator[None]:
    """Name the field whose value Belfry refuses in this block."""
    try:
        yield
    except kind as error:
        raise ValidationError([{"loc": (field,), "msg": str(error)}]) from None


def handle(api: NinjaAPI) -> None:
    for kind, status in STATUSES.items():
        api.add_exception_handler(kind, partial(_refuse, status))
    api.add_exception_handler(Error, _outage)
    api.add_exception_handler(AuthenticationError, _unknown_caller)
    api.add_exception_handler(HttpError, _unreadable)
    api.add_exception_handler(ValidationError, _invalid)


def _refuse(status: HTTPStatus, request: HttpRequest, error: object) -> HttpResponse:
    return _reply(status, str(error))


def _outage(request: HttpRequest, error: Any) -> HttpResponse:
    if not db_errors.is_transient(error):
        raise error
    logger.warning("The JSON API cannot use the database: %s", error)
    return _reply(HTTPStatus.SERVICE_UNAVAILABLE, "The database is not available.")


def _unknown_caller(request: HttpRequest, error: object) -> HttpResponse:
    response = _reply(HTTPStatus.UNAUTHORIZED, "Give a valid API token, as in 'Authorization: Bearer TOKEN'.")
    response["WWW-Authenticate"] = "Bearer"
    return response


def _unreadable(request: HttpRequest, error: Any) -> HttpResponse:
    return _faulty(
        HTTPStatus.BAD_REQUEST, [Fault(field="body", message=f"It is not JSON: {error.__cause__}")]
    )


def _invalid(request: HttpRequest, error: Any) -> HttpResponse:
    faults = [Fault(field=_field(each["loc"]), message=each["msg"]) for each in error.errors[:MOST_FAULTS]]
    return _faulty(HTTPStatus.UNPROCESSABLE_ENTITY, faults)


def _field(location: Sequence[str | int]) -> str:
    """Pydantic's location begins with the part of the request, and the view's name for that part."""
    source, *path = map(str, location)
    path = path[1:] if path[:1] == [source] else path
    return ".".join(path) or source


def _faulty(status: HTTPStatus, faults: list[Fault]) -> HttpResponse:
    return _reply(status, "; ".join(f"{each.field}: {each.message}" for each in faults), faults)


def _reply(status: HTTPStatus, detail: str, faults: Sequence[Fault] = ()) -> HttpResponse:
    return JsonResponse(Refusal(detail=detail, errors=[*faults]).model_dump(), status=status)
