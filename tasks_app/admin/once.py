"""A form acts once, however often a double click or a reload sends it.

Django masks the CSRF token anew for every page that it draws, so the token and the fields together tell a
repeat from a second request that is meant. That takes nothing of a view or of its template.
Where forms.js sends a newer token, that of the page comes along as `page_token`.
"""

import time
from collections.abc import Callable
from datetime import timedelta
from hashlib import sha256

from django.contrib import messages
from django.db import IntegrityError, transaction
from django.db.models.functions import Now
from django.http import HttpRequest, HttpResponseBase, HttpResponseRedirect
from django.utils.html import conditional_escape
from django.utils.safestring import mark_safe

from tasks_app.engine.database import db
from tasks_app.models import Submission

KEPT = timedelta(days=7)
PATIENCE_SECONDS = 20.0
REPEATED = "That form had been sent before, so it was not carried out again."
UNFINISHED = "It is still at work, or was cut short. The action log says how far it got."


def once(request: HttpRequest, view: Callable[[], HttpResponseBase], home: str) -> HttpResponseBase:
    """A view has acted if it redirects, or if it calls `has_acted`. Any other answer may be had again."""
    if "csrfmiddlewaretoken" not in request.POST:
        return view()
    fields = dict(request.POST.lists())
    if page_token := fields.pop("page_token", None):
        fields["csrfmiddlewaretoken"] = page_token
    key = sha256(repr((request.user.pk, request.path, sorted(fields.items()))).encode()).hexdigest()
    stored, deadline = Submission.objects.filter(key=key), time.monotonic() + PATIENCE_SECONDS
    while not _begin(key):
        if (first := stored.first()) and (first.location or time.monotonic() > deadline):
            return _repeat(request, first, home)
        time.sleep(0.05)
    try:
        response = view()
    except Exception:
        if not db.in_transaction():  # Otherwise the row is rolled back with the request's work.
            stored.update(location=home)
        raise
    if acted := vars(response).get("belfry_acted"):
        stored.update(**acted)
    elif response.has_header("Location"):
        stored.update(location=response["Location"], messages=pending_messages(request))
    else:
        stored.delete()
    Submission.objects.filter(created_at__lt=Now() - KEPT).delete()
    return response


def has_acted(response: HttpResponseBase, location: str, message: str) -> None:
    """For a page that is the answer to its form: where a repeat leads, and what it is told."""
    vars(response)["belfry_acted"] = {"location": location, "messages": [(messages.WARNING, _html(message))]}


def _begin(key: str) -> bool:
    try:
        with transaction.atomic():
            Submission.objects.create(key=key, messages=[(messages.WARNING, _html(UNFINISHED))])
    except IntegrityError:
        return False
    return True


def pending_messages(request: HttpRequest) -> list[tuple[int, str]]:
    """As HTML, since some of Django's hold links."""
    storage = messages.get_messages(request)
    pending = [(each.level, _html(each.message)) for each in storage]
    storage.used = False  # type: ignore[union-attr]
    return pending


def _html(text: str) -> str:
    return "".join(conditional_escape(text))  # A plain string, which JSON can hold.


def _repeat(request: HttpRequest, first: Submission, home: str) -> HttpResponseBase:
    """After a double click the browser shows only this answer, so it says what the first one said."""
    pending = pending_messages(request)
    for level, text in first.messages:
        if (level, text) not in pending:
            messages.add_message(request, level, mark_safe(text))
    messages.info(request, REPEATED)
    return HttpResponseRedirect(first.location or home)
