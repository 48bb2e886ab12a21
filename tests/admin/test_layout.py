"""What a browser makes of long names, and of the choices in the job form."""

from datetime import timedelta

from django_celery_beat.models import IntervalSchedule, PeriodicTask
from playwright.sync_api import expect

from tasks_app import jobs, testing
from tasks_app.models import Tenant
from tasks_app.observability import rollup
from tests.sample.basics import add, fail
from tests.support.browser import press

LONG = "reconcile_customer_invoices_against_the_payment_provider_and_ledgers"
LISTS = ["", "job/", "jobrun/", "recurrenttask/", "workertask/all/", "workertask/", "futuretask/", "taskrun/"]
LISTS += ["taskrun/failures/", "taskrun/types/", "queue/", "notification/", "tenant/", "job/actions/"]
TOO_WIDE = """() => [document.documentElement, ...document.querySelectorAll(".results, .scroll")]
    .some((box) => box.scrollWidth > box.clientWidth)"""


def test_long_names_push_no_column_off_the_screen(in_browser):
    tenant = Tenant.objects.create(name=LONG)
    jobs.run(jobs.define(LONG, schedule="@daily", steps=[jobs.Call(fail, message=LONG)], tenant=tenant))
    fail.using(name=LONG).enqueue(LONG)
    testing.run_due(allow_failures=True)
    rollup.roll_up()
    for delay in None, timedelta(hours=1):
        add.using(queue=LONG, name=LONG, run_after=delay).enqueue(1)
    PeriodicTask.objects.create(
        name=LONG, task=LONG, interval=IntervalSchedule.objects.create(every=1, period="days")
    )
    too_wide = []

    def visit(page):
        for path in [*LISTS, "/admin/django_celery_beat/periodictask/"]:
            page.goto(path)
            if page.evaluate(TOO_WIDE):
                too_wide.append(path)

    in_browser(visit)
    assert not too_wide


def test_the_job_form_shows_the_fields_of_what_is_chosen(in_browser):
    def visit(page):
        page.goto("job/add/")
        page.fill("#id_name", "payroll")
        page.get_by_label("Runs", exact=True).select_option("calendar")
        page.get_by_label("Time of day").fill("09:00")
        days = page.locator("#id_schedule-days")
        expect(days).to_be_hidden()
        page.get_by_label("Repeat").select_option("weekly")
        days.get_by_label("Thu").check()
        expect(page.locator("#schedule .preview")).to_contain_text("Every week on Thursday at 09:00")
        page.get_by_label("Runs", exact=True).select_option("working_day")
        expect(days).to_be_hidden()
        page.get_by_label("Spread").fill("10m")
        expect(page.locator("#schedule .preview")).to_contain_text("up to 10 minutes after")
        press(page, "Shell")
        page.locator(".step").get_by_label("Command").fill("cd /srv\nmake")
        press(page, "Save")
        expect(page.locator(".steps summary")).to_contain_text("cd /srv ↵ make")

    in_browser(visit)
    assert jobs.get("payroll").schedule["expression"] == "0 9 L * *"
