"""However a job is switched off and on again, the slots in between stay in the past."""

import pytest

from tasks_app import jobs
from tasks_app.engine import recurrence
from tests.support.jobs import STEPS, utc
from tests.support.pages import act, form_of, post

pytestmark = pytest.mark.once


def save_form(client, job, **changes):
    path = f"job/{job.pk}/edit/"
    post(client, path, form_of(client, path) | changes)


def by_form(client, job, action):
    save_form(client, job, is_active=["on"] if action == "activate" else [])


def by_bulk_action(client, job, action):
    act(client, "job", action, job)


def by_control_api(client, job, action):
    client.get(
        "/.Node/", {"do": 875, "login": "admin", "password": "password", "id": job.pk, "action": action}
    )


@pytest.mark.parametrize("switch", [by_form, by_bulk_action, by_control_api])
def test_switching_a_job_on_fires_no_slot_that_passed_while_it_was_off(clock, admin_client, switch):
    job = jobs.define("daily", schedule="25 12 * * *", steps=STEPS, missed="all")
    switch(admin_client, job, "deactivate")
    assert not jobs.get(job).is_active
    clock.set("12:30")

    switch(admin_client, job, "activate")

    assert jobs.get(job).next_run_at == utc("2027-01-05 12:25")
    assert not recurrence.fire_due()
    assert [(run.status, run.skip_reason) for run in job.runs.all()] == [("skipped", "inactive")]
