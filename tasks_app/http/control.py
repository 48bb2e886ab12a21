"""The control API: `/.Node/?do=875&login=…&password=…&id=…&action=…`."""

import logging
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus

from django.core.exceptions import BadRequest, SuspiciousOperation
from django.db import Error
from django.http import HttpRequest, HttpResponse, QueryDict
from django.http.multipartparser import MultiPartParserError

from tasks_app import jobs
from tasks_app.core.notation import parse_id
from tasks_app.engine.database import db_errors
from tasks_app.exceptions import BelfryError, InvalidInput, NotFound, WrongState, did_you_mean
from tasks_app.http import callers
from tasks_app.http.callers import Credentials, Forbidden
from tasks_app.http.replies import reply
from tasks_app.models import Job
from tasks_app.operations.accounts import access
from tasks_app.operations.acting import actions, starts, switches

MODULE = "875"
VIA = " through the control API"

JOB_ACTIONS: dict[str, tuple[Callable[[access.User, Job], object], str]] = {
    "activate": (lambda user, job: actions.activate_jobs.perform(user, [job], VIA), "activated"),
    "deactivate": (lambda user, job: actions.deactivate_jobs.perform(user, [job], VIA), "deactivated"),
    "run": (lambda user, job: starts.run_job(user, job, VIA), "queued to run"),
}
SCHEDULER_ACTIONS = {
    "suspend": (switches.suspend_scheduler, "suspended"),
    "resume": (switches.resume_scheduler, "resumed"),
}
ACTIONS = ("status", *JOB_ACTIONS, *SCHEDULER_ACTIONS)

logger = logging.getLogger("belfry")


@callers.endpoint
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
    except Error as error:
        if not db_errors.is_transient(error):
            raise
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


def _caller(request: HttpRequest, parameters: QueryDict) -> access.User:
    given = Credentials(parameters.get("login", ""), parameters.get("password", ""))
    user = callers.authenticate(request, given if given.secret else callers.from_header(request))
    if not (access.may(user, access.USE_CONTROL_API) or access.may(user, access.READ_CONTROL_API)):
        raise Forbidden("This account lacks the permission to use the control API.")
    return user


def _act(user: access.User, parameters: QueryDict) -> HttpResponse:
    action = _single(parameters, "action").lower() or "status"
    if action in (*JOB_ACTIONS, *SCHEDULER_ACTIONS) and not access.may(user, access.USE_CONTROL_API):
        raise Forbidden("This account may only read the status of jobs.")
    if action in SCHEDULER_ACTIONS and not access.is_operator(user):
        raise Forbidden(f"Only an operator may {action} the scheduler, which serves every tenant.")
    if _single(parameters, "do") != MODULE:
        raise InvalidInput(f"The parameter 'do' must be {MODULE}.")
    if action not in ACTIONS:
        raise InvalidInput(f"The action must be one of {', '.join(ACTIONS)}.{did_you_mean(action, ACTIONS)}")
    if action in SCHEDULER_ACTIONS:
        switch, done = SCHEDULER_ACTIONS[action]
        with suppress(WrongState):  # A script may repeat itself.
            switch(user, VIA)
        return _done(user, f"The scheduler was successfully {done}.")
    job = _job(user, _single(parameters, "id"))
    if action == "status":
        return reply(HTTPStatus.OK, f"Status of job {job.pk}.", job)
    verb, done = JOB_ACTIONS[action]
    verb(user, job)
    return _done(user, f"Job {job.pk} was successfully {done}.", jobs.get(job))


def _done(user: access.User, message: str, job: Job | None = None) -> HttpResponse:
    logger.info("For %r%s: %s", user.get_username(), VIA, message)
    return reply(HTTPStatus.OK, message, job)


def _single(parameters: QueryDict, name: str) -> str:
    values = {value.strip() for value in parameters.getlist(name)}
    if len(values) > 1:
        raise InvalidInput(f"The parameter {name!r} was given more than once, with different values.")
    return values.pop() if values else ""


def _job(user: access.User, given: str) -> Job:
    if (job_id := parse_id(given)) is None:
        raise InvalidInput("The parameter 'id' must be the number of a job.")
    if job := access.visible(user, Job.objects.with_next_run()).filter(pk=job_id).first():
        return job
    raise NotFound(f"There is no job {job_id}.")
