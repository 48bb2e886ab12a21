"""What an operator has typed or chosen survives a refresh, a lost session, a lost network and an action."""

import re

import pytest
from django.contrib.sessions.models import Session
from django_celery_beat.models import IntervalSchedule, PeriodicTask
from playwright.sync_api import expect

from tasks_app import jobs
from tasks_app.engine import recurrence
from tasks_app.models import JobRun, WorkerTask
from tests.sample.basics import add
from tests.support.browser import meanwhile, press
from tests.support.jobs import STEPS
from tests.support.pages import ROOT, form_of, post


def wait_for_refresh(page):
    page.locator("h1").evaluate("heading => { document.activeElement.blur(); heading.id = 'outdated'; }")
    expect(page.locator("#outdated")).to_have_count(0)


def log_in_in_another_tab(page):
    with page.context.expect_page() as opened:
        page.locator("#not-sent").get_by_role("link", name="Log in").click()
    tab = opened.value
    tab.get_by_label("Username").fill("admin")
    tab.get_by_label("Password").fill("password")
    press(tab, "Log in")
    expect(tab.locator("#user-tools")).to_be_visible()
    tab.close()


def test_a_refresh_keeps_what_was_typed(in_browser):
    job = jobs.define("payroll", steps=STEPS)

    def visit(page):
        page.goto("workertask/all/")
        page.get_by_label("Search tasks").fill("order 77")
        wait_for_refresh(page)
        expect(page.get_by_label("Search tasks")).to_have_value("order 77")

        page.goto("queue/")
        exempt = page.get_by_placeholder("Except these jobs")
        exempt.fill("payrol")
        press(page, "Suspend the scheduler")
        expect(page.get_by_text("There is no job 'payrol'")).to_be_visible()
        expect(exempt).to_have_value("payrol")
        exempt.fill("payroll")
        page.get_by_label("A queue that is not listed").fill("mail")
        meanwhile(lambda: add.using(queue="another").enqueue(1))
        wait_for_refresh(page)
        expect(page.get_by_role("rowheader", name="another")).to_be_visible()
        expect(page.get_by_label("A queue that is not listed")).to_have_value("mail")
        press(page, "Suspend the scheduler")
        expect(page.get_by_role("button", name="Resume the scheduler")).to_be_visible()

    in_browser(visit)
    assert recurrence.suspension().exempt_jobs == [job.pk]


def test_an_edit_outlasts_its_session_and_the_network(in_browser):
    job = jobs.define("nightly", schedule="0 3 * * *", steps=STEPS)

    def visit(page):
        page.goto(f"job/{job.pk}/edit/")
        page.fill("#id_description", "Mine.")
        press(page, "Shell")
        page.locator(".step").last.get_by_label("Command").fill("echo new")

        page.context.set_offline(True)
        press(page, "Save")
        expect(page.locator("#not-sent")).to_contain_text("The server cannot be reached")
        page.context.set_offline(False)

        # The network fails between the check and the form itself.
        page.route(
            "**/edit/", lambda route: route.abort() if route.request.method == "POST" else route.fallback()
        )
        with page.expect_event("framenavigated", lambda frame: frame.url.startswith("chrome-error")):
            press(page, "Save")
        page.wait_for_load_state()
        page.unroute("**/edit/")
        page.go_back()
        expect(page.locator("#id_description")).to_have_value("Mine.")

        meanwhile(Session.objects.all().delete)
        page.get_by_label("Expression").fill("0 4 * * *")
        expect(page.locator("#schedule .preview")).to_contain_text("Your session has ended")
        press(page, "Save")
        log_in_in_another_tab(page)
        page.get_by_label("Expression").fill("0 5 * * *")
        expect(page.locator("#schedule .preview")).to_contain_text("At 05:00")
        press(page, "Save")
        expect(page.get_by_text("as version 2")).to_be_visible()

        # One of Django's own forms.
        page.goto("/admin/auth/group/add/")
        page.get_by_label("Name").fill("Night shift")
        meanwhile(Session.objects.all().delete)
        press(page, "Save and continue editing")
        log_in_in_another_tab(page)
        press(page, "Save and continue editing")
        expect(page.get_by_text("You may edit it again below")).to_be_visible()

    in_browser(visit)
    saved = jobs.get(job)
    assert (saved.description, saved.schedule["expression"]) == ("Mine.", "0 5 * * *")
    assert saved.steps[1]["data"]["command"] == "echo new"


@pytest.mark.once
def test_a_form_that_is_sent_again_with_a_newer_token_acts_once(admin_client):
    form = form_of(admin_client, "workertask/add/") | {"type": add.type, "arguments": '{"a": 1}'}
    form["page_token"] = form["csrfmiddlewaretoken"]

    for _ in range(2):
        check = admin_client.head(f"{ROOT}workertask/add/", headers={"Belfry-Session-Check": "1"})
        post(admin_client, "workertask/add/", form | {"csrfmiddlewaretoken": check["Belfry-Token"]})

    assert WorkerTask.objects.count() == 1


def test_a_backfills_preview_goes_when_its_form_changes(in_browser):
    job = jobs.define("monthly", schedule="@monthly", steps=STEPS)

    def visit(page):
        page.goto(f"job/{job.pk}/backfill/")
        page.get_by_label("From").fill("2024-01-01")
        page.get_by_label("Until").fill("2024-06-01")
        press(page, "Preview")
        expect(page.get_by_role("button", name="Run 6 slots")).to_be_visible()
        page.get_by_label("Until").fill("2024-02-01")
        expect(page.get_by_role("button", name=re.compile("^Run"))).to_have_count(0)
        page.keyboard.press("Enter")
        press(page, "Run 2 slots")
        expect(page.locator("#result_list tbody tr")).to_have_count(2)

    in_browser(visit)
    assert JobRun.objects.count() == 2


@pytest.mark.once
def test_an_action_that_empties_the_last_page_keeps_the_filter(admin_client):
    *_, last = jobs.define_many({"name": f"mine {n:03}", "steps": STEPS} for n in range(101))
    jobs.define("other", steps=STEPS)
    interval = IntervalSchedule.objects.create(every=1, period="days")
    rows = PeriodicTask.objects.bulk_create(
        PeriodicTask(name=str(n), task=add.type, interval=interval) for n in range(201)
    )

    for path, fields in (
        (f"{ROOT}job/?q=mine&p=3", {"action": "delete", "_selected_action": last.pk, "confirmed": ""}),
        (
            "/admin/django_celery_beat/periodictask/?enabled__exact=1&p=3",
            {"action": "disable_tasks", "_selected_action": rows[0].pk},
        ),
    ):
        response = admin_client.post(path, fields, follow=True)

        shown = response.context["cl"]
        assert response.redirect_chain == [(path, 302)]
        assert (shown.page_num, len(shown.result_list)) == (2, shown.list_per_page)
