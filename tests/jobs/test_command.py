"""manage.py jobs."""

import json
from io import StringIO

import pytest
from django.core.management import CommandError, call_command

from tasks_app import jobs
from tasks_app.models import Job, Tenant
from tests.sample.basics import echo
from tests.sample.resumable import fail_once
from tests.support.cluster import MANAGE
from tests.support.jobs import STEPS, work

pytestmark = [pytest.mark.django_db(transaction=True), pytest.mark.once]


def manage(*args):
    out = StringIO()
    call_command("jobs", *map(str, args), stdout=out, stderr=out)
    return out.getvalue()


def test_listing_showing_and_switching(clock):
    assert manage("list") == "There are no jobs.\n"
    job = jobs.define("nightly", schedule="0 3 * * *", steps=[jobs.Shell("backup.sh")])
    own = jobs.define(str(job.pk), steps=STEPS, tenant=Tenant.objects.create(name="acme"))

    assert "waiting  At 03:00 every day (UTC)  2027-01-05 03:00:00 UTC" in manage("list")
    assert [each["id"] for each in json.loads(manage("list", "--tenant", "acme", "--json"))] == [own.pk]
    assert manage("show", "nightly") == manage("show", job.pk) == manage("show", job.uuid)
    assert json.loads(manage("show", job.pk, "--json"))["steps"] == ["backup.sh"]
    assert json.loads(manage("show", job.pk, "--tenant", "acme", "--json"))["id"] == own.pk
    assert manage("deactivate", "nightly") == "The job 'nightly' is inactive.\n"
    assert "next run is at 2027-01-05 03:00:00 UTC" in manage("activate", "nightly")
    jobs.update(job, schedule="@hourly")
    assert "03:00" in manage("restore", "nightly", 1)
    assert len(manage("versions", "nightly").splitlines()) == 6
    with pytest.raises(CommandError, match="Did you mean 'nightly'"):
        manage("delete", "nighly")
    with pytest.raises(CommandError, match="no job"):
        manage("delete", job.uuid, "--tenant", "acme")
    manage("delete", "nightly")
    assert list(Job.objects.all()) == [own]


def test_history_shows_runs_and_skipped_slots(clock):
    jobs.define("job", schedule="* * * * *", steps=STEPS)
    clock.fire_at("12:05")
    work()

    run, skipped = json.loads(manage("history", "job", "--json"))

    assert (run["status"], skipped["skip_reason"], skipped["skipped_slots"]) == ("succeeded", "missed", 4)
    assert len(manage("history", "job", "--limit", 1).splitlines()) == 2
    assert "No worker serves the queue 'default'" in manage("run", "job")
    assert "Cancelled run" in manage("cancel", run["id"] + 1)
    with pytest.raises(CommandError, match="over already"):
        manage("cancel", run["id"])


def test_a_damaged_job_can_still_be_shown():
    jobs.define("job", steps=STEPS)
    Job.objects.update(schedule="nonsense", steps=7)

    shown = manage("show", "job")
    assert ("Not valid" in shown, "steps are damaged" in shown) == (True, True)


def test_waiting_for_a_run_shows_its_output_and_fails_with_it(cluster):
    job = jobs.define("job", steps=[jobs.Shell("echo hello"), jobs.Call(fail_once)])
    cluster.worker(concurrency=1)

    failed = cluster.manage("jobs", "run", "job", "--wait")

    assert (failed.returncode, "hello" in failed.stdout, "The first time" in failed.stderr) == (1, True, True)
    manage("resume", job.runs.get().pk, "--wait")
    steps = json.loads(manage("output", job.runs.get().pk, "--json"))["steps"]
    assert [(step["step"], step["status"]) for step in steps] == [
        (1, "succeeded"),
        (2, "failed"),
        (2, "succeeded"),
    ]


def test_the_output_of_a_run_has_the_results_of_its_calls_masked():
    results = [[1, 2], 0.5, {"password": "hunter22"}]
    run = jobs.run(jobs.define("job", steps=[jobs.Call(echo, value=each) for each in results]))
    work()

    steps = json.loads(manage("output", run.pk, "--json"))["steps"]
    assert [step["result"] for step in steps] == [[1, 2], 0.5, {"password": "********"}]
    lines = [line.split(None, 1) for line in manage("output", run.pk).splitlines() if "Result" in line]
    assert [text for _, text in lines] == ["[1,2]", "0.5", '{"password":"********"}']


def test_a_terminal_that_knows_only_ascii_gets_escapes(cluster, monkeypatch):
    jobs.define("größe 📏", steps=STEPS)
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")

    assert json.loads(cluster.manage("jobs", "list", "--json").stdout)[0]["name"] == "größe 📏"
    assert r"gr\xf6\xdfe" in cluster.manage("jobs", "list").stdout


def test_a_reader_that_leaves_early_causes_no_traceback(cluster):
    piped = cluster.run(["sh", "-c", '"$@" jobs list | true', "sh", *MANAGE])

    assert piped.stderr == ""


def test_slots_of_ones_choice(clock):
    call_command(
        *("schedule_task", "tasks_app.hello", "--name=a", "--cron=0 9 * * *", "--spread=1m"),
        *("--holidays=US", "--on-holiday=next"),
        stdout=StringIO(),
        stderr=StringIO(),
    )
    call_command(
        "schedule_task",
        "tasks_app.hello",
        "--name=b",
        "--after=a",
        "--on=failure",
        stdout=StringIO(),
        stderr=StringIO(),
    )
    assert "moved from US holidays to the next working day" in manage("show", "a")
    assert "After a fails" in manage("list")
    manage("run", "a", "--slot", "2026-12-30 09:00")
    work()

    preview = manage("backfill", "a", "2026-12-30", "2027-01-02", "--dry-run")
    started = json.loads(manage("backfill", "a", "2026-12-30", "2027-01-02", "--json"))

    assert "To run: 2 slots, from Thu 2026-12-31 09:00" in preview
    assert "as they have succeeded: 1 slot, Wed 2026-12-30" in preview
    assert started["slots"] == ["2026-12-31T09:00:00Z", "2027-01-02T09:00:00Z"]
    assert manage("cancel-backfill", started["id"]) == "Cancelled 2 of its runs.\n"


def test_exporting_and_loading(clock, tmp_path):
    jobs.define("a", schedule="@daily", steps=STEPS)
    jobs.define("declared", steps=STEPS, origin="settings")
    file = tmp_path / "jobs.json"
    file.write_text(manage("export").replace("@daily", "@weekly"), encoding="utf-16")

    assert '+    "expression": "@weekly"' in manage("load", file, "--dry-run")
    assert manage("load", file, "--comment=abc123").startswith("updated   a\n")
    assert manage("load", file) == "unchanged a\n"
    assert jobs.get("a").change_commentary == "abc123"


def test_an_export_is_utf_8_in_any_locale(cluster):
    jobs.define("nächtlich", steps=STEPS)

    exported = cluster.run([*MANAGE, "jobs", "export"], env={"PYTHONIOENCODING": "ascii"})

    assert json.loads(exported.stdout)[0]["name"] == "nächtlich"


def test_suspending_all_but_some(clock):
    job, out = jobs.define("a", schedule="* * * * *", steps=STEPS), StringIO()
    call_command("scheduler", "suspend", "--except", "a", stdout=out)
    clock.fire_at("12:01")

    assert (job.runs.get().status, out.getvalue()[-11:]) == ("running", "but for a.\n")
