"""Guarantee 11: the admin does what it showed, once, and reports what happened."""

from datetime import timedelta

import pytest
from django.contrib.sessions.models import Session
from playwright.sync_api import expect

from tasks_app import jobs, testing
from tasks_app.core.masking import SHOWN_HEADER
from tasks_app.engine import control
from tasks_app.models import ApiToken, FutureTask, JobRun, TaskRun, WorkerTask
from tasks_app.operations.reading import task_rows
from tests.sample.basics import add, fail
from tests.support.browser import meanwhile, press
from tests.support.pages import act, confirm, form_of, post, read
from tests.support.statements import round_trips

LATER = add.using(run_after=timedelta(hours=1))
# Two requests at the same moment, as from a browser that runs no script.
SEND_TWICE = """async (button) => {
    const body = new URLSearchParams(new FormData(button.form, button));
    const send = () => fetch(button.form.getAttribute("action") ?? "", { method: "POST", body });
    return Promise.all([send(), send()].map(async (response) => (await response).text()));
}"""


def test_a_double_click_and_a_reload_act_once(in_browser):
    job = jobs.define("nightly", steps=[jobs.Call(add, a=1)], overlap="allow")

    def visit(page):
        page.goto("workertask/add/")
        page.get_by_label("Task type").fill("tasks_app.hello")
        answers = page.get_by_role("button", name="Enqueue").evaluate(SEND_TWICE)
        assert all("tasks_app.hello #" in answer for answer in answers)
        page.goto(f"job/{job.pk}/change/")
        page.get_by_role("button", name="Run now").evaluate(SEND_TWICE)
        assert meanwhile(JobRun.objects.count) == 1
        page.reload()
        page.get_by_role("button", name="Run now").dblclick()
        expect(page.locator("tbody th a")).to_have_count(2)
        page.goto("apitoken/add/")
        page.get_by_label("Name").fill("deploys")
        press(page, "Save")
        expect(page.get_by_text("Copy it now")).to_be_visible()
        page.reload()
        expect(page.get_by_text("A token is shown only once")).to_be_visible()
        press(page, "Revoke")
        press(page, "Yes, revoke")
        expect(page.locator("h1 .badge")).to_have_text("revoked")

    in_browser(visit)
    hellos = WorkerTask.objects.filter(type="tasks_app.hello")
    assert (hellos.count(), JobRun.objects.count(), ApiToken.objects.count()) == (1, 2, 1)


def test_back_brings_a_form_as_it_was_and_ticks_no_other_rows(in_browser):
    job = jobs.define("nightly", steps=[jobs.Shell("echo one"), jobs.Shell("echo two")])
    add.enqueue_many([{"a": 1}] * 2)

    def leave_and_return(page, change=lambda: None):
        page.get_by_role("link", name="Inbox").click()
        expect(page.locator("h1")).to_have_text("Inbox")
        meanwhile(change)
        page.go_back()

    def commands(page):
        return (
            page.locator("#steps").get_by_label("Command").evaluate_all("all => all.map(each => each.value)")
        )

    def visit(page):
        page.goto("job/add/")
        press(page, "Shell")
        page.locator(".step").get_by_label("Command").fill("echo new")
        leave_and_return(page)
        assert commands(page) == ["echo new"]

        page.goto(f"job/{job.pk}/edit/")
        page.locator(".step").last.get_by_label("Move up").click()
        leave_and_return(page, lambda: jobs.update(job, description="Theirs."))
        assert commands(page) == ["echo two", "echo one"]
        press(page, "Save")
        expect(page.get_by_text("is at version 2, not 1")).to_be_visible()
        assert meanwhile(lambda: jobs.get(job).description) == "Theirs."

        page.goto(f"job/{job.pk}/edit/")
        page.fill("#id_description", "Mine.")
        meanwhile(lambda: jobs.delete(job))
        press(page, "Save")
        expect(page.get_by_text("was deleted while you were editing")).to_be_visible()
        press(page, "Save as a new job")
        expect(page.get_by_text("as version 1")).to_be_visible()

        page.goto("workertask/")
        page.locator(".action-select").first.check()
        leave_and_return(page, lambda: add.enqueue(2))
        expect(page.locator(".action-select")).to_have_count(3)
        expect(page.locator(".action-select:checked")).to_have_count(0)

        page.goto("workertask/all/")
        meanwhile(Session.objects.all().delete)
        expect(page.get_by_text("Your session has ended")).to_be_visible()

    in_browser(visit)
    assert (jobs.get("nightly").description, len(jobs.get("nightly").steps)) == ("Mine.", 2)


def test_a_confirmation_acts_on_what_it_counted(admin_client):
    stays, falls_due, ends = LATER.enqueue_many([{"a": 1}] * 3)
    question = act(admin_client, "futuretask", "cancel", 0, select_across="1", index="0")
    assert "Cancel: 3 future tasks?" in question
    newcomer = LATER.enqueue(2)
    control.hasten([falls_due.id])
    ends.cancel()

    answer = confirm(admin_client, question)

    assert "Cancelled 2 future tasks." in answer
    assert "Skipped 1 future task: over already." in answer
    assert [each.status for each in (stays, falls_due, newcomer)] == ["cancelled", "cancelled", "scheduled"]


@pytest.mark.once
def test_a_task_that_succeeds_while_it_is_cancelled_is_not_called_cancelled(admin_client, monkeypatch):
    def let_it_finish(ids):
        testing.run_due()
        return {*ids}

    handle = add.enqueue(1)
    monkeypatch.setattr(control, "cancel_live", let_it_finish)

    assert "may yet finish" in act(admin_client, "workertask", "cancel", handle.id, confirmed="")
    assert handle.status == "succeeded"


