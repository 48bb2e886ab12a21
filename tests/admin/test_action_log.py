"""The action log has what was done, to accounts too, and nothing that was refused."""

import getpass
from io import StringIO

from django.contrib.auth.models import Group, Permission, User
from django.core.management import call_command
from django_celery_beat.models import IntervalSchedule, PeriodicTask

from tasks_app import jobs
from tasks_app.models import ApiToken, LoggedAction, Tenant
from tasks_app.operations.acting import starts
from tests.sample.basics import add
from tests.support.pages import post

PASSWORD = "a long new password"


def entries():
    return list(LoggedAction.objects.order_by("id").values_list("account", "subject", "message"))


def test_a_periodic_task_that_is_not_run_is_not_logged(admin_client):
    daily = IntervalSchedule.objects.create(every=1, period="days")
    rows = [
        PeriodicTask.objects.create(name=task, task=task, args="[1]", interval=daily)
        for task in ("no.such.task", add.type)
    ]

    answers = [
        admin_client.post(
            "/admin/django_celery_beat/periodictask/",
            {"action": "run_tasks", "_selected_action": row.pk},
            follow=True,
        ).text
        for row in rows
    ]

    assert ("Nothing was enqueued" in answers[0], "Enqueued 1 task" in answers[1]) == (True, True)
    assert entries() == [("admin", str(rows[1]), "Run selected tasks.")]


def test_a_request_that_queues_no_run_is_not_logged(admin_user):
    job = jobs.define("nightly", steps=[jobs.Call(add, a=1)])

    for _ in range(3):  # The first starts, and the second waits for it.
        starts.run_job(admin_user, job)

    assert job.runs.count() == len(entries()) == 2


def test_each_way_to_set_a_password_is_logged(admin_client, monkeypatch):
    monkeypatch.setattr(getpass, "getpass", lambda prompt: PASSWORD)
    call_command("createsuperuser", username="ada", email="", interactive=False, stdout=StringIO())
    call_command("changepassword", "ada", stdout=StringIO())
    theirs = f"/admin/auth/user/{User.objects.get(username='ada').pk}/password/"
    admin_client.post(theirs, {"password1": PASSWORD, "password2": PASSWORD, "usable_password": "true"})
    for old in "wrong", "password":
        fields = {"old_password": old, "new_password1": PASSWORD, "new_password2": PASSWORD}
        admin_client.post("/admin/password_change/", fields)

    assert entries() == [
        ("the command line", "ada", "Added. Superuser status: yes."),
        ("the command line", "ada", "Changed password."),
        ("admin", "ada", "Changed password."),
        ("admin", "admin", "Changed password."),
    ]


def test_tokens_are_logged_however_they_are_made(admin_client):
    ada = User.objects.create_user("ada")

    call_command("apitoken", "create", "ada", name="deploys", stdout=StringIO())
    call_command("apitoken", "revoke", ApiToken.objects.get().pk, stdout=StringIO())
    post(admin_client, "apitoken/add/", {"name": "monitor", "user": ada.pk})

    assert entries() == [
        ("the command line", "deploys", "Added. It acts as ada."),
        ("the command line", "deploys", "Revoked."),
        ("admin", "monitor", "Added. It acts as ada."),
    ]


def test_an_entry_says_what_changed_in_a_group_an_account_and_a_tenant(admin_client):
    viewing, adding = (Permission.objects.get(codename=name) for name in ("view_job", "add_job"))
    ada = User.objects.create_user("ada")

    admin_client.post("/admin/auth/group/add/", {"name": "night", "permissions": viewing.pk})
    group = Group.objects.get()
    admin_client.post(f"/admin/auth/group/{group.pk}/change/", {"name": "day", "permissions": adding.pk})
    account = {"username": "ada", "is_active": "on", "is_superuser": "on", "groups": group.pk}
    joined = {"date_joined_0": "2027-01-01", "date_joined_1": "09:00"}
    admin_client.post(f"/admin/auth/user/{ada.pk}/change/", account | joined)
    post(admin_client, "tenant/add/", {"name": "acme", "members": "ada"})
    post(admin_client, f"tenant/{Tenant.objects.get().pk}/change/", {"name": "acme", "members": ""})

    assert [message.partition(". ")[2] for _, _, message in entries()] == [
        "Permissions added: Can view job.",
        "It was called “night”. Permissions added: Can add job. Permissions removed: Can view job.",
        "Superuser status: yes. Groups added: day.",
        "Members added: ada.",
        "Members removed: ada.",
    ]
