"""Task groups."""

from xml.etree.ElementTree import fromstring, tostring

import pytest

from tasks_app import InvalidInput, jobs
from tasks_app import task_groups as api
from tasks_app.exceptions import AlreadyExists, VersionConflict
from tasks_app.models import Job, JobVersion, Tenant
from tests.support import journal
from tests.support.jobs import STEPS, history, utc, work

pytestmark = pytest.mark.django_db(transaction=True)

MARK = {"program": "tests.sample.basics.mark"}


def ms(text):
    return int(utc(text).timestamp() * 1000)


def draft(*tasks, **properties):
    group = api.new_task_group()
    for key, value in {"name": "group", **properties}.items():
        group.set(key, value)
    for task_type, given in tasks or [(api.BBJ_PROGRAM, MARK)]:
        task = group.new_task(task_type)
        for key, value in given.items():
            task.set(key, value)
        group.get_tasks().append(task)
    return group


def committed(*tasks, **properties):
    group = draft(*tasks, **properties)
    group.commit()
    return group


def stored(name="group"):
    return api.get_task_queue().get_task_group(name)


def test_a_group_takes_effect_at_its_commit_and_reads_back(clock):
    properties = {
        "start_date": ms("2027-01-05 09:00"),
        "end_date": ms("2027-06-01"),
        "repeat_type": api.WEEKLY,
        "repeat_frequency": 2.0,
        "repeat_days": api.MONDAY | api.WEDNESDAY,
    }
    program = {
        "program": "check",
        "parameters": ["-t", "a b"],
        "config": "x.y",
        "working_dir": "/",
        "run_as": "nobody",
    }
    group = draft(
        (api.BBJ_PROGRAM, {**program, "run_as_password": "hunter2"}),
        (api.SCALL, {"command": "echo '<&\x01'", "timeout": 5}),
        (api.PAUSE, {"job": "other"}),
        **properties,
    )
    group.new_task(api.RESUME)
    jobs.define("no group", steps=STEPS)
    assert (stored(), group.next_run, group.execute_if_appropriate()) == (None, None, False)

    group.commit()

    [found] = api.get_task_queue().get_task_groups()
    assert {key: found.get(key) for key in properties} == properties
    assert (found.id, found.get_tasks(), found.get_int(found.REPEAT_DAYS)) == (
        group.id,
        group.get_tasks(),
        10,
    )
    assert (found.next_run, found.last_run, found.last_status) == (ms("2027-01-06 09:00"), None, None)
    assert found.get_scheduling_description().startswith("Every 2 weeks on Monday, Wednesday at 09:00")
    assert [task.get("type") for task in fromstring(tostring(group.get_xml()))] == [
        "BBJ_PROGRAM",
        "SCALL",
        "PAUSE",
    ]
    assert (
        "hunter2"
        not in f"{list(JobVersion.objects.values())} {tostring(group.get_xml())} {group.get_tasks()}"
    )
    found.commit()
    assert jobs.get("group").version == 1


def test_it_runs_when_it_is_time_and_missed_occurrences_collapse(clock):
    group = committed(
        start_date=ms("2027-01-04 13:00"), repeat_type=api.HOURLY, end_date=ms("2027-01-04 18:00")
    )
    assert not group.execute_if_appropriate()

    clock.set("15:30")
    assert group.execute_if_appropriate()
    clock.set("16:30")
    assert not group.execute_if_appropriate()  # It is still running.
    work()
    assert group.execute_if_appropriate()
    work()
    assert not stored().execute_if_appropriate()
    clock.set("18:00:01")
    assert not group.execute_if_appropriate()

    assert history(jobs.get("group")) == ["13:00-14:00 missed x2", "15:00 succeeded", "16:00 succeeded"]
    assert (group.last_status, group.wait(0).status) == ("Succeeded", "succeeded")


def test_the_first_failing_task_ends_the_run_and_is_named(clock):
    other = jobs.define("other", steps=STEPS)
    tasks = (api.PAUSE, {"job": "other"}), (api.SCALL, {"command": "exit 3"}), (api.RESUME, {"job": "other"})
    group = committed(*tasks, start_date=ms("2027-01-04 13:00"))
    clock.set("13:00")

    assert group.execute_if_appropriate()
    work()

    assert group.last_status.startswith("Task 2 (exit 3) failed: ")
    assert (group.last_run is not None, group.next_run, jobs.get(other).is_active) == (True, None, False)


def test_autorun_ignores_the_repeat_properties_but_keeps_them(clock):
    group = committed(autorun=True, start_date=ms("2027-01-04 13:00"), repeat_type=api.DAILY, repeat_days=3)
    clock.set("14:00")
    committed(name="scheduled").execute_if_autorun()

    assert not group.execute_if_appropriate()
    group.set_enabled(False)
    group.execute_if_autorun()
    work()
    group.commit()
    group.execute_if_autorun()
    work()

    assert len(journal.entries("start")) == 1
    assert (stored().repeat_type, stored().repeat_days, stored().is_enabled()) == (api.DAILY, 3, False)


def test_a_commit_overwrites_nobody_s_work():
    steps = [jobs.Shell("date", env={"A": "b"}).using(queue="slow"), jobs.SQL("SELECT 1")]
    job = jobs.define("group", schedule="@daily", steps=steps)
    group, stale = stored(), stored()

    group.get_tasks()[0].command = "uptime"
    group.commit()

    shell = jobs.Shell("uptime", env={"A": "b"}).using(queue="slow")
    assert (jobs.get(job).steps, jobs.get(job).schedule) == ([shell.to_json(), job.steps[1]], job.schedule)
    with pytest.raises(VersionConflict):
        stale.commit()
    with pytest.raises(AlreadyExists):
        committed()


