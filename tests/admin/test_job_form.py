import re
from dataclasses import dataclass, field
from datetime import UTC, datetime
from html import unescape

import pytest
from django.contrib.auth.models import Group

from tasks_app import jobs
from tasks_app.core.masking import MASK
from tasks_app.core.options import OPTION_NAMES
from tasks_app.models import Job
from tasks_app.schedules import After, Autorun, Calendar, Cron, Every, Manual, Once
from tests.sample.admin_pages import sign_in
from tests.sample.basics import add, come_back, echo
from tests.support.pages import confirm, form_of, post, read

pytestmark = pytest.mark.once

START = datetime(2090, 3, 1, 9, 0, 0, 500, tzinfo=UTC)


@dataclass(frozen=True)
class Ring(jobs.Step, type="tests.ring"):
    bell: str
    times: int = 1
    muffled: bool = True
    api_key: str = ""
    pattern: list[float] = field(default_factory=list)


def save(client, job, **changes):
    path = f"job/{job.pk}/edit/"
    typed = {name.replace("__", "-"): value for name, value in changes.items()}
    return unescape(post(client, path, form_of(client, path) | typed).text)


@pytest.mark.parametrize(
    "schedule",
    [
        Cron("30 2 * * 1-5", tz="Europe/Berlin", end=START),
        Every(90.5, start=START),
        Calendar(START.replace(tzinfo=None), "weekly", 2, ["mon", "sat"], tz="Asia/Tokyo"),
        Cron("@daily", holidays=["DE-BY", "2090-12-24", "weekends"], on_holiday="previous"),
        After("a, b", "c", on="either", end=START),
        Once(START),
        Autorun("web1"),
        Manual(),
    ],
    ids=lambda schedule: schedule.kind,
)
def test_saving_an_untouched_schedule_changes_nothing(admin_client, schedule):
    steps = [jobs.Call(add, a=1)]
    jobs.define_many({"name": name, "steps": steps} for name in ("a, b", "c"))
    job = jobs.define("nightly", schedule=schedule, steps=steps, spread=90.5, metadata={"unseen": 1})

    assert "Nothing was changed" in save(admin_client, job)


def test_saving_untouched_steps_changes_nothing(admin_client):
    steps = [
        jobs.Shell(" a\n\nb ", env={"DB_PASSWORD": "p", "X": " two\nlines"}, stdin="\n", timeout=0.25),
        jobs.Command("check", args=["", "--tag x"]),
        jobs.SQL("SELECT 1"),
        jobs.NatsPublish("a.b", body=[]),
        jobs.GenericAgent("auth.Group", {"name": "x"}, "update", changes={"name": "y"}),
        jobs.Call(sign_in, user="é\0", password=["p"]).using(
            name="n", atomic=False, backoff=0, max_running=None
        ),
        Ring("tenor", muffled=False, api_key="k", pattern=[1.5]),
    ]
    job = jobs.define("all", steps=steps, description="a\nb", notify="a@b.org", queue="q", origin="settings")

    assert "Nothing was changed" in save(admin_client, job)


def test_a_secret_survives_edits_and_moves_but_goes_to_no_other_task(admin_client):
    steps = [
        jobs.Call(sign_in, user="ada", password="hunter2", extra=1),
        jobs.Shell("date", env={"TOKEN": "t"}),
    ]
    job = jobs.define("login", steps=steps)

    moved = f'{{"value": {{"password": "{MASK}"}}}}'
    assert "Type it again" in save(admin_client, job, step__0__type=echo.type, step__0__arguments=moved)
    save(
        admin_client,
        job,
        steps=["1 belfry.shell", "0 call"],
        step__0__arguments=f'{{"user": "bob", "password": "{MASK}", "extra": true}}',
        step__1__env=f"TOKEN={MASK}\r\nLANG = C\r\n",
    )

    shell, call = jobs.get(job).steps
    assert shell["data"]["env"] == {"TOKEN": "t", "LANG": "C"}
    assert call["data"] == {"user": "bob", "password": "hunter2", "extra": True}
    assert call["data"]["extra"] is True


