import pytest
from django.contrib.admin.models import LogEntry

from tasks_app import jobs, testing
from tasks_app.engine import queues, recurrence
from tasks_app.models import Job, JobRun, Notification, TaskRun, Tenant, WorkerTask
from tests.sample.basics import add, echo, fail
from tests.support.pages import ROOT, act, confirm, form_of, post, read

pytestmark = pytest.mark.once

WRITER = ("view", "operate", "add_job", "change_job", "delete_job")
OPERATORS_PAGES = ["workertask/", "workertask/add/", "futuretask/", "taskrun/", "recurrenttask/", "queue/"]
OPERATORS_PAGES += ["worker/", "beat/", "tenant/", "tenant/add/", "job/actions/"]


def failed_run(name, tenant=None):
    if tenant:
        Tenant.objects.get_or_create(name=tenant)
    run = jobs.run(jobs.define(name, schedule="0 3 * * *", steps=[jobs.Call(fail)], tenant=tenant))
    testing.run_due(allow_failures=True)
    return run


def with_step(form, kind, **fields):
    typed = {f"step-new-{name}": value for name, value in fields.items()}
    return form | {"name": "mine", "schedule-kind": "manual", "steps": [f"new {kind}"], **typed}


def test_a_viewer_is_offered_nothing_and_can_do_nothing(staff):
    run, waiting, viewer = failed_run("nightly"), add.enqueue(1), staff("view")

    assert "Run now" not in read(viewer, f"job/{run.job_id}/change/")
    assert "Suspend" not in read(viewer, "")
    for action in "run_now", "deactivate", "delete_selected":
        act(viewer, "job", action, run.job_id, post="yes")
    act(viewer, "jobrun", "resume", run)
    act(viewer, "workertask", "cancel", waiting.id, confirmed="")
    for path in "queue/", "workertask/add/", "job/add/", f"job/{run.job_id}/edit/", "notification/test-mail/":
        assert post(viewer, path, {"switch": "suspend"}).status_code == 403

    assert (Job.objects.get().version, JobRun.objects.get().status) == (1, "failed")
    assert (waiting.status, recurrence.suspension(), LogEntry.objects.count()) == ("waiting", None, 0)


def test_operating_does_not_include_editing(staff):
    job, operator = failed_run("nightly").job, staff("view", "operate")

    assert "Queued “nightly”" in act(operator, "job", "run_now", job)
    read(operator, f"job/{job.pk}/edit/", 403)
    read(operator, f"job/{job.pk}/delete/", 403)


def test_the_overview_shows_only_what_the_user_may_list(staff):
    failed_run("nightly")
    add.using(queue="payroll").enqueue(1)

    page = read(staff("view_worker"), "")

    assert "No worker is running" in page
    assert "nightly" not in page
    assert "payroll" not in page
    assert "No beat is running" not in page
    assert "No beat is running" in read(staff("view_beat"), "")
    assert "nightly" not in read(staff("delete_job"), "")


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("belfry.shell", {"command": "date"}),
        ("call", {"type": "belfry.shell", "arguments": '{"command": "date"}'}),
        ("call", {"type": "belfry.command", "arguments": '{"command": "check"}'}),
    ],
)
def test_a_privileged_step_takes_its_own_permission(staff, kind, fields):
    writer, trusted = staff(*WRITER), staff(*WRITER, "write_privileged_steps")
    form = with_step(form_of(writer, "job/add/"), kind, **fields)

    assert "take a further permission" in post(writer, "job/add/", form).text
    assert not Job.objects.exists()
    post(trusted, "job/add/", form)
    assert Job.objects.get().name == "mine"


def test_a_privileged_step_cannot_be_edited_restored_or_previewed_without_it(staff):
    writer = staff(*WRITER)
    job = jobs.define("backup", steps=[jobs.Shell("date")])
    for path in f"job/{job.pk}/edit/", f"job/{job.pk}/delete/", "job/add/agent/", "job/preview/matches/":
        assert post(writer, path, {"post": "yes"}).status_code == 403

    jobs.update(job, steps=[jobs.Call(add, a=1)])
    assert "take a further permission" in post(writer, f"job/{job.pk}/restore/1/from/2/").text
    assert jobs.get(job).version == 2


