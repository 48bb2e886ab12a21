"""The admin's page for workflow runs."""

import re

import pytest
from django.contrib.auth.models import Permission, User
from django.urls import reverse

from tasks_app.models import Tenant
from tests.sample.flows import patient, plain

pytestmark = [pytest.mark.django_db, pytest.mark.once]

LIST = reverse("admin:tasks_app_workflowrun_changelist")


@pytest.fixture
def operator(client):
    client.force_login(User.objects.create_superuser("operator"))
    return client


def page(client, handle):
    return client.get(f"{LIST}{handle.run.pk}/change/")


def headings(response):
    return re.findall("<h2>(.*?)</h2>", response.text)


def act(client, action, handle):
    client.post(LIST, {"action": action, "_selected_action": handle.run.pk, "confirmed": 1})


def test_a_page_shows_the_document_the_wait_and_the_timeline(operator, work):
    handle = patient.start({"seconds": 3600, "note": "<b>bold</b>", "password": "hunter2"})
    assert headings(page(operator, handle)) == ["park", "woken", "Document"]
    work()

    parked = page(operator, handle).text
    assert "It waits for the event “go” until" in parked
    assert "&lt;b&gt;bold&lt;/b&gt;" in parked
    assert "hunter2" not in parked

    handle.send_event("go")
    work()
    assert headings(page(operator, handle)) == ["park", "Event “go”", "woken", "Document"]


def test_the_list_filters_and_searches(operator, work):
    waiting, done = patient.start(), plain.start()
    work()

    def listed(**query):
        return [run.key for run in operator.get(LIST, query).context["cl"].result_list]

    assert listed() == [done.id, waiting.id]
    assert listed(status="waiting") == listed(q=waiting.id) == listed(q=waiting.id[:12]) == [waiting.id]
    assert listed(status="done") == listed(workflow="plain") == [done.id]


def test_runs_are_resumed_and_cancelled(operator, work):
    failed, waiting = plain.start({"failures": 2}), patient.start()
    work()
    assert "ValueError: It broke." in page(operator, failed).text

    act(operator, "resume", failed)
    act(operator, "cancel", waiting)
    work()

    assert (failed.status, waiting.status) == ("done", "cancelled")


def test_a_member_of_a_tenant_sees_no_workflow(client):
    member = User.objects.create_user("member", is_staff=True)
    member.user_permissions.set(Permission.objects.filter(content_type__app_label="tasks_app"))
    client.force_login(member)
    handle = plain.start()
    assert page(client, handle).status_code == 200

    Tenant.objects.create(name="acme").members.add(member)
    act(client, "cancel", handle)

    assert (client.get(LIST).status_code, page(client, handle).status_code) == (403, 403)
    assert handle.status == "pending"
