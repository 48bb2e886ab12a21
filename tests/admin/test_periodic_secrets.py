import json
from html import unescape

import pytest
from django.utils import timezone
from django_celery_beat.models import ClockedSchedule, IntervalSchedule, PeriodicTask

from tasks_app import testing
from tasks_app.engine.enqueueing.enqueue import enqueue
from tasks_app.engine.tasks.new_tasks import NewTask
from tasks_app.models import Notification, TaskRun
from tests.sample.admin_pages import connect
from tests.sample.basics import add
from tests.support.pages import form_of, read

pytestmark = pytest.mark.once

BEAT = "/admin/django_celery_beat/"
CALLS = [{"args": '["ada", "hunter2"]'}, {"kwargs": '{"user": "ada", "password": "hunter2"}'}]


def periodic(name="sync", **fields):
    if "clocked" not in fields:
        fields["interval"] = IntervalSchedule.objects.create(every=1, period="days")
    return PeriodicTask.objects.create(name=name, task=connect.name, **fields)


@pytest.mark.parametrize("call", [*CALLS, {"args": '["ada", "hunter2", "one too many"]'}])
def test_no_page_shows_a_periodic_tasks_password(call, admin_client, staff):
    often = periodic(headers='{"token": "hunter3"}', **call)
    clocked = ClockedSchedule.objects.create(clocked_time=timezone.now())
    periodic("once", clocked=clocked, one_off=True, **call)
    viewer = staff("view_periodictask", "view_intervalschedule", "view_clockedschedule")

    for client in admin_client, viewer:
        for page in (
            f"periodictask/{often.pk}",
            f"intervalschedule/{often.interval_id}",
            f"clockedschedule/{clocked.pk}",
        ):
            text = read(client, f"{BEAT}{page}/change/")
            assert ("hunter" in text, '"ada", ' in text, "********" in text) == (False, True, True), page
    read(viewer, f"{BEAT}periodictask/?kwargs__contains=hunt", 400)


@pytest.mark.parametrize("call", CALLS)
def test_the_form_keeps_a_masked_password_where_it_was(call, admin_client):
    [(field, stored)] = call.items()
    path = f"{BEAT}periodictask/{periodic(**call).pk}/change/"
    form = form_of(admin_client, path)
    [shown] = form[field]
    swapped = '["********", "ada"]' if field == "args" else '{"user": "********", "password": "ada"}'

    for change in {field: swapped}, {"task": add.type}:
        page = unescape(admin_client.post(path, form | change).text)
        assert ("Type it again" in page, "hunter2" in page) == (True, False)
    assert admin_client.post(path, form).status_code == 302
    assert getattr(PeriodicTask.objects.get(), field) == stored
    admin_client.post(path, form | {field: shown.replace("ada", "bob")})
    assert getattr(PeriodicTask.objects.get(), field) == stored.replace("ada", "bob")


def test_a_periodic_task_cannot_be_given_one_of_belfrys_own_types(staff):
    editor, path = staff("change_periodictask"), f"{BEAT}periodictask/{periodic().pk}/change/"
    page = editor.post(path, form_of(editor, path) | {"task": "belfry.publish_to_celery"})
    assert "take a further permission" in page.text


def test_a_password_that_was_stored_by_position_is_neither_shown_nor_mailed(admin_client):
    data = json.dumps({"__celery__": {"args": ["ada", "hunter2"], "headers": {}}})
    task_id = enqueue(NewTask(connect.name, data))
    assert "hunter2" not in read(admin_client, f"workertask/{task_id}/change/")

    [run] = testing.run_due(allow_failures=True)
    note = Notification.objects.get()
    assert "ada cannot get in with ********" in run.error
    assert "hunter2" not in f"{run.traceback} {note.body} {note.facts}"

    # As the first release left them.
    TaskRun.objects.update(error="Not with hunter2", traceback="Not with hunter2")
    Notification.objects.update(body=f"Command: {data}")
    pages = ["taskrun/", f"taskrun/{run.pk}/change/", f"workertask/add/?like={run.pk}"]
    for page in *pages, f"notification/{note.pk}/change/":
        text = read(admin_client, page)
        assert ("hunter2" in text, "********" in text) == (False, True), page
