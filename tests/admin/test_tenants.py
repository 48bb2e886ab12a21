"""What must not cross from one tenant to another, or from the operators to a tenant."""

from datetime import timedelta

import pytest
from django.contrib.auth.models import Group, Permission, User
from django.db.models.functions import Now

from tasks_app import jobs, notifications, testing
from tasks_app.engine import recurrence
from tasks_app.jobs.defining.definitions import move_many
from tasks_app.models import ApiToken, Notification, Recipient, Tenant, Worker, WorkerTask
from tasks_app.operations.accounts import access
from tasks_app.operations.monitoring import health
from tests.sample.basics import add, fail
from tests.support.pages import act, post, read

pytestmark = pytest.mark.django_db

WAYS_TO_LEAVE = {
    "remove": lambda tenant, user: tenant.members.remove(user),
    "clear": lambda tenant, user: tenant.members.clear(),
    "remove from the account": lambda tenant, user: user.belfry_tenants.remove(tenant),
    "clear from the account": lambda tenant, user: user.belfry_tenants.clear(),
    "delete": lambda tenant, user: Tenant.objects.all().delete(),
}


def is_operator(user):
    return access.is_operator(User.objects.get(pk=user.pk))


def fail_with(job, message):
    jobs.run(jobs.update(job, steps=[jobs.Call(fail, message=message)]))
    testing.run_due(allow_failures=True)


@pytest.mark.parametrize("way", WAYS_TO_LEAVE)
@pytest.mark.parametrize("held_by", ["nobody", "group", "account"])
def test_leaving_makes_no_operator_until_somebody_chooses_that(way, held_by):
    all_tenants = Permission.objects.get(codename="access_all_tenants")
    tenant, user = Tenant.objects.create(name="acme"), User.objects.create(username="ada")
    tenant.members.add(user)
    if held_by == "group":
        user.groups.create(name="staff").permissions.add(all_tenants)
    elif held_by == "account":
        user.user_permissions.add(all_tenants)

    WAYS_TO_LEAVE[way](tenant, user)

    assert not is_operator(user)
    user.user_permissions.add(all_tenants)
    assert is_operator(user)


def test_deleting_the_last_tenant_changes_nothing_for_those_outside_it(admin_client):
    outsider, operator = User.objects.create(username="eve"), User.objects.create(username="ops")
    group = Group.objects.create(name="operators")
    group.permissions.add(Permission.objects.get(codename="access_all_tenants"))
    operator.groups.add(group)
    tenant = Tenant.objects.create(name="acme")
    tenant.members.remove(operator)  # It never was one.

    post(admin_client, f"tenant/{tenant.pk}/delete/", {"post": "yes"})

    assert (Tenant.objects.exists(), is_operator(outsider), is_operator(operator)) == (False, False, True)


def test_a_deleted_tenants_mail_still_goes_out(admin_client, mailoutbox):
    tenant = Tenant.objects.create(name="acme")
    job = jobs.define("nightly", steps=[jobs.Call(add, a=1)], tenant=tenant, notify=["acme@example.com"])
    fail_with(job, "Broken")
    jobs.delete(job)

    post(admin_client, f"tenant/{tenant.pk}/delete/", {"post": "yes"})
    notifications.send_pending()

    assert not Tenant.objects.exists()
    assert [mail.to for mail in mailoutbox] == [["acme@example.com"]]


@pytest.mark.parametrize("change", ["tenant", "recipients"])
def test_a_digest_ends_when_its_job_gets_other_readers(settings, change):
    settings.SCHEDULER_FAILURE_MAILS_PER_HOUR = 1
    old, new = (Tenant.objects.create(name=name) for name in ("old", "new"))
    job = jobs.define("nightly", steps=[jobs.Call(add, a=1)], tenant=old, notify=["old@example.com"])
    for _ in range(2):
        fail_with(job, "before")
    if change == "tenant":
        move_many([job], new)
    else:
        jobs.update(job, notify=["new@example.com"])
    for _ in range(2):
        fail_with(job, "afterwards")

    first, second = Notification.objects.filter(kind="digest").order_by("id")
    assert (first.tenant, first.count, first.delivery, "afterwards" in first.body) == (
        old,
        1,
        "pending",
        False,
    )
    assert (second.count, second.delivery, "before" in second.body) == (2, "held", False)
    assert (second.tenant, second.extra_recipients) == (jobs.get(job).tenant, jobs.get(job).notify)


def test_a_member_neither_reads_nor_ends_the_alarm_for_refused_mail(staff, admin_client):
    member = staff("everything", tenant="acme")
    fail_with(jobs.define("nightly", steps=[jobs.Call(add, a=1)], tenant="acme"), "Broken")
    Notification.objects.update(delivery="refused", delivery_error="boss@example.com: 550")
    note = Notification.objects.get()
    Recipient.objects.create(
        notification=note, address="boss@example.com", delivery="refused", send_after=Now()
    )

    for path in "notification/", f"notification/{note.pk}/change/":
        assert ("boss@" in read(member, path), "boss@" in read(admin_client, path)) == (False, True)
    act(member, "notification", "mark_read", note)
    assert not Notification.objects.unread().exists()
    assert health.database_problems() == ["The latest failure mail was refused: boss@example.com: 550"]
    act(admin_client, "notification", "mark_read", note)
    assert health.database_problems() == []


def test_a_member_is_not_told_of_others_tasks_and_exempt_jobs(staff, admin_client, client):
    member = staff("everything", tenant="acme")
    token = ApiToken(user=Tenant.objects.get().members.get(), name="script").issue()
    run = jobs.run(jobs.define("nightly", steps=[jobs.Call(add, a=1)], tenant="acme"))
    WorkerTask.objects.update(due_time=Now() - timedelta(minutes=1))
    Worker.objects.create(id="worker", host="host", pid=1, concurrency=1)
    recurrence.suspend("boss", [jobs.define("system", steps=[jobs.Call(add, a=1)]).pk])

    for path, words in (
        (f"job/{run.job_id}/change/", "The workers of the queue"),
        (f"jobrun/{run.pk}/change/", "The workers of the queue"),
        ("", "1 exempt job"),
        ("", "by boss"),
    ):
        assert (words in read(member, path), words in read(admin_client, path)) == (False, True), words
    for path in f"jobs/{run.job_id}", f"job-runs/{run.pk}":
        answer = client.get(f"/api/v1/{path}", headers={"Authorization": f"Bearer {token}"})
        assert answer.json()["obstacles"] == ["It waits for a free slot."]
