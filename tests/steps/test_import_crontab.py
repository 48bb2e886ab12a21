import io
import json
import os
import pwd
import socket
from pathlib import Path

import pytest
import tzlocal
from django.core.management import CommandError, call_command

from tasks_app import jobs
from tasks_app.models import Job, JobRun, JobVersion
from tasks_app.schedules import Cron
from tests.support.waiting import wait_until

CASES = sorted((Path(__file__).parents[1] / "cases" / "crontabs").glob("*.crontab"))
ME = pwd.getpwuid(os.geteuid())
HOST = socket.gethostname()


def command(*args):
    output = io.StringIO()
    call_command(
        "import_crontab", *map(str, args), stdout=output, stderr=output if "--json" not in args else None
    )
    return json.loads(output.getvalue()) if "--json" in args else output.getvalue()


@pytest.fixture
def load(db, tmp_path):
    def load(text, *args, file="crontab"):
        (tmp_path / file).write_bytes(text if isinstance(text, bytes) else text.encode())
        return command(tmp_path / file, *args)

    return load


@pytest.fixture
def pipe(db, monkeypatch):
    def pipe(text, *args):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
        return command("-", *args)

    return pipe


def states():
    return {job.steps[0]["data"]["command"]: job.is_active for job in Job.objects.all()}


@pytest.mark.once
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.stem)
def test_a_dry_run_prints_the_jobs_and_needs_no_database(case):
    expected = json.loads(case.with_suffix(".expected.json").read_text())
    system = ["--system"] if expected["format"] == "system" else []
    assert command(case, *system, "--dry-run", "--json") == {"jobs": expected["jobs"]}


@pytest.mark.once
def test_jobs_start_inactive_on_this_host_and_by_its_clock(load, monkeypatch, tmp_path):
    monkeypatch.setattr(tzlocal, "get_localzone_name", lambda: "Asia/Tokyo")
    text = "MAILTO=a@example.com, root\n0 3 * * * cd /srv && ./backup.sh\nCRON_TZ=UTC\nMAILTO=\n@daily b\n"
    assert "nothing was stored" in load(text, "--dry-run")
    assert not Job.objects.exists()
    output = load(text)
    first, second = Job.objects.order_by("id")
    assert "-backup-" in first.name
    assert first.origin == f"the crontab {tmp_path / 'crontab'} of {ME.pw_name} on {HOST}"
    assert (first.is_active, first.missed, first.options) == (False, "skip", {"queue": f"host.{HOST}"})
    assert (first.schedule, second.schedule["tz"]) == (Cron("0 3 * * *", "Asia/Tokyo").to_json(), "UTC")
    assert (first.notify, second.notify) == (["a@example.com", "root@localhost"], [])
    assert f"import_crontab {tmp_path / 'crontab'} --activate" in output
    assert "Take the lines out of cron" in output


def test_importing_again_follows_the_file_and_keeps_what_it_cannot_say(load):
    before = "1 * * * * same\n2 * * * * moved\n3 * * * * edited -a\n4 * * * * gone\n1 * * * * same\n"
    ids = [job["id"] for job in load(before, "--activate", "--queue", "q", "--json")["jobs"]]
    load("4 * * * * elsewhere\n", "--activate", file="other")
    jobs.update(ids[1], name="renamed", timeout=5, overlap="allow")
    versions = JobVersion.objects.count()
    assert {job["change"] for job in load("# A comment\n" + before, "--json")["jobs"]} == {"unchanged"}
    assert JobVersion.objects.count() == versions

    after = "4 * * * * new\n3 * * * * edited -b\n9 * * * * moved\n1 * * * * same\n1 * * * * same\n"
    report = load(after, "--json")
    assert [job["id"] for job in report["jobs"][1:]] == [ids[2], ids[1], ids[0], ids[4]]
    assert [job["change"] for job in report["jobs"][:4]] == ["created", "updated", "updated", "unchanged"]
    assert report["deactivated"] == [jobs.get(ids[3]).name]
    assert {name for name, active in states().items() if not active} == {"new", "gone"}
    moved = jobs.get("renamed")
    assert (moved.options, moved.overlap) == ({"queue": "q", "timeout": 5}, "allow")
    assert (moved.schedule["expression"], moved.change_reason_code) == ("9 * * * *", "system.import")


@pytest.mark.once
def test_the_same_file_on_another_host_makes_other_jobs(load, settings):
    load("@daily a\n", "--activate")
    settings.SCHEDULER_HOST_NAME = "other.example.com"
    load("@daily b\n")
    assert states() == {"a": True, "b": False}


@pytest.mark.once
def test_a_piped_crontab_does_not_switch_off_the_jobs_of_another(pipe):
    pipe("@daily a\n", "--activate")
    pipe("@daily b\n", "--activate", "--user", "nobody")
    pipe("@daily root c\n", "--activate", "--system")
    with pytest.raises(CommandError, match="--source"):
        pipe("@daily root d\n", "--system")
    pipe("@daily root d\n", "--activate", "--system", "--source", "d")
    with pytest.raises(CommandError, match="The input is empty"):
        pipe("")
    assert states() == dict.fromkeys("abcd", True)


