"""The control API: `/.Node/?do=875&login=…&password=…&id=…&action=…`."""

import logging
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

from django.core.exceptions import BadRequest, SuspiciousOperation
from django.db import transaction
from django.db.models import Model
from django.http import HttpRequest, HttpResponse, QueryDict
from django.http.multipartparser import MultiPartParserError

from tasks_app import jobs
from tasks_app.core.notation import parse_id
from tasks_app.engine import db, recurrence
from tasks_app.exceptions import BelfryError, InvalidInput, NotFound, did_you_mean
from tasks_app.http import access
from tasks_app.http.access import Credentials, Forbidden
from tasks_app.http.replies import reply
from tasks_app.jobs.fields import username
from tasks_app.models import Job, Suspension
from tasks_app.models.jobs import tenants_of
from tasks_app.operations import action_log

MODULE = "875"
USE, READ = "tasks_app.use_control_api", "tasks_app.read_control_api"

JOB_ACTIONS: dict[str, tuple[Callable[..., object], str]] = {
    "activate": (jobs.activate, "activated"),
    "deactivate": (jobs.deactivate, "deactivated"),
    "run": (jobs.run, "queued to run"),
}
SCHEDULER_ACTIONS = ("suspend", "resume")
ACTIONS = ("status", *JOB_ACTIONS, *SCHEDULER_ACTIONS)

logger = logging.getLogger("belfry")


@access.endpoint
def control(request: HttpRequest) -> HttpResponse:
    try:
        parameters = _take_parameters(request)
        if request.method not in ("GET", "POST"):
            return reply(HTTPStatus.METHOD_NOT_ALLOWED, "Use GET or POST.", headers={"Allow": "GET, POST"})
        return _act(_caller(request, parameters), parameters)
    except Forbidden as error:
        return reply(HTTPStatus.FORBIDDEN, str(error))
    except NotFound as error:
        return reply(HTTPStatus.NOT_FOUND, str(error))
    except BelfryError as error:
        return reply(HTTPStatus.BAD_REQUEST, str(error))
    except db.OUTAGES as error:
        logger.warning("The control API cannot use the database: %s", error)
        return reply(HTTPStatus.SERVICE_UNAVAILABLE, "The database is not available.")


def _take_parameters(request: HttpRequest) -> QueryDict:
    """Move them out of the request, which error reports and the record of failed logins would quote."""
    try:
        parameters = request.GET.copy()
        parameters.update(request.POST)
        return parameters
    except (BadRequest, MultiPartParserError, SuspiciousOperation):
        raise InvalidInput("The parameters are too many, too long or not form data in UTF-8.") from None
    finally:
        request.GET = request.POST = QueryDict()
        request.META["QUERY_STRING"] = ""
        request.META.update(dict.fromkeys(request.META.keys() & {"RAW_URI", "REQUEST_URI"}, request.path))


def _caller(request: HttpRequest, parameters: QueryDict) -> Any:
    given = Credentials(parameters.get("login", ""), parameters.get("password", ""))
    user = access.authenticate(request, given if given.secret else access.from_header(request))
    if not (user.has_perm(USE) or user.has_perm(READ)):
        raise Forbidden("This account lacks the permission to use the control API.")
    return user


def _act(user: Any, parameters: QueryDict) -> HttpResponse:
    action = _single(parameters, "action").lower() or "status"
    if action in (*JOB_ACTIONS, *SCHEDULER_ACTIONS) and not user.has_perm(USE):
        raise Forbidden("This account may only read the status of jobs.")
    if action in SCHEDULER_ACTIONS and tenants_of(user) is not None:
        raise Forbidden(f"Only an operator may {action} the scheduler, which serves every tenant.")
    if _single(parameters, "do") != MODULE:
        raise InvalidInput(f"The parameter 'do' must be {MODULE}.")
    if action not in ACTIONS:
        raise InvalidInput(f"The action must be one of {', '.join(ACTIONS)}.{did_you_mean(action, ACTIONS)}")
    if action in SCHEDULER_ACTIONS:
        return _switch_scheduler(user, suspend=action == "suspend")
    job = _job(user, _single(parameters, "id"))
    if action == "status":
        return reply(HTTPStatus.OK, f"Status of job {job.pk}.", job)
    verb, done = JOB_ACTIONS[action]
    with transaction.atomic():
        verb(job, by=user)
        _log(user, job, done)
    return reply(HTTPStatus.OK, f"Job {job.pk} was successfully {done}.", jobs.get(job))


def _switch_scheduler(user: Any, *, suspend: bool) -> HttpResponse:
    done = "suspended" if suspend else "resumed"
    with db.transaction():
        if recurrence.suspend(by=username(user)) if suspend else recurrence.resume():
            _log(user, Suspension.objects.latest("id"), done)
    return reply(HTTPStatus.OK, f"The scheduler was successfully {done}.")


def _single(parameters: QueryDict, name: str) -> str:
    values = {value.strip() for value in parameters.getlist(name)}
    if len(values) > 1:
        raise InvalidInput(f"The parameter {name!r} was given more than once, with different values.")
    return values.pop() if values else ""


def _job(user: Any, given: str) -> Job:
    if (job_id := parse_id(given)) is None:
        raise InvalidInput("The parameter 'id' must be the number of a job.")
    if job := Job.objects.visible_to(user).with_next_run().filter(pk=job_id).first():
        return job
    raise NotFound(f"There is no job {job_id}.")


def _log(user: Any, subject: Model, done: str) -> None:
    message = f"{done.capitalize()} through the control API."
    logger.info("%s %s, by %r: %s", type(subject).__name__, subject.pk, username(user), message)
    action_log.record(user, [subject], message)
