import json
from io import StringIO

import pytest
from django.contrib.auth.models import Group, User
from django.core.management import CommandError, call_command

from tasks_app import jobs, testing
from tasks_app.core.masking import MASK
from tasks_app.exceptions import InvalidInput
from tasks_app.jobs.importing import from_settings
from tasks_app.jobs.scheduling import service
from tasks_app.jobs.steps import placeholders
from tasks_app.models import Job
from tasks_app.operations.acting import actions
from tasks_app.schedules import After
from tests.sample.with_params import celerys_note, note_params, noted, noting, repeat_token, return_token
from tests.support import dump
from tests.support.jobs import STEPS, work

pytestmark = pytest.mark.usefixtures("clock")

DEFAULTS = {"region": "us", "limit": 10, "share": 0.5, "dry_run": False, "ids": [], "extra": None}
NOTE = [jobs.Call(note_params)]
SECRET = "hunter2-of-this-run"


def export(steps=NOTE, **fields):
    return jobs.define("export", **{"steps": steps, "params": DEFAULTS, "schedule": "0 3 * * *", **fields})


def with_token(*steps, **fields):
    return export(steps, params={"region": "us", "token": ""}, **fields)


def command(*arguments):
    call_command("jobs", *arguments, stdout=(out := StringIO()), stderr=StringIO())
    return out.getvalue()


def test_every_step_gets_the_defaults_or_what_its_run_was_given(clock):
    clock.set("2020-01-04 12:00")  # In the past, so that the step's retry is due by the database's clock too.
    job = export([jobs.Call(note_params), jobs.Call(note_params, comes_back=True)])
    given = {"region": "eu", "share": 1, "extra": {"a": [1]}}

    clock.fire_at("2020-01-05 03:00")
    jobs.run(job, params=given)
    work()

    assert noted() == [DEFAULTS] * 2 + [DEFAULTS | given] * 2
    assert [run.params for run in job.runs.order_by("id")] == [DEFAULTS, DEFAULTS | given]