@pytest.mark.parametrize(
    ("typed", "complaint"),
    [
        ({"schedule__expression": "61 * * * *"}, "minute"),
        ({"schedule__tz": "Europe/Berln"}, "Europe/Berlin"),
        ({"schedule__kind": "every", "schedule__interval": "1 month"}, "Months and years vary"),
        ({"schedule__kind": "calendar"}, "This field is required"),
        ({"step__0__arguments": "{'a': 1}"}, "JSON is malformed"),
        ({"step__0__arguments": "[1]"}, "needs a mapping"),
        ({"step__0__arguments": '{"c": 1}'}, "has no argument 'c'"),
        ({"step__0__type": "come_back"}, f"Did you mean '{come_back.type}'"),
        ({"options__0__queue": "a b"}, "holds a space"),
        ({"steps": []}, "at least one step"),
        ({"notify": "100%"}, "'100%' is not a mail address"),
        ({"name": "other"}, "exists already"),
    ],
)
def test_bad_input_is_named_and_nothing_is_stored(admin_client, typed, complaint):
    job, _ = (jobs.define(name, schedule="@daily", steps=[jobs.Call(add, a=1)]) for name in ("one", "other"))

    page = save(admin_client, job, description="Still here", **typed)

    assert 'role="alert">' in page
    assert complaint in page
    assert "Still here" in page
    assert jobs.get(job).version == 1


def test_it_refuses_to_overwrite_another_edit_or_another_job(admin_client):
    job = jobs.define("nightly", steps=[jobs.Call(add, a=1)])
    form = form_of(admin_client, f"job/{job.pk}/edit/")
    jobs.update(job, description="Theirs")

    assert "at version 2, not 1" in post(admin_client, f"job/{job.pk}/edit/", form).text
    assert "exists already" in post(admin_client, "job/add/", form | {"expected_version": 2}).text
    assert "at version 2, not 1" in post(admin_client, f"job/{job.pk}/restore/1/from/1/").text
    assert jobs.get(job).description == "Theirs"


def test_versions_tell_what_changed_and_can_be_restored(admin_client):
    job = jobs.define("nightly", schedule=Cron("0 3 * * *", "UTC"), steps=[jobs.Call(add, a=1)])
    save(admin_client, job, schedule__expression="0 4 * * *", reason="common.correction", comment="Too early")

    page = read(admin_client, f"job/{job.pk}/history/")
    for text in "-At 03:00 every day", "+At 04:00 every day", "Corrected a mistake: “Too early”", "by admin":
        assert text in page

    post(admin_client, f"job/{job.pk}/restore/1/from/2/")
    assert (jobs.get(job).version, jobs.get(job).schedule) == (3, job.schedule)


def test_versions_speak_in_the_words_of_the_form(admin_client):
    def script(last):
        return jobs.Shell(f"cd /srv\nmake clean\nmake\n{last}", env={"DB_PASSWORD": "hunter2"}, timeout=90)

    job = jobs.define("build", steps=[jobs.Call(add, a=1), script("make test")])
    changes = {"overlap": "skip", "spread": 600, "is_active": False, "max_backoff": 30}
    jobs.update(job, steps=[jobs.Call(add, a=1), script("make check")], **changes)
    save(
        admin_client,
        job,
        schedule__kind="lists",
        schedule__minutes=0,
        schedule__hours=4,
        schedule__weekdays=1,
    )

    page = read(admin_client, f"job/{job.pk}/history/")

    lines = re.findall(r'<span class="(?:added|removed|)">([^<]*)', page)
    change = [" Shell", "   …", "     make clean", "     make", "-    make test", "+    make check"]
    assert "\n".join(change) in "\n".join(lines)
    assert {"+Skip the slot", "+10 minutes", "+No", "+Longest wait before a retry: 30 seconds"} < {*lines}
    assert {"+    a: 1", f'+    DB_PASSWORD: "{MASK}"', "+  Timeout: 1 minute 30 seconds"} < {*lines}
    assert "<h3>While a run is going</h3>" in page
    assert not re.search(r"ticks|hunter2|belfry\.shell|[{}]", "".join(lines))


def test_deleting_keeps_the_history(admin_client):
    run = jobs.run(jobs.define("nightly", steps=[jobs.Call(add, a=1)]))

    confirm(admin_client, read(admin_client, f"job/{run.job_id}/delete/"))

    assert not Job.objects.exists()
    assert "nightly (deleted)" in read(admin_client, f"jobrun/{run.pk}/change/")


def test_an_agent_is_previewed_and_scheduled_by_lists(admin_client):
    Group.objects.bulk_create(Group(name=name) for name in ("old one", "old two", "new"))
    form = form_of(admin_client, "job/add/agent/") | {"key": "first", "step-first-model": "auth.Group"}
    assert "Criteria: This field is required" in post(admin_client, "job/preview/matches/", form).text

    form["step-first-criteria"] = '{"name__startswith": "old"}'
    preview = post(admin_client, "job/preview/matches/", form).text
    assert "2 rows match" in preview
    assert "old two" in preview

    form |= {"name": "tidy", "step-first-action": "delete", "step-first-changes": "left over"}
    form |= {"schedule-minutes": [0, 30], "schedule-hours": [4], "schedule-weekdays": [0, 1]}
    post(admin_client, "job/add/agent/", form)
    assert jobs.get("tidy").schedule["expression"] == "0,30 4 * * 1,7"
    assert Group.objects.count() == 3


