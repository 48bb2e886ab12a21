"""Exporting jobs, and loading them."""

import json

import pytest

from tasks_app import jobs
from tasks_app.exceptions import InvalidInput, WrongState
from tasks_app.jobs.defining import fields
from tasks_app.models import Job, JobVersion, Tenant
from tasks_app.schedules import After, Cron
from tests.support.jobs import STEPS

pytestmark = [pytest.mark.django_db, pytest.mark.once]

BACKUP = jobs.Shell("mysqldump -phunter22 shop", env={"API_TOKEN": "tok-one-1", "MODE": "full"})
UPLOAD = jobs.Shell("upload", env={"API_TOKEN": "tok-two-2"})


def definitions():
    return list(Job.objects.order_by("name").values("tenant", *fields.NAMES))


def test_jobs_come_back_whole_in_an_empty_database():
    tenant = Tenant.objects.create(name="acme")
    schedule = Cron("0 9 LW * *", "America/New_York", holidays="US", on_holiday="next")
    banner = [jobs.Shell("echo '******** Zoë ********'", timeout=5)]
    leader = jobs.define(
        "b", schedule=schedule, steps=banner, spread="5m", tenant=tenant, notify="a@example.com"
    )
    follower = jobs.define("a", schedule=After("b"), steps=STEPS, tenant=tenant, is_active=False, attempts=2)
    before, exported = definitions(), json.loads(json.dumps(jobs.export([follower, leader])))
    assert [job.change for job in jobs.load(exported)] == ["unchanged"] * 2
    jobs.delete(follower)
    jobs.delete(leader)

    assert [job.change for job in jobs.load(exported)] == ["created"] * 2
    assert definitions() == before


def test_secrets_stay_out_of_the_file_and_in_the_job():
    [exported] = jobs.export([jobs.define("a", steps=[BACKUP, UPLOAD])])
    assert not any(secret in json.dumps(exported) for secret in ("hunter22", "tok-one", "tok-two"))
    exported["steps"].reverse()
    exported["steps"][1]["data"]["cwd"] = "/srv"

    [loaded] = jobs.load([exported])

    upload, backup = (step["data"] for step in jobs.get("a").steps)
    assert (upload, backup) == (UPLOAD.data, BACKUP.data | {"cwd": "/srv"})
    assert "hunter22" not in str(loaded)


def test_a_secret_that_is_not_known_for_sure_comes_from_the_environment(monkeypatch):
    [exported] = jobs.export([jobs.define("a", steps=[BACKUP, UPLOAD])])
    env = exported["steps"][1]["data"]["env"]
    env["MORE"] = "1"
    with pytest.raises(InvalidInput, match=r"'a': steps\.data\.env\.API_TOKEN holds <secret>, and several"):
        jobs.load([exported])
    with pytest.raises(InvalidInput, match="no stored value fits"):
        jobs.load([exported | {"name": "copy"}])
    env["API_TOKEN"] = {"$env": "UPLOAD_TOKEN"}
    with pytest.raises(InvalidInput, match="no variable 'UPLOAD_TOKEN'"):
        jobs.load([exported])
    monkeypatch.setenv("UPLOAD_TOKEN", "tok-new-3")

    jobs.load([exported])

    assert jobs.get("a").steps[1]["data"]["env"] == {"API_TOKEN": "tok-new-3", "MORE": "1"}


def test_a_dry_run_shows_the_difference_and_a_load_leaves_a_pause_alone():
    [exported] = jobs.export([jobs.define("a", schedule="0 3 * * *", steps=STEPS)])
    jobs.deactivate("a")
    exported["schedule"]["expression"] = "0 4 * * *"

    [loaded] = jobs.load([exported], dry_run=True)

    changed = ["".join(line.split()) for line in loaded.difference if line[0] in "+-"]
    assert changed == ['-"expression":"03***",', '+"expression":"04***",']
    assert JobVersion.objects.count() == 2
    assert jobs.load([exported]) == [loaded]
    assert (jobs.get("a").version, jobs.get("a").is_active) == (3, False)


def test_all_load_or_none():
    jobs.define("theirs", steps=STEPS, origin="settings")
    good = {"name": "good", "steps": [step.to_json() for step in STEPS]}
    for bad, cause in [
        (good | {"name": "theirs"}, "maintained by settings"),
        (good | {"name": "b", "shedule": "@daily"}, "In the job 'b'.*Did you mean 'schedule'"),
        (good, "defined twice"),
        ("good", "a list of objects"),
    ]:
        with pytest.raises((InvalidInput, WrongState), match=cause):
            jobs.load([good, bad])
    assert Job.objects.count() == 1


@pytest.mark.parametrize(("stored", "typed"), [("caf\u00e9", "cafe\u0301"), ("cafe\u0301", "caf\u00e9")])
def test_a_name_is_the_same_however_its_accents_are_encoded(stored, typed):
    job = jobs.define(stored, steps=[UPLOAD])
    [exported] = jobs.export([typed])

    assert [each.change for each in jobs.load([exported | {"name": typed}])] == ["unchanged"]
    assert jobs.define(typed, steps=STEPS) == job == Job.objects.get(name=stored)
