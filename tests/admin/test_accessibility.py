"""Every kind of page passes axe-core's rules for WCAG 2.1 AA, and fits a phone."""

from datetime import timedelta

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect

from tasks_app import jobs, testing
from tasks_app.observability import rollup
from tests.sample.basics import add, fail
from tests.support.browser import PHONE

pytestmark = pytest.mark.once

RULES = {"runOnly": ["wcag2a", "wcag2aa", "wcag21a", "wcag21aa"], "resultTypes": ["violations"]}


def test_pages_can_be_read_and_used_by_everyone(in_browser):
    job = jobs.define("nightly", schedule="0 3 * * *", steps=[jobs.Call(add, a=1), jobs.Call(fail)])
    run, _ = jobs.run(job), fail.enqueue()
    attempt = testing.run_due(allow_failures=True)[-1]
    add.enqueue(1), add.using(run_after=timedelta(hours=1)).enqueue(1)
    rollup.roll_up()
    wide = ["", "taskrun/", "taskrun/types/", "job/", f"job/{job.pk}/edit/", f"jobrun/{run.pk}/change/"]
    narrow = ["", "workertask/all/", "taskrun/failures/", "jobrun/", f"job/{job.pk}/change/"]
    narrow += [f"taskrun/{attempt.pk}/change/", "recurrenttask/", "notification/", "job/77/change/"]
    faults = []

    def examine(page, paths):
        for path in paths:
            page.goto(path)
            for rule in Axe().run(page, options=RULES).response["violations"]:
                faults.extend(
                    f"{path}: {rule['id']} {node['target']} {node['failureSummary']}"
                    for node in rule["nodes"][:3]
                )
            if page.evaluate("document.documentElement.scrollWidth > innerWidth"):
                faults.append(f"{path} is wider than the screen")

    def visit(page):
        # A hidden page does not refresh itself, which would take the elements away from under axe.
        page.add_init_script("Object.defineProperty(document, 'hidden', { value: true })")
        examine(page, wide)
        page.set_viewport_size(PHONE)
        page.emulate_media(color_scheme="dark")
        examine(page, narrow)
        page.goto("taskrun/")
        assert page.locator("#searchbar").bounding_box()["width"] > 150
        page.goto("queue/")
        pause = page.get_by_role("button", name="Pause", exact=True)
        expect(pause).to_be_in_viewport(ratio=1)
        while not pause.evaluate("button => button === document.activeElement"):
            page.keyboard.press("Tab")
        page.keyboard.press("Enter")
        expect(page.locator(".badge.paused")).to_be_visible()

    in_browser(visit)
    assert not faults, "\n".join(faults)
