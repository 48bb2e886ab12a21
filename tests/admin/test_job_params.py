import pytest
from playwright.sync_api import expect

from tasks_app import jobs
from tasks_app.core.masking import MASK
from tests.sample.with_params import note_params, noted
from tests.support import dump
from tests.support.browser import press
from tests.support.jobs import STEPS, work
from tests.support.pages import form_of, post, read

DEFAULTS = {"region": "us", "limit": 10, "dry_run": True, "ids": [1], "extra": None, "token": "usual-secret"}


@pytest.fixture
def job(db):
    return jobs.define("export", schedule="@daily", steps=[jobs.Call(note_params)], params=DEFAULTS)


def test_no_page_shows_a_secret_and_untouched_forms_keep_it(admin_client, job):
    edit, run = f"job/{job.pk}/edit/", f"job/{job.pk}/run_for_slot/"
    assert "Nothing was changed" in post(admin_client, edit, form_of(admin_client, edit)).text

    post(admin_client, run, form_of(admin_client, run))
    work()

    assert (noted(), job.runs.get().given_params) == ([DEFAULTS], None)
    pages = [f"job/{job.pk}/{page}/" for page in ("change", "history", "backfill")]
    for path in edit, run, *pages, f"jobrun/{job.runs.get().pk}/change/":
        page = read(admin_client, path)
        assert MASK in page, path
        assert "usual-secret" not in page, path


def test_a_backfill_runs_with_the_values_of_its_preview(admin_client, job):
    path = f"job/{job.pk}/backfill/"
    typed = form_of(admin_client, path) | {"start": "2020-01-01", "end": "2020-01-02", "params-region": "eu"}
    plan = post(admin_client, path, typed).context["plan"]
    form = post(admin_client, path, typed).context["form"]
    previewed = {"previewed": plan.fingerprint, "previewed_answers": form.fingerprint}
    previewed |= {"first_slot": "2020-01-01", "last_slot": "2020-01-02"}

    assert (
        "changed after its preview" in post(admin_client, path, typed | previewed | {"params-limit": 1}).text
    )
    post(admin_client, path, typed | previewed)
    work()

    assert noted() == [DEFAULTS | {"region": "eu"}] * 2


def test_declaring_them_and_running_with_others(cluster, in_browser):
    cluster.worker(concurrency=1, wait=False)
    echo = 'echo "$BELFRY_PARAM_REGION $BELFRY_PARAM_IDS $BELFRY_PARAM_DRY_RUN $BELFRY_PARAM_TOKEN"'
    job = jobs.define("export", steps=[jobs.Shell(echo), *STEPS])

    def visit(page):
        page.goto(f"job/{job.pk}/edit/")
        page.get_by_label("Defaults").fill('{"a b": 1}')
        press(page, "Save")
        expect(page.get_by_text("cannot be the name of a parameter")).to_be_visible()
        page.get_by_label("Defaults").fill('{"region": "us", "ids": [], "dry_run": true, "token": ""}')
        press(page, "Save")
        page.get_by_role("link", name="Run with parameters").click()
        page.get_by_label("region").fill("<b>eu</b>")
        page.get_by_label("dry_run").uncheck()
        page.get_by_label("token").fill("hunter2-typed")
        page.get_by_label("ids").fill("7")
        press(page, "Run")
        expect(page.get_by_text("must be a list")).to_be_visible()
        page.get_by_label("ids").fill("[7]")
        press(page, "Run")
        expect(page.locator("h1 .badge")).to_have_text("succeeded")
        expect(page.locator("#params")).to_contain_text("<b>eu</b>")
        expect(page.locator(".timeline")).to_contain_text(f"<b>eu</b> [7] false {MASK}")

    in_browser(visit)
    assert not dump.places_that_hold("hunter2-typed")
