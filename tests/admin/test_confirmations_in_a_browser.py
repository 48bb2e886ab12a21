"""In Chromium and with a real worker, the admin says what else an action does before it does it."""

from playwright.sync_api import expect

from tasks_app import Batch
from tasks_app.models import FutureTask
from tests.sample.batched import charge, finished, succeeded, trip
from tests.sample.flows import patient
from tests.support import journal
from tests.support.browser import press
from tests.support.waiting import wait_until


def cancel_a_timer(page, timer):
    page.goto(f"futuretask/{timer}/change/")
    press(page, "Cancel")
    expect(page.locator("#page .notice")).to_contain_text("It cancels the whole run")
    press(page, "Yes, cancel")
    expect(page.locator(".messagelist")).to_contain_text("and with the timer its workflow run")
    page.get_by_role("link", name="Open the workflow run").click()
    expect(page.locator("h1 .badge")).to_have_text("cancelled")


def resume_an_undone_run(page):
    page.goto("workflowrun/")
    page.get_by_role("row").filter(has_text="order 7").get_by_role("link").first.click()
    expect(page.locator("h1 .badge")).to_have_text(["failed", "undone"])
    press(page, "Resume")
    expect(page.locator("#page .notice")).to_contain_text("runs again from the step “flight”")
    page.get_by_role("link", name="No, go back").click()
    expect(page.locator("h1 .badge")).to_have_text(["failed", "undone"])
    press(page, "Resume")
    press(page, "Yes, resume")
    expect(page.locator("h1 .badge")).to_have_text("done")


def start_a_run_again(page, run):
    page.goto(f"workflowrun/{run}/change/")
    expect(page.locator(".heading button")).to_have_text("Start again")
    press(page, "Start again")
    expect(page.locator("#page .notice").first).to_contain_text("repeats the steps that were not undone")
    press(page, "Yes, start again")
    page.locator(".notice", has_text="It has been started again").get_by_role("link").click()
    expect(page.locator("h1 .badge")).to_have_text("done")


def follow_a_callback(page, batch):
    page.goto(f"taskbatch/{batch}/change/")
    expect(page.locator("#callbacks p")).to_contain_text([finished.type, "was not called"])
    press(page, "Retry the failed members")
    expect(page.locator("h1 .badge")).to_have_text("succeeded")
    page.locator("#callbacks").get_by_role("link", name=succeeded.name).click()
    expect(page.locator(".attempt .badge")).to_have_text("succeeded")


def test_an_operator_is_told_what_each_button_does(cluster, in_browser):
    cluster.worker(concurrency=1, wait=False)
    patient.start({"seconds": 3600})
    trip.start({"fails": ["mail"]}, key="order 7").wait_until_over(60)
    past_mail = trip.start({"fails": ["pay"]}).wait_until_over(60)
    with Batch(on_finish=finished, on_success=succeeded) as batch:
        charge.using(batch=batch).enqueue(-1)
    batch.wait(60)
    timer = wait_until(FutureTask.objects.filter(type__endswith=":wait").first)
    journal.note("mended")

    def visit(page):
        cancel_a_timer(page, timer.pk)
        resume_an_undone_run(page)
        start_a_run_again(page, past_mail.pk)
        follow_a_callback(page, batch.id)

    in_browser(visit)
    assert [entry.what for entry in journal.entries("did")].count("plan") == 3
