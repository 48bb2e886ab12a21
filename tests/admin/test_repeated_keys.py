"""Wherever people type JSON, a key that is there twice is refused, since one value would be dropped."""

import pytest
from django.core.exceptions import ValidationError
from django_celery_beat.models import IntervalSchedule, PeriodicTask

from tasks_app.admin.forms.fields import Pairs
from tasks_app.conf import InvalidSetting
from tasks_app.models import ApiToken, Job, WorkerTask
from tasks_app.notifications import mail
from tests.sample.basics import echo
from tests.support.pages import form_of, post

pytestmark = pytest.mark.once

TWICE = '{"value": {"username": "a", "username": "b"}}'
REFUSAL = "twice, and only one of its values could be kept."


def test_an_agents_exclusion(admin_client):
    typed = {"model": "auth.User", "criteria": '{"is_staff": false}', "action": "delete"}
    typed["exclude"] = '{"username": "a", "username": "b"}'
    form = form_of(admin_client, "job/add/") | {f"step-new-{name}": text for name, text in typed.items()}
    form |= {"name": "tidy", "schedule-kind": "manual", "steps": ["new belfry.generic_agent"]}

    assert REFUSAL in post(admin_client, "job/add/", form).text
    assert not Job.objects.exists()


def test_a_tasks_arguments_in_the_admin_and_the_api(admin_client, admin_user, client):
    bearer = {"Authorization": f"Bearer {ApiToken(user=admin_user, name='script').issue()}"}
    body = f'{{"type": "{echo.type}", "arguments": {TWICE}}}'

    assert REFUSAL in post(admin_client, "workertask/add/", {"type": echo.type, "arguments": TWICE}).text
    assert REFUSAL in client.post("/api/v1/tasks", body, "application/json", headers=bearer).text
    assert not WorkerTask.objects.exists()


def test_a_periodic_tasks_arguments(admin_client):
    hourly = IntervalSchedule.objects.create(every=1, period="hours")
    form = {"name": "echo", "task": echo.type, "interval": hourly.pk, "args": "[]", "kwargs": TWICE}

    assert REFUSAL in admin_client.post("/admin/django_celery_beat/periodictask/add/", form).text
    assert not PeriodicTask.objects.exists()


def test_a_setting(settings):
    settings.SCHEDULER_JOB_FAILURE_EMAIL = '{"to": "a@example.com", "to": "b@example.com"}'
    with pytest.raises(InvalidSetting, match="has the key 'to' twice"):
        mail.addresses()


def test_a_commands_environment():
    with pytest.raises(ValidationError, match="'A' is there twice"):
        Pairs().clean("A=1\nA =2")