def test_a_privileged_task_may_be_retried_as_it_was_but_not_written(staff):
    operator = staff("view", "operate")
    jobs.Shell("exit 1").as_task().enqueue(command="exit 1")
    [run] = testing.run_due(allow_failures=True)

    for path in "workertask/add/", f"workertask/add/?like={run.pk}":
        typed = {"type": "belfry.shell", "arguments": '{"command": "date"}'}
        assert "take a further permission" in post(operator, path, typed).text
        assert "exit 1" not in operator.get(ROOT + path).text
    assert not WorkerTask.objects.exists()

    act(operator, "taskrun", "retry", run)
    assert WorkerTask.objects.get().data == {"command": "exit 1"}


def test_a_member_sees_and_touches_only_its_tenant(staff):
    own, *others = failed_run("ours", "acme"), failed_run("theirs", "globex"), failed_run("systems")
    member = staff("everything", "view_logentry", tenant="acme")

    for path in "", "?summaries", "job/", "jobrun/", "notification/", "job/?tenant=globex":
        page = read(member, path)
        assert ("ours" in page.replace("hours", "")) == ("globex" not in path), path
        assert "theirs" not in page
        assert "systems" not in page
    for path in [*OPERATORS_PAGES, f"taskrun/{TaskRun.objects.last().pk}/change/"]:
        read(member, path, 403)
    for path in "queue/", "notification/test-mail/":
        assert post(member, path, {"switch": "suspend"}).status_code == 403
    for run in others:
        note = Notification.objects.get(run_id=run.pk)
        for page in "change", "edit", "history":
            read(member, f"job/{run.job_id}/{page}/", 404)
        read(member, f"jobrun/{run.pk}/change/", 404)
        read(member, f"notification/{note.pk}/change/", 404)
        assert post(member, f"job/{run.job_id}/restore/1/from/1/").status_code == 404
        read(member, f"job/{run.job_id}/delete/", 404)
    for model, action in ("jobrun", "resume"), ("job", "deactivate"), ("notification", "mark_read"):
        confirm(member, act(member, model, action, 0, select_across="1", index="0"))
        act(member, model, action, 0, confirmed="", counted=",".join(map(str, range(1000))))

    assert dict(Job.objects.values_list("name", "is_active")) == {
        "ours": False,
        "theirs": True,
        "systems": True,
    }
    assert list(JobRun.objects.unfinished()) == [own]
    assert Notification.objects.unread().count() == 2


def test_a_members_job_belongs_to_its_tenant_and_pauses_no_other(staff):
    others = [failed_run("target", "globex").job, failed_run("target").job]
    member = staff(*WRITER, tenant="acme")
    form = with_step(form_of(member, "job/add/"), "belfry.pause", job="target")

    for tenant in "globex", "":
        post(member, "job/add/", form | {"tenant": tenant})
    assert not Job.objects.filter(name="mine").exists()
    assert "There is no job" in post(member, "job/add/", form).text
    own_target = jobs.define("target", steps=[jobs.Call(add, a=1)], tenant="acme")
    post(member, "job/add/", form)
    Job.objects.filter(pk=own_target.pk).update(name="gone")  # A delete is refused while a step names it.
    run = jobs.run(jobs.get("mine", tenant="acme"))
    testing.run_due(allow_failures=True)

    assert "There is no job 'target'" in jobs.get_run(run).error
    assert all(jobs.get(job).is_active for job in others)


