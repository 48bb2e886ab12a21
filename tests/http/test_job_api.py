import pytest

from tasks_app import jobs
from tasks_app.core.masking import MASK
from tasks_app.schedules import After
from tests.http.test_json_api import Api
from tests.sample.with_params import note_params, noted
from tests.support.jobs import STEPS, work


@pytest.fixture
def root(account):
    return Api(account("root", is_superuser=True))


def test_a_run_and_a_backfill_take_parameters(root):
    defaults = {"region": "us", "token": "usual"}
    job = jobs.define("export", schedule="@daily", steps=[jobs.Call(note_params)], params=defaults)
    path, backfill = f"jobs/{job.pk}/run", {"job": job.pk, "start": "2020-01-01", "end": "2020-01-01"}

    run = root.post(path, {"params": {"token": "hunter2"}, "slot": "2021-01-01"}, 201, key="k")
    root.post("backfills", backfill | {"params": {"region": "eu"}}, 201)
    work()

    assert noted() == [defaults | {"token": "hunter2"}, defaults | {"region": "eu"}]
    assert run["params"] == root.get(f"jobs/{job.pk}")["params"] == {"region": "us", "token": MASK}
    assert run["slot"].startswith("2021-01-01")
    assert "another request" in str(root.post(path, {"params": {"region": "eu"}}, 422, key="k"))
    for to, body in (path, {}), ("backfills", backfill):
        refusal = str(root.post(to, body | {"params": {"region": 1}}, 422))
        assert "params" in refusal
        assert "must be text" in refusal


def test_a_run_needs_no_body(root):
    job = jobs.define("plain", steps=STEPS)

    assert root.post(f"jobs/{job.pk}/run", expect=201)["params"] is None


def test_a_job_says_which_jobs_it_still_waits_for(root):
    for name in "orders", "customers":
        jobs.define(name, schedule="@daily", steps=STEPS)
    job = jobs.define("report", schedule=After("orders", "customers", wait_for="all"), steps=STEPS)
    jobs.run("orders", slot="2020-01-01")
    work()

    [slot] = root.get(f"jobs/{job.pk}")["open_slots"]

    assert slot["waits_for"] == {"customers": "“customers” has not run for this slot"}
