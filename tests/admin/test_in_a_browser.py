from playwright.sync_api import expect

from tasks_app import jobs
from tests.support.browser import press


def write_a_job(page, gate):
    page.goto("job/add/")
    page.fill("#id_name", "backup")
    page.get_by_label("Runs", exact=True).select_option("every")
    expect(page.get_by_label("Expression")).to_be_hidden()
    page.get_by_label("Runs", exact=True).select_option("cron")
    page.get_by_label("Expression").fill("30 2 29 2 *")
    expect(page.locator("#schedule .times li")).to_have_count(5)
    expect(page.locator("#schedule .preview")).to_contain_text("At 02:30")
    for command in (
        f"test -e {gate}.mended",
        "echo unwanted",
        f"echo begun; until test -e {gate}; do sleep 0.1; done",
    ):
        press(page, "Shell")
        page.locator(".step").last.get_by_label("Command").fill(command)
    page.locator(".step").nth(1).get_by_text("Remove").click()
    page.locator(".step").last.get_by_label("Move up").click()
    press(page, "Save")
    expect(page.locator(".steps summary")).to_contain_text(["echo begun", "mended"])


def follow_and_resume_its_run(page, gate):
    press(page, "Run now")
    page.locator("tbody th a").first.click()
    expect(page.locator("#live-output")).to_contain_text("begun")
    gate.touch()
    expect(page.locator("h1 .badge")).to_have_text("failed")
    expect(page.locator(".timeline > li").last).to_contain_text("exit code 1")
    gate.with_suffix(".mended").touch()
    press(page, "Resume")
    expect(page.locator("h1 .badge")).to_have_text("succeeded")
    expect(page.locator(".attempt .badge")).to_have_text(["succeeded", "failed", "succeeded"])


def hold_and_cancel_a_task_on_a_phone(page):
    page.set_viewport_size({"width": 375, "height": 700})
    page.goto("")
    press(page, "Pause")
    expect(page.locator(".badge.paused")).to_be_visible()
    page.wait_for_load_state()  # With its styles.
    assert page.evaluate("document.documentElement.scrollWidth") == 375
    page.goto("workertask/add/")
    page.get_by_label("Task type").fill("tasks_app.hello")
    press(page, "Enqueue")
    expect(page.get_by_text("The queue “default” is paused.")).to_be_visible()
    page.goto("")
    page.get_by_role("link", name="1 Waiting").click()
    page.locator("#result_list tbody th a").click()
    press(page, "Cancel")
    press(page, "Yes, cancel")
    expect(page.locator(".attempt .badge")).to_have_text("cancelled")


def preview_an_agent(page):
    page.goto("job/add/agent/")
    page.get_by_label("Model").fill("auth.User")
    page.get_by_label("Criteria").fill('{"date_joined": "newer than 1 day"}')
    page.get_by_label("Action", exact=True).select_option("delete")
    expect(page.get_by_label("Changes")).to_be_hidden()
    press(page, "Preview the matches")
    expect(page.locator(".step .preview")).to_contain_text("1 row matches now")
    page.get_by_label("Criteria").fill('{"username__regex": "("}')
    expect(page.locator(".step .preview")).to_be_empty()
    press(page, "Preview the matches")
    expect(page.locator(".step .preview")).to_contain_text("needs a regular expression")


def test_an_operators_day(cluster, in_browser, tmp_path):
    cluster.worker(concurrency=1, wait=False)

    def visit(page):
        write_a_job(page, tmp_path / "gate")
        follow_and_resume_its_run(page, tmp_path / "gate")
        hold_and_cancel_a_task_on_a_phone(page)
        preview_an_agent(page)

    in_browser(visit)


def test_a_job_with_more_fields_than_django_takes_is_saved(in_browser):
    steps = [jobs.Shell(f"echo 'é & {number}=%20+'\ndate") for number in range(80)]
    job = jobs.define("long", steps=steps)

    def edit(page):
        page.goto(f"job/{job.pk}/edit/")
        page.fill("#id_description", "Edited.")
        press(page, "Save")
        expect(page.get_by_text("as version 2")).to_be_visible()

    in_browser(edit)
    assert jobs.get(job).steps == job.steps
