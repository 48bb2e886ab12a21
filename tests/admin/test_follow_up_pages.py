import pytest
from playwright.sync_api import expect

from tasks_app import jobs
from tasks_app.schedules import After
from tests.sample.basics import fail
from tests.support.browser import press
from tests.support.jobs import STEPS, work
from tests.support.pages import form_of, post, read
from tests.support.statements import round_trips

NIGHTLY = "0 3 * * *"


@pytest.fixture
def leaders(db):
    return [
        jobs.define("orders", schedule=NIGHTLY, steps=STEPS),
        jobs.define("customers", schedule=NIGHTLY, steps=[jobs.Call(fail)], attempts=1),
    ]


def report(wait_for="all"):
    return jobs.define("report", schedule=After("orders", "customers", wait_for=wait_for), steps=STEPS)


def run_both(leaders, start, end):
    for job in leaders:
        jobs.backfill(job, start, end)
    work()


def test_the_page_says_which_it_waits_for_with_no_query_for_each_slot(admin_client, leaders):
    path = f"job/{report().pk}/change/"
    run_both(leaders, "2020-01-01", "2020-01-01")
    read(admin_client, path)
    with round_trips() as for_one:
        page = read(admin_client, path)

    failed = leaders[1].runs.get()
    assert f'“customers” failed, and can be resumed: <a href="/admin/tasks_app/jobrun/{failed.pk}/' in page
    assert "“orders”" not in page
    run_both(leaders, "2020-01-02", "2020-01-06")
    with round_trips(at_most=len(for_one)):
        assert read(admin_client, path).count("“customers” failed") == 6


def test_follow_ups_are_links_that_name_the_outcome_and_say_why_they_did_not_run(admin_client, leaders):
    orders, customers = leaders
    cleaner = jobs.define("clean up", schedule=After("orders", on="failure"), steps=STEPS)
    both = report()
    jobs.run(orders)
    work()

    page = read(admin_client, f"job/{orders.pk}/change/")
    assert f'/job/{cleaner.pk}/change/">clean up</a>, when this job fails' in page
    assert f'/job/{both.pk}/change/">report</a>, when this job succeeds, and so does the other job' in page
    page = read(admin_client, f"job/{both.pk}/change/")
    assert f'It follows all of <a href="/admin/tasks_app/job/{customers.pk}/change/">' in page
    for path in f"job/{cleaner.pk}/change/", f"jobrun/{cleaner.runs.get().pk}/change/", "jobrun/":
        assert "“orders” succeeded" in read(admin_client, path)


@pytest.mark.parametrize("wait_for", ["any", "all"])
def test_saving_it_untouched_changes_nothing(admin_client, leaders, wait_for):
    path = f"job/{report(wait_for).pk}/edit/"

    assert "Nothing was changed" in post(admin_client, path, form_of(admin_client, path)).text


def test_the_form_makes_one_choose_between_any_and_all(transactional_db, leaders, in_browser):
    jobs.define("late", schedule="0 4 * * *", steps=STEPS)
    job = jobs.define("report", schedule=After("orders"), steps=STEPS)

    def edit(page):
        page.goto(f"job/{job.pk}/edit/")
        page.get_by_label("After the jobs").fill("orders\nlate")
        press(page, "Save")
        expect(page.get_by_text("Choose whether it waits for all").first).to_be_visible()
        page.get_by_label("With several jobs").select_option("all")
        press(page, "Save")
        expect(page.get_by_text("share no instant")).to_be_visible()
        page.get_by_label("After the jobs").fill("orders\ncustomers")
        expect(page.locator("#schedule .preview")).to_contain_text("After each of customers and orders")
        press(page, "Save")
        expect(page.locator("#leaders")).to_have_text("It follows all of customers, orders.")

    in_browser(edit)
    assert (jobs.get(job).version, jobs.get(job).schedule["wait_for"]) == (2, "all")


def test_a_step_that_pauses_no_job_is_pointed_out(admin_client, leaders):
    steps = [jobs.Pause("orders"), jobs.Pause("renamed"), jobs.Resume(str(leaders[0].uuid))]

    page = read(admin_client, f"job/{jobs.define('nightly', steps=steps).pk}/change/")

    assert "A step pauses the job “renamed”, which does not exist." in page
    assert page.count("which does not exist") == 1
