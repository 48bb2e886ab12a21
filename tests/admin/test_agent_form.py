"""Whatever is typed for a generic agent gets an answer that names the fault, and never a server error."""

import json
from contextlib import suppress
from html import unescape
from itertools import product

import pytest
from django.contrib.auth.models import User

from tasks_app import jobs
from tasks_app.exceptions import InvalidInput
from tasks_app.models import Job
from tests.support.pages import form_of, post

pytestmark = pytest.mark.django_db

VALUES = [
    5,
    99999,
    -1,
    10**30,
    1e308,
    True,
    None,
    "",
    "x",
    "\0",
    "0001-01-01T00:00+05:00",
    [5, None],
    {"a": 1},
]


@pytest.mark.parametrize(
    ("field", "typed", "told"),
    [
        ("criteria", {"last_login": 5}, "'last_login' cannot be 5. Write a time as text"),
        ("exclude", {"last_login": 5}, "'last_login' cannot be 5. Write a time as text"),
        ("changes", {"last_login": 5}, "'last_login' cannot be 5: Write a time as text"),
        ("criteria", {"last_login__year": 99999}, "'last_login__year' cannot be 99999"),
    ],
)
def test_a_value_that_does_not_fit_its_field_is_named(admin_client, field, typed, told):
    rule = {"criteria": {"id": 1}, "changes": {"is_active": False}, field: typed}
    form = form_of(admin_client, "job/add/agent/") | {
        "name": "tidy",
        "schedule-kind": "manual",
        "key": "first",
    }
    form |= {f"step-first-{name}": json.dumps(value) for name, value in rule.items()}
    form |= {"step-first-model": "auth.User", "step-first-action": "update"}

    assert told in unescape(post(admin_client, "job/add/agent/", form).text)
    assert not Job.objects.exists()
    if field != "changes":
        assert told in unescape(post(admin_client, "job/preview/matches/", form).text)


@pytest.mark.filterwarnings("ignore:DateTimeField .* received a naive")
def test_any_value_is_used_or_refused(admin_user):
    lookups = [
        "",
        "__gt",
        "__in",
        "__range",
        "__contains",
        "__iexact",
        "__year",
        "__year__gte",
        "__date",
        "__hour",
    ]
    fields, used = ["last_login", "id", "username", "is_staff", "groups"], 0

    for field, lookup, value in product(fields, lookups, VALUES):
        with suppress(InvalidInput):
            jobs.GenericAgent("auth.User", {field + lookup: value}, "delete").preview()
            jobs.GenericAgent("auth.User", {"id": 1}, "delete", exclude={field + lookup: value}).preview()
            used += 1
    for field, value in product(fields, VALUES):
        with suppress(InvalidInput):
            jobs.GenericAgent("auth.User", {"id": 1}, "update", changes={field: value}).check()

    assert used > 50
    assert User.objects.count() == 1  # No refusal has broken the transaction.