def test_leaving_the_last_tenant_shows_nothing_rather_than_everything(staff):
    runs = [failed_run("payroll", "acme"), failed_run("systems")]
    leaver = staff(*WRITER, tenant="acme")
    Tenant.objects.get().members.clear()

    for path in "", "job/", "jobrun/", "notification/", "/jobs/status/", "/jobs/instances/":
        page = read(leaver, path)
        assert ("payroll" in page, "systems" in page) == (False, False), path
    for path in *OPERATORS_PAGES, "job/add/":
        read(leaver, path, 403)
    for run in runs:
        read(leaver, f"job/{run.job_id}/change/", 404)
    assert "Your account is in no tenant" in read(leaver, "")
    everything = read(staff("view", "access_all_tenants"), "job/")
    assert ("payroll" in everything, "systems" in everything) == (True, True)


def test_a_member_calls_only_the_tasks_that_are_open_to_tenants(staff, settings):
    member = staff(*WRITER, tenant="acme")
    form = with_step(form_of(member, "job/add/"), "call", type=add.type, arguments='{"a": 1}')

    assert "is not open to tenants" in post(member, "job/add/", form).text
    assert add.type not in post(member, "job/add/", form | {"step-new-type": add.type[:-1]}).text
    assert not Job.objects.exists()

    settings.SCHEDULER_TENANT_TASK_TYPES = add.type[:-1] + "*"
    post(member, "job/add/", form)
    job = jobs.update(Job.objects.get(), steps=[jobs.Call(fail)])
    read(member, f"job/{job.pk}/edit/", 403)
    job = jobs.update(job, steps=[jobs.Call(add, a=2)])
    assert "is not open to tenants" in post(member, f"job/{job.pk}/restore/2/from/3/").text


def test_a_member_cannot_choose_a_queue_a_priority_or_a_limit(staff, settings):
    member = staff(*WRITER, tenant="acme")
    form = with_step(form_of(member, "job/add/"), "belfry.pause", job="mine")
    wishes = {"queue": "host.db1", "priority": 9, "max_running": 9, "timeout": "9h", "attempts": 3}
    typed = {f"{part}-{name}": value for part in ("options", "options-new") for name, value in wishes.items()}

    post(member, "job/add/", form | typed)

    job = Job.objects.get()
    assert ("options-attempts" in form, "options-queue" in form) == (True, False)
    assert job.options == job.steps[0]["options"] == {"attempts": 3}
    settings.SCHEDULER_TENANT_OPTIONS = "priority"
    post(member, "job/add/", form | typed | {"name": "urgent"})
    assert jobs.get("urgent", tenant="acme").options == {"priority": 9}


def test_a_member_keeps_an_operators_options_but_cannot_move_or_restore_them(staff, settings):
    settings.SCHEDULER_TENANT_TASK_TYPES = [add.type, fail.type]
    member = staff(*WRITER, tenant="acme")
    job = jobs.define("mine", steps=[jobs.Call(add, a=1).using(priority=9)], queue="acme", tenant="acme")
    path = f"job/{job.pk}/edit/"
    form = form_of(member, path)

    moved = form | {"step-0-type": fail.type, "step-0-arguments": ""}
    assert "only an operator may set" in post(member, path, moved).text
    post(member, path, form | {"description": "Edited.", "options-queue": "default"})
    edited = jobs.get(job)
    assert (edited.version, edited.options, edited.steps) == (2, {"queue": "acme"}, job.steps)

    jobs.update(job, queue="slow")
    assert "only an operator may set" in post(member, f"job/{job.pk}/restore/1/from/3/").text
    assert jobs.get(job).version == 3


def test_a_step_outside_a_job_takes_the_further_permission(staff):
    typed = {"type": "belfry.nats", "arguments": '{"subject": "tenant.2.orders"}'}

    assert "take a further permission" in post(staff("view", "operate"), "workertask/add/", typed).text
    assert not WorkerTask.objects.exists()


