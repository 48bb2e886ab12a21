"""Getting in, the groups that Belfry ships, and removing accounts and tenants."""

import re

import pytest
from django.contrib.auth.models import Group, User
from django.core.management import call_command
from django.test import Client

from tasks_app import jobs, testing
from tasks_app.models import ApiToken, Job, Tenant
from tests.sample.basics import add
from tests.support.pages import act, confirm, post, read

STEPS = [jobs.Call(add, a=1)]


@pytest.mark.quick_on_sqlite
def test_a_lock_out_says_how_long_it_lasts_and_ends_with_a_new_password(admin_user, client):
    def log_in(password):
        return client.post("/admin/login/", {"username": "admin", "password": password})

    assert "Forgotten your password?" in client.get("/admin/login/").text
    refusal = [log_in("guess") for _ in range(5)][-1]
    assert refusal.status_code == log_in("password").status_code == 429
    assert re.search(r"another 15 minutes, until \d\d:\d\d UTC", refusal.text)

    admin_user.set_password("a new one")
    admin_user.save()

    assert log_in("a new one").status_code == 302


@pytest.mark.once
def test_a_refusal_says_why_and_leads_on(admin_client, staff):
    gone = read(admin_client, "jobrun/77/change/", 404)
    closed = read(staff("view_job"), "taskrun/77/change/", 403)
    expired = Client(enforce_csrf_checks=True).post("/admin/login/").text

    assert ("may have been deleted or purged" in gone, "Go to the job runs" in gone) == (True, True)
    assert "lacks the permission" in closed
    assert "That form has expired" in expired
    for page in closed, expired, read(admin_client, "/admin/nowhere/", 404):
        assert "Go to the start page" in page


@pytest.mark.once
def test_each_group_allows_more_than_the_one_before(staff):
    job = jobs.define("nightly", steps=STEPS)
    call_command("scheduler", "groups")
    allowed = []
    for name in "Viewer", "Operator", "Author":
        member = staff()
        User.objects.latest("id").groups.add(Group.objects.get(name=f"Belfry {name}"))
        page = read(member, f"job/{job.pk}/change/")
        read(member, "/admin/django_celery_beat/periodictask/")
        allowed.append(("Run now" in page, ">Edit<" in page))

    assert allowed == [(False, False), (True, False), (True, True)]
    Group.objects.get(name="Belfry Author").permissions.clear()
    call_command("scheduler", "groups")
    assert not Group.objects.get(name="Belfry Author").permissions.exists()


@pytest.mark.once
def test_migrate_makes_the_groups_once_so_that_they_stay_renamed_or_deleted(cluster, tmp_path):
    program = """
import scheduler_project.setup
from django.contrib.auth.models import Group
from django.core.management import call_command

call_command("migrate", verbosity=0)
Group.objects.filter(name="Belfry Viewer").update(name="Support")
Group.objects.filter(name="Belfry Author").delete()
call_command("migrate", verbosity=0)
print(*Group.objects.order_by("name"), sep=", ")
"""
    ran = cluster.python(program, {"SCHEDULER_HOME": tmp_path, "DATABASE_URL": None})

    assert ran.stdout == "Belfry Operator, Support\n", ran.stderr


@pytest.mark.quick_on_sqlite
def test_the_first_tenant_warns_of_whom_it_shuts_out(admin_client, staff):
    staff("view_job", "access_all_tenants"), staff("view_job")
    blinded = User.objects.latest("id").username

    assert f"will see nothing here: {blinded}." in post(admin_client, "tenant/add/", {"name": "acme"}).text
    assert not Tenant.objects.exists()
    post(admin_client, "tenant/add/", {"name": "acme", "understood": "on"})
    assert Tenant.objects.exists()


def test_a_job_moves_to_a_tenant_which_can_be_deleted_after_it(admin_client, staff):
    member, acme = staff("everything", tenant="acme"), Tenant.objects.get()
    jobs.define("taken", steps=STEPS, tenant=acme)
    moving = [jobs.define(name, schedule="@daily", steps=STEPS) for name in ("report", "taken")]
    run = jobs.run(moving[0])

    page = confirm(admin_client, act(admin_client, "job", "move", *moving), tenant=acme.pk)

    assert ("Moved “report”." in page, "Skipped “taken”: the name is taken there." in page) == (True, True)
    assert ">acme</a>" in read(member, "jobrun/")
    assert "Move to a tenant" not in read(member, "job/")
    confirm(admin_client, act(admin_client, "job", "delete", *acme.jobs.all()))
    acme.members.clear()
    assert "Run that is not over" in post(admin_client, f"tenant/{acme.pk}/delete/", {"post": "yes"}).text
    testing.run_due()
    post(admin_client, f"tenant/{acme.pk}/delete/", {"post": "yes"})
    assert (Tenant.objects.count(), Job.objects.count(), jobs.get_run(run).status) == (0, 1, "succeeded")


@pytest.mark.quick_on_sqlite
def test_an_account_takes_its_tokens_with_it(admin_client):
    leaver = User.objects.create_user("ada", is_active=False)
    token = ApiToken(user=leaver, name="deploys")
    token.issue()
    assert "account inactive" in read(admin_client, "apitoken/")
    assert post(admin_client, f"apitoken/{token.pk}/delete/", {"post": "yes"}).status_code == 403

    admin_client.post(f"/admin/auth/user/{leaver.pk}/delete/", {"post": "yes"})

    assert (User.objects.filter(username="ada").count(), ApiToken.objects.count()) == (0, 0)