@pytest.mark.once
def test_a_task_that_is_put_off_while_it_is_looked_for_is_found(db, monkeypatch):
    handle, look = fail.using(attempts=2, backoff=3600).enqueue(), WorkerTask.objects.filter

    def look_too_late(*conditions):
        monkeypatch.undo()
        testing.run_due(allow_failures=True)
        return look(*conditions)

    monkeypatch.setattr(WorkerTask.objects, "filter", look_too_late)

    assert [task.pk for task in task_rows.live_tasks([handle.id])] == [handle.id]


@pytest.mark.once
def test_a_form_that_was_refused_can_be_sent_again(admin_client):
    form = form_of(admin_client, "workertask/add/") | {"type": add.type, "arguments": '{"a": 1}'}
    form |= {"options-maximum_parallel_instances": 1}
    blocker = add.using(maximum_parallel_instances=1).enqueue(1)
    assert "is limited to 1" in post(admin_client, "workertask/add/", form).text

    blocker.cancel()

    assert "Enqueued" in post(admin_client, "workertask/add/", form).text


def test_each_reason_for_skipping_is_counted(admin_client):
    add.enqueue_many([{"a": 1}] * 2), fail.enqueue_many([{}] * 5)
    runs = testing.run_due(allow_failures=True)
    control.retry_many(TaskRun.objects.filter(status="failed").values_list("pk", flat=True)[:3])

    page = act(admin_client, "taskrun", "retry", *runs)

    for told in (
        "Retried 2 task runs.",
        "Skipped 2 task runs: succeeded.",
        "Skipped 3 task runs: retried already.",
    ):
        assert told in page


@pytest.mark.quick_on_sqlite
def test_a_run_that_is_held_or_not_made_is_not_called_started(admin_client):
    job = jobs.define("nightly", steps=[jobs.Call(fail)])
    runs = []
    for _ in range(3):
        runs.append(jobs.run(job))
        testing.run_due(allow_failures=True)

    page = act(admin_client, "jobrun", "run_again", *runs)
    assert ("Repeated “nightly #" in page, "Skipped 2 job runs: such a run is waiting" in page) == (
        True,
        True,
    )
    assert "Queued “nightly” behind an earlier run." in act(admin_client, "job", "run_now", job)
    assert "Skipped “nightly”: such a run is waiting already." in act(admin_client, "job", "run_now", job)
    assert job.runs.count() == 5

    jobs.deactivate(job)
    assert 'value="resume"' not in read(admin_client, f"jobrun/{runs[0].pk}/change/")
    assert "the job is inactive" in act(admin_client, "jobrun", "resume", runs[0])
    assert jobs.get_run(runs[0]).status == "failed"


def test_an_edited_task_takes_the_place_of_the_one_that_failed(admin_client):
    fail.using(attempts=2).enqueue("old")
    first, last = testing.run_due(allow_failures=True)
    path = f"workertask/add/?like={last.pk}"
    page = read(admin_client, f"taskrun/{first.pk}/change/")
    assert (path in page, 'value="retry"' in page, f'value="{last.pk}"' in page) == (True, True, True)
    mine, theirs = (form_of(admin_client, path) | {"arguments": '{"message": "new"}'} for _ in range(2))

    post(admin_client, path, mine)

    assert "has been retried already" in post(admin_client, path, theirs).text
    assert "retried already" in act(admin_client, "taskrun", "retry", last)
    assert WorkerTask.objects.get().data == {"message": "new"}
    assert f"retried as #{WorkerTask.objects.get().pk}" in read(admin_client, "taskrun/")


def test_a_task_for_later_runs_now(admin_client):
    handle = LATER.enqueue(1, 2)

    act(admin_client, "futuretask", "run_now", handle.id)

    assert ([run.result for run in testing.run_due()], FutureTask.objects.count()) == ([3], 0)


@pytest.mark.quick_on_postgres
def test_actions_on_jobs_and_runs_take_no_more_statements_for_more_rows(admin_client):
    def statements_for(count):
        made = jobs.define_many(
            {"name": f"{count} {n}", "steps": [jobs.Call(add, a=1)]} for n in range(count)
        )
        with round_trips() as trips:
            assert f"Queued {count} jobs." in act(admin_client, "job", "run_now", *made)
            runs = list(JobRun.objects.filter(job__in=made))
            for action, done in ("cancel", "Cancelled"), ("resume", "Resumed"):
                assert f"{done} {count} job runs." in act(admin_client, "jobrun", action, *runs, confirmed="")
            for action in "deactivate", "activate":
                act(admin_client, "job", action, *made)
            for action, done in ("resume", "Resumed"), ("resume_as_mended", "in the current version"):
                act(admin_client, "jobrun", "cancel", *runs, confirmed="")
                assert f"{done} {count} job runs." in act(admin_client, "jobrun", action, *runs)
            assert f"Deleted {count} jobs." in act(admin_client, "job", "delete", *made, confirmed="")
        return len(trips)

    few = statements_for(2)
    assert statements_for(22) < few + 20  # Not even one for each row.


@pytest.mark.quick_on_sqlite
def test_a_step_or_a_call_with_hidden_arguments_is_not_copied(admin_client):
    jobs.run(jobs.define("broken", steps=[jobs.Call(fail)]))
    hidden = fail.enqueue("real")
    WorkerTask.objects.filter(id=hidden.id).update(headers={SHOWN_HEADER: {"message": "stand-in"}})

    for run in testing.run_due(allow_failures=True):
        path = f"workertask/add/?like={run.pk}"
        assert path not in read(admin_client, f"taskrun/{run.pk}/change/")
        assert not any(form_of(admin_client, path).get("type", []))