def test_outside_a_job_there_are_none_and_a_test_can_give_them():
    note_params.enqueue()
    work()
    with testing.as_task(note_params, params={"region": "eu"}):
        note_params()

    assert noted() == [{}, {"region": "eu"}]


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        ({"regoin": "eu"}, "no parameter 'regoin'. Did you mean 'region'"),
        ({"x": 1}, "no parameter 'x'. It has: region, limit"),
        ({"limit": "10"}, "'limit' must be a whole number, as its default is, not text"),
        ({"limit": True}, "'limit' must be a whole number, as its default is, not true or false"),
        ({"limit": 1.5}, "not a number"),
        ({"region": None}, "'region' must be text, as its default is, not null"),
        ({"region": "a\0"}, "holds a NUL"),
        ({"region": "a" * 70_000}, "more than 65,536 bytes"),
        ({"extra": {1, 2}}, "'extra' is of type set"),
        ({"region": MASK}, "Give its real value"),
        (["region"], "a mapping of names to values, not list"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_values_that_do_not_fit_are_refused(given, complaint):
    job = export()

    for ask in (
        lambda: jobs.run(job, params=given),
        lambda: jobs.backfill(job, "2027-01-01", "2027-01-02", params=given),
        lambda: jobs.backfill(job, "2027-01-01", "2027-01-02", params=given, dry_run=True),
    ):
        with pytest.raises(InvalidInput, match=complaint):
            ask()
    assert not job.runs.exists()


@pytest.mark.parametrize(
    ("defaults", "complaint"),
    [
        ({"a-b": 1}, "cannot be the name of a parameter"),
        ({"a": 1, "A": 2}, "would be one environment variable"),
        ({f"p{number}": 0 for number in range(101)}, "at most 100"),
    ],
)
def test_defaults_that_no_step_could_get_are_refused(defaults, complaint):
    with pytest.raises(InvalidInput, match=complaint):
        export(params=defaults)


def test_only_a_request_with_the_same_values_joins_a_waiting_run():
    job = export()
    jobs.run(job)

    asked = [{"region": "eu", "limit": 1}, {"limit": 1, "region": "eu"}, {"region": "asia"}, None, {}]
    first, same, other, usual, empty = (jobs.run(job, params=given).pk for given in asked)

    assert (first, usual) == (same, empty)
    assert len({first, other, usual}) == 3


def test_a_run_that_waits_starts_with_the_new_defaults_or_fails_if_its_own_no_longer_fit():
    job = export()
    jobs.run(job)
    fitting, unfitting = jobs.run(job, params={"limit": 1}), jobs.run(job, params={"dry_run": True})

    jobs.update(job, params={"region": "asia", "limit": 5})
    work()

    assert noted() == [DEFAULTS, {"region": "asia", "limit": 1}]
    assert jobs.get_run(fitting).params == {"region": "asia", "limit": 1}
    assert "The job has no parameter 'dry_run'" in jobs.get_run(unfitting).error


def test_a_command_gets_them_as_variables():
    text = "a'b\"; echo $(date) é"
    job = export([jobs.Shell("env | grep ^BELFRY_PARAM | LC_ALL=C sort")])

    run = jobs.run(job, params={"region": text, "ids": [1, "a"]})
    work()

    assert run.step_runs.get().output.replace("BELFRY_PARAM_", "").splitlines() == [
        *("DRY_RUN=false", "EXTRA=", 'IDS=[1,"a"]', "LIMIT=10", f"REGION={text}", "SHARE=0.5")
    ]


def test_a_command_gets_line_breaks_and_the_shells_own_signs_as_they_are(tmp_path):
    text = "one\n`touch a` && touch b > c | * ${HOME} \\ %s\r\n\n"
    job = export([jobs.Shell('printf %s "$BELFRY_PARAM_REGION" > got', cwd=str(tmp_path))])

    jobs.run(job, params={"region": text})
    work()

    assert {each.name: each.read_bytes() for each in tmp_path.iterdir()} == {"got": text.encode()}


@pytest.mark.postgres
def test_a_placeholder_can_be_cast():
    text = "two\nlines $$ \\' %(limit)s"
    job = export(
        [
            jobs.SQL("""INSERT INTO auth_group (name) VALUES (:region::text), (:limit::text || ':limit'),
                        ((:ids::jsonb ->> 1) || (7 % 4)::text), ((:share::numeric * 2)::int::text)""")
        ]
    )
    Group.objects.all().delete()

    run = jobs.run(job, params={"region": text, "limit": -2, "ids": [1, "a"], "share": -1.5})
    work()

    assert jobs.get_run(run).error == ""
    assert {*Group.objects.values_list("name", flat=True)} == {text, "-2:limit", "a3", "-3"}


def test_sql_gets_them_bound():
    text = "O'Brien \\'; 100% :limit --"
    script = """INSERT INTO auth_group (name) VALUES (:region); -- Don't mind :this; or that.
                INSERT INTO auth_group (name) VALUES (':region; 5%'), (:ids), (CAST(1 -:limit AS TEXT));
                INSERT INTO auth_group (name) SELECT 'dry' WHERE :dry_run AND :extra IS NULL"""
    job = export([jobs.SQL(script)])
    Group.objects.all().delete()

    run = jobs.run(job, params={"region": text, "limit": -2, "ids": [1], "dry_run": True})
    work()

    assert jobs.get_run(run).error == ""
    assert {*Group.objects.values_list("name", flat=True)} == {text, ":region; 5%", "[1]", "3", "dry"}


def test_an_error_rolls_back_sql_with_parameters():
    job = export([jobs.SQL("INSERT INTO auth_group (name) VALUES (:region); SELECT :unknown")])

    run = jobs.run(job)
    work()

    assert "The SQL failed" in jobs.get_run(run).error
    assert not Group.objects.filter(name="us").exists()


@pytest.mark.parametrize(
    "quoted",
    [
        *(
            "':a'",
            "'\\' || ':a'",
            "E'\\':a'",
            "E'x'\n'\\':a'",
            "'it''s :a'",
            '":a"',
            "$$ :a $$",
            "$x$ $$ :a $x$",
        ),
        *("/* /* */ :a */", "-- :a\n", "1::a", "list[1:a]", ":ab"),
    ],
)
def test_what_postgresql_takes_for_quoted_holds_no_placeholder(quoted):
    assert placeholders.for_psycopg(f"{quoted} :a::date", {"a"}) == f"{quoted} (%(a)s)::date"


def test_a_celery_task_gets_them_too():
    jobs.run(export([jobs.Call(celerys_note)]), params={"region": "eu"})
    work()

    assert noted("celery") == [DEFAULTS | {"region": "eu"}]


def test_a_workflow_gets_those_that_are_not_secret():
    jobs.run(with_token(jobs.Call(noting)), params={"region": "eu", "token": SECRET})
    work()

    assert noted("workflow") == [{"region": "eu"}]


def test_a_secret_is_stored_only_while_a_resume_could_need_it():
    shell = jobs.Shell('echo "$BELFRY_PARAM_TOKEN"')
    job = with_token(shell, jobs.Call(repeat_token, fails=True))
    run = jobs.run(job, params={"token": SECRET})
    work()

    failed = jobs.get_run(run)
    assert (failed.params, failed.error) == (
        {"region": "us", "token": MASK},
        f"ValueError: {MASK} was refused.",
    )
    assert [step.output for step in run.step_runs] == [f"{MASK}\n", f"Signing in with {MASK}"]
    assert SECRET not in command("output", str(run.pk)) + command("history", "export", "--json")
    assert dump.places_that_hold(SECRET)

    jobs.update(job, steps=[shell, jobs.Call(repeat_token)])
    jobs.resume(run, current_version=True)
    work()
    assert jobs.get_run(run).status == "succeeded"
    assert run.step_runs.last().output == f"Signing in with {MASK}"
    assert not dump.places_that_hold(SECRET)


def test_a_page_masks_a_result_that_repeats_a_secret():
    run = jobs.run(with_token(jobs.Call(return_token)), params={"token": SECRET})
    work()

    assert run.step_runs.get().shown_result == [f"Used {MASK}"]


def test_a_delete_forgets_the_secrets_of_failed_waiting_and_running_runs():
    job = with_token(jobs.Call(repeat_token, fails=True))
    jobs.run(job, params={"token": SECRET})
    work()
    for region in "running", "waiting":
        jobs.run(job, params={"token": SECRET, "region": region})

    jobs.delete(job)
    work()

    assert not dump.places_that_hold(SECRET)


def test_running_it_again_repeats_its_values_or_says_why_not():
    job, user = with_token(*NOTE), User.objects.create_user("ada")
    runs = [jobs.run(job, params=given) for given in ({"region": "eu"}, {"token": SECRET})]
    work()

    report = actions.repeat_job_runs.apply(user, [*map(jobs.get_run, runs)])
    work()

    assert noted()[2:] == [{"region": "eu", "token": ""}]
    assert report.skipped == {
        "its secret parameters are no longer stored, so run the job with parameters": runs[1:]
    }


def follower(name, *followed, wait_for="any", **defaults):
    schedule = After(followed, wait_for=wait_for)
    return jobs.define(name, schedule=schedule, steps=[jobs.Call(note_params, label=name)], params=defaults)


def test_a_follower_inherits_the_given_values_that_it_declares_and_no_secret(clock):
    job = with_token(*STEPS)
    follower("load", "export", region="asia", token="own", size=1)
    follower("plain", "export")
    unfitting = follower("count", "export", region=0)

    jobs.backfill(job, "2027-01-01", "2027-01-01", params={"region": "eu", "token": SECRET})
    work()
    clock.fire_at("2027-01-05 03:00")
    work()

    assert noted("load") == [{"region": region, "token": "own", "size": 1} for region in ("eu", "asia")]
    assert noted("plain") == [{}, {}]
    assert "'region' must be a whole number" in unfitting.runs.order_by("id").first().why_skipped


def test_a_job_that_waits_for_all_needs_their_values_to_agree():
    for name in "a", "b":
        jobs.define(name, schedule="@daily", steps=STEPS, params={"region": "us"})
    job = follower("report", "a", "b", wait_for="all", region="us")

    for day, regions in {"2027-01-01": ("eu", "eu"), "2027-01-02": ("eu", "asia")}.items():
        for name, region in zip("ab", regions, strict=True):
            jobs.run(name, slot=day, params={"region": region})
        work()

    assert noted("report") == [{"region": "eu"}]
    assert job.runs.get(status="skipped").why_skipped.endswith("given different values of 'region'")


def test_the_command_reads_each_value_by_its_default():
    export()

    command("run", "export", "--param", "region=007", "--param", "limit=3", "--params", '{"ids": [1]}')
    command(
        "backfill", "export", "2027-01-01", "2027-01-01", "--param", "dry_run=true", "--param", "extra=a=b"
    )
    work()

    assert noted() == [
        DEFAULTS | {"region": "007", "limit": 3, "ids": [1]},
        DEFAULTS | {"dry_run": True, "extra": "a=b"},
    ]
    assert json.loads(command("show", "export", "--json"))["params"] == DEFAULTS
    for pair, complaint in {"limit=many": "must be a whole number", "limit": "NAME=VALUE"}.items():
        with pytest.raises(CommandError, match=complaint):
            command("run", "export", "--param", pair)


def test_a_file_and_a_version_hold_the_defaults():
    job = export(params={"region": "us", "token": SECRET})

    [exported] = jobs.export([job])
    assert exported["params"] == {"region": "us", "token": "<secret>"}
    assert jobs.load([exported])[0].change == "unchanged"
    assert export(params={}).params is None
    assert jobs.restore(job, 1).params == job.params


def test_a_job_with_none_gets_no_new_version_and_no_new_field_in_its_file():
    job = jobs.define("old", steps=STEPS)

    service.review(0)

    assert jobs.define("old", steps=STEPS, params={}).version == 1
    assert "params" not in jobs.export([job])[0]


def test_an_entry_of_the_settings_declares_them_apart_from_its_arguments(settings):
    function = {"module": note_params.__module__, "function": "note_params", "params": {"label": "entry"}}
    settings.SCHEDULER_CRON_TASKS = {
        1: {"task_name": "e", "schedule": "@daily", "job_params": {"a": 1}, **function}
    }
    from_settings.keep_in_step()

    jobs.run("e", params={"a": 2})
    work()

    assert noted("entry") == [{"a": 2}]


def test_damaged_parameters_stop_only_their_job(clock):
    job, other = export(), jobs.define("other", schedule="0 3 * * *", steps=STEPS)
    Job.objects.filter(pk=job.pk).update(params=[1])
    service.review(0)

    clock.fire_at("2027-01-05 03:00")
    work()

    assert "parameters are damaged" in job.runs.get().error
    assert other.runs.get().status == "succeeded"