@pytest.mark.once
@pytest.mark.parametrize(
    ("tasks", "properties", "message"),
    [
        ([], {"name": ""}, "name"),
        ([], {"start_date": 1_800_000_000}, "looks like seconds"),
        ([], {"repeat_type": 6}, "repeat_type"),
        ([], {"repeat_type": api.DAILY}, "needs a start_date"),
        ([], {"repeat_type": api.DAILY, "repeat_frequency": 1.5, "start_date": ms("2027-01-01")}, "whole"),
        ([], {"next_run": 1}, "read-only"),
        ([], {"nmae": 1}, "Did you mean 'name'"),
        ([("CALL", {})], {}, "SCALL"),
        ([(api.SCALL, {})], {}, "needs a command"),
        ([(api.SCALL, {"command": "date", "config": "x"})], {}, "takes no config"),
        ([(api.BBJ_PROGRAM, {**MARK, "run_as": "nobody"})], {}, "runs inside a worker"),
    ],
)
def test_a_bad_group_is_refused_with_the_cause(tasks, properties, message):
    with pytest.raises(InvalidInput, match=message):
        committed(*tasks, **properties)
    assert not Job.objects.exists()


@pytest.mark.parametrize("repeat_type", [api.NONE, api.DAILY])
def test_an_occurrence_from_before_the_commit_runs_once_and_only_on_request(clock, repeat_type):
    group = committed(start_date=ms("2027-01-04 12:00"), repeat_type=repeat_type)
    assert clock.fire_at("12:10") == []
    group.set_enabled(False)
    group.commit()
    assert not group.execute_if_appropriate()
    group.set_enabled(True)
    group.commit()

    assert group.execute_if_appropriate()
    work()

    assert not group.execute_if_appropriate()
    assert history(jobs.get("group")) == ["12:00 succeeded"]
    assert group.next_run == (ms("2027-01-05 12:00") if repeat_type == api.DAILY else None)


def test_an_occurrence_that_is_on_record_as_skipped_stays_so(clock):
    group = committed(start_date=ms("2027-01-04 13:00"), repeat_type=api.DAILY)
    clock.set("13:10")
    jobs.activate(jobs.deactivate("group"))

    assert not group.execute_if_appropriate()
    assert history(jobs.get("group")) == ["13:00-13:00 missed x1"]


@pytest.mark.once
def test_a_task_s_timeout_can_be_taken_away():
    committed((api.SCALL, {"command": "date", "timeout": 5}))
    group = stored()

    group.get_tasks()[0].timeout = None
    group.commit()

    assert stored().get_tasks()[0].timeout is None


@pytest.mark.once
def test_the_numbers_and_defaults_are_the_documented_ones():
    days = [api.SUNDAY, api.MONDAY, api.TUESDAY, api.WEDNESDAY, api.THURSDAY, api.FRIDAY, api.SATURDAY]
    assert days == [1, 2, 4, 8, 16, 32, 64]
    assert [api.NONE, api.HOURLY, api.DAILY, api.WEEKLY, api.MONTHLY, api.YEARLY] == [0, 1, 2, 3, 4, 5]
    blank = api.new_task_group()
    assert (blank.repeat_type, blank.repeat_frequency, blank.repeat_days) == (api.NONE, 1, 0)
    assert (blank.autorun, blank.is_enabled(), blank.get_tasks()) == (False, True, [])
    assert blank.id != api.new_task_group().id


@pytest.mark.once
def test_each_repeat_type_counts_from_the_start(clock):
    coming = {
        (api.HOURLY, 1.5, 0): "2027-01-04 13:30",
        (api.DAILY, 3, api.FRIDAY): "2027-01-06 09:00",
        (api.WEEKLY, 1, 0): "2027-01-07 09:00",
        (api.WEEKLY, 2, api.SUNDAY): "2027-01-17 09:00",
        (api.MONTHLY, 2, 0): "2027-02-28 09:00",
        (api.YEARLY, 1, 0): "2027-12-31 09:00",
    }
    for number, (repeat, expected) in enumerate(coming.items()):
        properties = dict(zip(["repeat_type", "repeat_frequency", "repeat_days"], repeat, strict=True))
        group = committed(name=str(number), start_date=ms("2026-12-31 09:00"), **properties)
        assert group.next_run == ms(expected), repeat


@pytest.mark.once
def test_replaced_tasks_and_the_enabled_flag_wait_for_the_commit(clock):
    other = jobs.define("other", steps=STEPS, is_active=False)
    group = committed(
        start_date=ms("2027-01-04 13:00"), end_date=ms("2027-01-04 14:00"), repeat_type=api.HOURLY
    )
    group.set_tasks(draft((api.RESUME, {"job": "other"})).get_tasks())
    assert [task.type for task in stored().get_tasks()] == [api.BBJ_PROGRAM]
    group.commit()
    group.set_enabled(False)
    clock.set("14:00")

    assert group.execute_if_appropriate()
    work()

    assert jobs.get(other).is_active
    assert group.get_scheduling_description().endswith("; disabled")


@pytest.mark.once
def test_a_tenant_s_job_is_no_group():
    job = jobs.define("group", steps=STEPS, tenant=Tenant.objects.create(name="acme"))

    assert stored() is stored(str(job.uuid)) is None