def test_every_task_option_survives_an_edit(admin_client):
    options = {"queue": "mail", "priority": 3, "attempts": 2, "backoff": 0.5, "timeout": 90, "expires": 600}
    options |= {"on_crash": "fail", "atomic": False, "maximum_parallel_instances": 4, "max_running": 2}
    options |= {
        "limits": [{"size": 2, "key": "{a}"}, {"size": 1, "per": 0.5}],
        "ordered": False,
        "fair": "{a}",
    }
    options |= {"unique": True, "debounce": 0.5, "max_debounce": 60, "per_process": 5}
    options |= {"retry_on": ["OSError", "smtplib.SMTPException"], "max_backoff": 30}
    options |= {"encrypt": True}
    options |= {"keep": 3600, "keep_failed": 3650 * 86400}
    assert options.keys() == set(OPTION_NAMES)
    job = jobs.define("tuned", steps=[jobs.Call(add, a=1).using(**options)], options=options)

    assert "as version 2" in save(admin_client, job, description="Edited.")
    assert (jobs.get(job).options, jobs.get(job).steps) == (options, job.steps)


@pytest.mark.parametrize(
    "urls", ["https://monitor.invalid/s3cret", {"failure": "https://monitor.invalid/s3cret"}]
)
def test_only_a_privileged_operator_sees_and_sets_ping_urls(admin_client, staff, urls):
    job = jobs.define("load", steps=[jobs.Call(add, a=1)], ping_urls=urls, expect_success_every="25h")
    author = staff("view_job", "change_job")
    assert "s3cret" not in str(form_of(author, f"job/{job.pk}/edit/"))

    save(author, job, description="Theirs.", ping_urls="https://elsewhere.invalid/")
    save(admin_client, job, name="renamed")

    saved = jobs.get(job)
    assert (saved.version, saved.ping_urls, saved.expect_success_every) == (3, job.ping_urls, 90_000)
    save(admin_client, job, ping_urls="")
    assert jobs.get(job).ping_urls is None


@pytest.mark.once
def test_a_schedule_reopens_as_it_was_typed(admin_client):
    job = jobs.define("nightly", steps=[jobs.Call(add, a=1)])

    def reopened(**typed):
        save(admin_client, job, **{f"schedule-{name}": value for name, value in typed.items()})
        form = form_of(admin_client, f"job/{job.pk}/edit/")
        assert "Nothing was changed" in save(admin_client, job)
        assert {name: form[f"schedule-{name}"] for name in typed} == typed

    reopened(kind=["once"], at=["2090-01-10 02:30"], tz=["Europe/Berlin"])
    reopened(at=["2090-01-10 02:30"], tz=["Asia/Tokyo"])
    assert jobs.get(job).schedule["at"].startswith("2090-01-09T17:30")
    reopened(kind=["lists"], minutes=["0", "30"], hours=["4"], weekdays=["1", "0"])
    reopened(kind=["cron"], expression=["0,30 4 * * 1,7"])


@pytest.mark.parametrize(
    ("kind", "typed", "told"),
    [
        ("shell", {"command": "date", "env": "export A=1"}, "Write A=1"),
        ("command", {"command": "clearsession"}, "Did you mean 'clearsessions'?"),
        ("pause", {"job": "nihgtly"}, "There is no job 'nihgtly'"),
        ("generic_agent", {"criteria": '{"name__regex": "("}'}, "needs a regular expression"),
        ("generic_agent", {"criteria": '{"id__range": [1]}'}, "needs two values"),
        ("generic_agent", {"criteria": '{"id": 1}', "limit": "0"}, "it must be"),
    ],
)
def test_a_step_that_could_never_work_is_refused_in_plain_words(admin_client, kind, typed, told):
    job = jobs.define("nightly", steps=[jobs.Call(add, a=1)])
    typed = {"model": "auth.Group", "action": "delete", **typed}

    page = save(
        admin_client, job, steps=f"new belfry.{kind}", **{f"step-new-{name}": typed[name] for name in typed}
    )

    assert (told in page, "Expected `" in page, jobs.get(job).version) == (True, False, 1)
