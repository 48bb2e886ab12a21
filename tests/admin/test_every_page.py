"""The rule that holds for all pages of the shipped admin, also those of Django and of other apps."""

from datetime import timedelta
from importlib import import_module
from types import SimpleNamespace

import pytest
from axes.models import AccessAttempt, AccessFailureLog, AccessLog
from django.apps import apps
from django.contrib import admin
from django.contrib.admin.models import DELETION, LogEntry
from django.contrib.auth.models import Group, Permission, User
from django.core import serializers
from django.db import connection
from django.urls import reverse
from django.utils import timezone
from django_celery_beat import models as beat

from tasks_app import jobs, testing
from tasks_app.models import ApiToken, LoggedAction, Tenant, WorkerTask
from tests.sample.basics import add, fail
from tests.support.pages import read

pytestmark = pytest.mark.once

OPEN_TO_MEMBERS = {"job", "jobrun", "notification", "apitoken"}
PERIODIC = "/admin/django_celery_beat/periodictask/"


@pytest.fixture
def pages(db):
    """Every registered page with its address, and rows that belong to no tenant."""
    reverse("admin:index")  # The URLs load the pages.
    jobs.run(jobs.define("nightly", schedule="@daily", steps=[jobs.Call(fail)]))
    testing.run_due(allow_failures=True)
    add.enqueue(1)
    add.using(run_after=timedelta(hours=1)).enqueue(1)
    interval = beat.IntervalSchedule.objects.create(every=1, period="days")
    for enabled in True, False:
        name = f"report {enabled}"
        beat.PeriodicTask.objects.create(name=name, task=add.type, interval=interval, enabled=enabled)
    beat.CrontabSchedule.objects.create()
    beat.ClockedSchedule.objects.create(clocked_time=timezone.now())
    Group.objects.create(name="operators")
    ApiToken(user=User.objects.create_user("ada"), name="deploys").issue()
    AccessAttempt.objects.create(username="ada", failures_since_start=1)
    AccessAttempt.objects.update(attempt_time=timezone.now() - timedelta(days=1))
    AccessLog.objects.create(username="ada")
    AccessFailureLog.objects.create(username="ada")
    return {
        admin.site.get_model_admin(model): f"/admin/{model._meta.app_label}/{model._meta.model_name}/"
        for model in apps.get_models()
        if admin.site.is_registered(model)
    }


def everything_stored():
    return [
        serializers.serialize("python", model._base_manager.order_by("pk")) for model in apps.get_models()
    ]


def try_every_action(client, page, url):
    ids = [pk for pk in page.model._base_manager.values_list("pk", flat=True) if isinstance(pk, int)]
    for action in [*(page.actions or ()), "delete_selected"]:
        client.post(url, {"action": action, "_selected_action": ids, "post": "yes", "confirmed": ""})
    for path in ["add/", *(f"{pk}/{verb}/" for pk in ids[:1] for verb in ("change", "delete", "password"))]:
        client.post(url + path, {"post": "yes", "name": "mine"})


def test_a_viewer_sees_every_page_and_changes_nothing(pages, staff):
    viewer = staff(
        *Permission.objects.filter(codename__startswith="view_").values_list("codename", flat=True)
    )
    before = everything_stored()

    for page, url in pages.items():
        offered = viewer.get(url).context.get("action_form")
        # Whoever sees tokens sees only their own, and may revoke those.
        assert offered is None or page.model is ApiToken, url
        try_every_action(viewer, page, url)

    assert everything_stored() == before


def test_a_member_with_every_permission_reaches_nothing_outside_its_tenant(pages, staff):
    member = staff(*Permission.objects.values_list("codename", flat=True), tenant="acme")
    before = everything_stored()
    offered = read(member, "/admin/") + read(member, "job/")  # The latter has the tabs of its section.

    for page, url in pages.items():
        is_open = page.opts.model_name in OPEN_TO_MEMBERS
        assert (member.get(url).status_code, url in offered) == ((200, True) if is_open else (403, False)), (
            url
        )
        for pk in page.model._base_manager.values_list("pk", flat=True)[:1]:
            for verb in "change", "history", "delete":
                assert member.get(f"{url}{pk}/{verb}/").status_code != 200, url
        if page.model is not ApiToken:  # It may make tokens of its own.
            try_every_action(member, page, url)
    read(member, "/admin/autocomplete/?app_label=tasks_app&model_name=tenant&field_name=members", 403)

    assert {page.opts.app_label for page in pages} == {"auth", "axes", "django_celery_beat", "tasks_app"}
    assert everything_stored() == before


@pytest.mark.parametrize("permission", ["change_periodictask", "operate"])
def test_an_action_of_another_app_works_for_those_who_may_and_is_logged(pages, staff, permission):
    row = beat.PeriodicTask.objects.get(enabled=True)

    staff("view_periodictask", permission).post(
        PERIODIC, {"action": "disable_tasks", "_selected_action": row.pk}
    )

    assert not beat.PeriodicTask.objects.filter(enabled=True).exists()
    entry = LoggedAction.objects.get()
    assert (entry.kind, entry.subject, entry.message) == (
        "periodic task",
        str(row),
        "Disable selected tasks.",
    )
    assert WorkerTask.objects.count() == 1


def test_the_log_has_changes_to_accounts_and_outlives_them(admin_client, staff):
    staff("view", "operate").post("/admin/tasks_app/queue/", {"switch": "suspend"})
    leaver, permission = User.objects.latest("id"), Permission.objects.get(codename="operate")
    admin_client.post("/admin/auth/group/add/", {"name": "night shift"})
    group = f"/admin/auth/group/{Group.objects.get(name='night shift').pk}/change/"
    admin_client.post(group, {"name": "night shift", "permissions": permission.pk})
    admin_client.post(f"/admin/auth/user/{leaver.pk}/delete/", {"post": "yes"})

    assert not User.objects.filter(pk=leaver.pk).exists()
    assert list(LoggedAction.objects.order_by("id").values_list("account", "kind", "message")) == [
        (leaver.username, "suspension", "Suspended the scheduler."),
        ("admin", "group", "Added."),
        ("admin", "group", f"Changed Permissions. Permissions added: {permission.name}."),
        ("admin", "user", "Deleted."),
    ]
    assert f"<td>{leaver.username}</td>" in read(admin_client, "job/actions/")


def test_the_upgrade_copies_what_the_admin_had_logged(admin_user):
    migration = import_module("tasks_app.migrations.0005_history")
    LogEntry.objects.log_actions(admin_user.pk, [admin_user], 2, [{"changed": {"fields": ["Groups"]}}])
    LogEntry.objects.log_actions(admin_user.pk, [Tenant(id=1, name="acme")], DELETION)

    migration.copy_admin_log(apps, SimpleNamespace(connection=connection))

    first, second = LogEntry.objects.order_by("id").values_list("action_time", flat=True)
    assert list(
        LoggedAction.objects.order_by("id").values_list("time", "account", "kind", "subject", "message")
    ) == [
        (first, "admin", "user", "admin", "Changed Groups."),
        (second, "admin", "tenant", "acme", "Deleted."),
    ]
