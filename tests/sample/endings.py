"""Celery tasks and middleware for the ways in which a call can end, and what follows."""

import logging
from contextlib import contextmanager

from celery import shared_task
from django.utils import translation

from tasks_app import Middleware
from tests.support import journal


class Language(Middleware):
    """The example of the docs."""

    @contextmanager
    def enqueue(self, call):
        call.headers["language"] = translation.get_language()
        yield

    def attempt(self, task):
        return translation.override(task.headers.get("language"))


class NoSums(Middleware):
    def enqueue(self, call):
        if call.type.endswith(".plus"):
            raise PermissionError("No sums today.")
        return super().enqueue(call)


@shared_task
def speak(*_):
    journal.note("spoke", language=translation.get_language())


@shared_task(bind=True)
def speak_later(self, *_):
    journal.note("spoke", language=translation.get_language())


class SoldOut(Exception):
    pass


@shared_task(throws=(SoldOut,))
def sell(expected):
    raise SoldOut("No seat is left.") if expected else KeyError("seat")


@shared_task
def log_in(user, password):
    logger = logging.getLogger("shop")
    logger.warning("Trying %s with %s", user, password)
    try:
        raise ValueError(f"Wrong: {password}")
    except ValueError:
        logger.exception("No luck")
    return f"Welcome, {password}"


@shared_task
def check(password):
    raise PermissionError(password)