@pytest.mark.parametrize(("owner_step", "is_offered"), [(None, True), (0, False)])
def test_retry_is_offered_unless_the_task_is_a_step(staff, owner_step, is_offered):
    fail.enqueue()
    [run] = testing.run_due(allow_failures=True)
    TaskRun.objects.update(owner_kind="periodic", owner_id=1, owner_step=owner_step)

    assert ('value="retry"' in read(staff("view", "operate"), f"taskrun/{run.pk}/change/")) == is_offered


def test_the_first_tenant_cannot_be_added_by_one_whom_it_would_shut_out(staff):
    read(staff("view", "add_tenant"), "tenant/add/", 403)
    read(staff("view", "add_tenant", "access_all_tenants"), "tenant/add/")


def test_a_tenant_takes_members_by_name_and_is_not_deleted_from_under_them(admin_client, django_user_model):
    ada = django_user_model.objects.create_user("ada")

    assert "There is no account" in post(admin_client, "tenant/add/", {"name": "acme", "members": "bob"}).text
    post(admin_client, "tenant/add/", {"name": "acme", "members": " ada \r\n"})
    tenant = Tenant.objects.get(members=ada)
    assert form_of(admin_client, f"tenant/{tenant.pk}/change/")["members"] == ["ada"]
    assert "Member: ada" in post(admin_client, f"tenant/{tenant.pk}/delete/", {"post": "yes"}).text
    assert Tenant.objects.exists()


def test_switches_work_and_are_logged(admin_client):
    post(admin_client, "queue/", {"switch": "pause", "queue": "mail"})
    post(admin_client, "queue/", {"switch": "suspend"})
    assert (queues.is_paused("mail"), recurrence.suspension().by) == (True, "admin")
    assert "suspended already" in post(admin_client, "queue/", {"switch": "suspend"}).text
    assert "holds a space" in post(admin_client, "queue/", {"switch": "pause", "queue": "a b"}).text

    post(admin_client, "queue/", {"switch": "unpause", "queue": "mail"})
    response = admin_client.post(ROOT + "queue/", {"switch": "resume", "next": "//elsewhere.invalid/"})
    assert (queues.is_paused("mail"), recurrence.suspension(), response.url) == (False, None, ROOT + "queue/")

    log = read(admin_client, "job/actions/")
    for line in (
        "Paused the queue “mail”",
        "Resumed the queue",
        "Suspended the scheduler",
        "Resumed the scheduler",
    ):
        assert log.count(line) >= 1
    assert LogEntry.objects.count() == 4


def test_the_forms_for_a_call_hide_a_secret_inside_an_argument_and_keep_it(staff):
    writer, url = staff(*WRITER), "postgres://me:hunter2@db/shop"
    job = jobs.define("report", steps=[jobs.Call(echo, value={"url": url, "rows": 1})])
    cancelled = echo.enqueue(value={"url": url, "rows": 1})
    cancelled.cancel()  # After a success the history would no longer have the secret.
    run = cancelled.run

    for path, field in (
        (f"workertask/add/?like={run.pk}", "arguments"),
        (f"job/{job.pk}/edit/", "step-0-arguments"),
    ):
        form = form_of(writer, path)
        [shown] = form[field]
        assert "hunter2" not in shown
        assert "Type it again" in post(writer, path, form | {field: shown.replace("@db", "@other")}).text
        post(writer, path, form | {field: shown.replace('"rows": 1', '"rows": 2')})

    kept = {"value": {"url": url, "rows": 2}}
    assert WorkerTask.objects.get().data == jobs.get(job).steps[0]["data"] == kept


def test_a_member_cannot_copy_an_operators_options_to_further_steps(staff, settings):
    settings.SCHEDULER_TENANT_TASK_TYPES = [add.type]
    member = staff(*WRITER, tenant="acme")
    job = jobs.define("mine", steps=[jobs.Call(add, a=1).using(priority=9)], tenant="acme")
    path = f"job/{job.pk}/edit/"

    page = post(member, path, form_of(member, path) | {"steps": ["0 call", "0 call"]}).text

    assert (jobs.get(job).version, "only an operator may set" in page) == (1, True)