@pytest.mark.once
@pytest.mark.parametrize("emptied", ["", "MAILTO=root\n# @daily a\n"])
def test_an_emptied_crontab_switches_nothing_off(load, emptied):
    load("@daily a\n", "--activate")
    with pytest.raises(CommandError, match="no job left"):
        load(emptied)
    assert states() == {"a": True}


@pytest.mark.once
def test_a_no_break_space_is_kept_and_pointed_out(load):
    assert "line 2: Its command or a variable holds a no-break space" in load("\n@daily ls\xa0-l\n")
    assert states() == {"ls\xa0-l": False}


@pytest.mark.once
def test_what_differs_between_crons_is_pointed_out_once(load):
    text = "0 0 31 2 * a\n~ 3 * * * b \\\\n\nCRON_TZ=UTC\nRANDOM_DELAY=9\n@daily c\n@daily d\n"
    notes = [line for line in load(text).splitlines() if line.startswith("Crontab line")]
    assert [note[13:].partition(",")[0][:38] for note in notes] == [
        "1: No date matches '0 0 31 2 *'",
        "2: The random time '~ 3 * * *' is fixe",
        "2: The command keeps \\\\ as two backsla",
        "5 and 1 more: The job follows CRON_TZ=",
        "5 and 1 more: The job starts up to RAN",
    ]
    assert {job["change"] for job in load(text, "--json")["jobs"]} == {"unchanged"}


@pytest.mark.once
def test_the_projects_time_zone_reaches_neither_schedule_nor_command(load, settings, monkeypatch):
    monkeypatch.setattr(tzlocal, "get_localzone_name", lambda: os.environ.get("TZ", "Europe/Rome"))
    settings.TIME_ZONE = "Asia/Tokyo"
    load("@daily date\n")
    job = Job.objects.get()
    assert (job.schedule["tz"], job.steps[0]["data"]["env"]["TZ"]) == ("Europe/Rome", "Europe/Rome")
    assert os.environ["TZ"] == "Asia/Tokyo"


@pytest.mark.once
def test_root_imports_a_file_for_its_owner(load, tmp_path):
    (tmp_path / "crontab").touch()
    owner = pwd.getpwnam("nobody") if os.geteuid() == 0 else ME
    os.chown(tmp_path / "crontab", owner.pw_uid, -1)
    assert "'nobody' is a user, not a program" in load("@daily nobody a\n")
    assert Job.objects.get().steps[0]["data"]["run_as"] == owner.pw_name


@pytest.mark.once
@pytest.mark.parametrize(
    ("text", "args", "message"),
    [
        ("@daily a\n\n61 * * * * b\n", [], "line 3: "),
        ("@daily root a\n@daily no-such-user b\n", ["--system"], "line 2: There is no user 'no-such-user'"),
        ("@daily a\n", ["--user", "no-such-user"], "There is no user 'no-such-user'"),
        ("@daily a\nMAILTO=a@@b\n@daily b\n", [], "line 3: In the MAILTO above it, 'a@@b' is not"),
        (b"# caf\xe9\n@daily caf\xe9\n", [], "line 2: .* UTF-8"),
        ("@daily a\n", ["--queue", "a b"], "holds a space"),
        pytest.param("@daily a\n@daily " + "b" * 200_000, [], "line 2: .* 131,071 bytes", id="long line"),
        pytest.param("#" * 5_000_000, [], "at most 1,048,576 characters", id="long file"),
        pytest.param(f"A={'a' * 100_000}\n" + "@daily a\n" * 999, [], "line 201: ", id="many copies"),
    ],
)
def test_bad_input_is_named_and_nothing_is_imported(load, text, args, message):
    with pytest.raises(CommandError, match=message):
        load(text, *args)
    assert not Job.objects.exists()


@pytest.mark.once
def test_imported_jobs_run_as_under_cron(cluster, smtp, tmp_path):
    crontab = f"""
        @reboot echo $0 $LOGNAME $PATH; pwd
        SHELL=/bin/bash
        HOME={tmp_path}
        GREETING = 'good  day'
        MAILTO=owner@example.com
        @yearly echo "$GREETING" {{1,2}}\\% $PWD; cat; exit 7%line one%line two
    """
    imported = cluster.manage("import_crontab", "-", "--activate", "--json", input=crontab)
    at_boot, yearly = (jobs.get(job["id"]) for job in json.loads(imported.stdout)["jobs"])
    assert at_boot.schedule["host"] == HOST
    cluster.worker(concurrency=1)
    cluster.beat()

    booted = jobs.wait(wait_until(at_boot.runs.first), timeout=60)
    assert booted.trigger == JobRun.Trigger.AUTORUN
    home = Path(ME.pw_dir if Path(ME.pw_dir).is_dir() else "/").resolve()
    assert booted.step_runs.get().output == f"/bin/sh {ME.pw_name} /usr/bin:/bin\n{home}\n"

    step = jobs.wait(jobs.run(yearly), timeout=60).step_runs.get()
    assert (step.queue, step.exit_code) == (f"host.{HOST}", 7)
    assert step.output == f"good  day 1% 2% {tmp_path}\nline one\nline two\n"
    assert wait_until(lambda: smtp.messages)[0].recipients == ["owner@example.com"]
