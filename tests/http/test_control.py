from datetime import UTC, datetime, timedelta
from xml.etree import ElementTree

import pytest
from django.contrib.admin.models import LogEntry
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tasks_app import jobs
from tasks_app.core.notation import time_to_string
from tasks_app.engine import recurrence
from tasks_app.engine.database import db
from tasks_app.models import Job, JobRun, RecurrentTask, Tenant, WorkerTask
from tasks_app.schedules import Calendar, Cron, Manual, Once
from tasks_app.worker import inline
from tests.sample.basics import add, fail

STEPS = [jobs.Call(add, a=1)]


@pytest.fixture
def job(db):
    return jobs.define("nightly", schedule=Cron("0 3 1 1 *"), steps=STEPS)


def test_status_has_every_element_in_order_and_in_local_time(api, ada, settings):
    settings.TIME_ZONE = "Asia/Tokyo"
    job = jobs.define("nightly", schedule=Cron("0 3 1 1 *"), steps=STEPS, by=ada)
    noon = datetime(2026, 6, 1, 12, tzinfo=UTC)
    Job.objects.update(created_at=noon, valid_from=noon + timedelta(days=1))

    reply = api(id=job.pk)

    assert reply.element.attrib == {"id": str(job.pk)}
    assert list(reply.job.items()) == [
        ("status", "waiting"),
        ("name", "nightly"),
        ("description", ""),
        ("creator", "Ada Lovelace"),
        ("created", "2026-06-01 21:00:00"),
        ("editor", "Ada Lovelace"),
        ("edited", "2026-06-02 21:00:00"),
        ("lastrun", ""),
        ("lastrun_status", ""),
        ("lastrun_duration", ""),
        ("runs", "0"),
        ("average_duration", ""),
    ]
    Job.objects.update(run_count=2, total_duration=17, last_duration=100 * 3600 + 61.2, last_run_at=noon)
    after = api(id=job.pk).job
    assert (after["lastrun"], after["runs"]) == ("2026-06-01 21:00:00", "2")
    assert (after["lastrun_duration"], after["average_duration"]) == ("100:01:01", "00:00:09")


def test_switching_a_job_makes_the_caller_its_editor_and_is_logged(api, job):
    off = api(id=job.pk, action="deactivate")
    assert (off.message, off.job["status"]) == (f"Job {job.pk} was successfully deactivated.", "inactive")
    assert (off.job["creator"], off.job["editor"]) == ("system", "Ada Lovelace")

    refused = api(id=job.pk, action="run")
    assert (refused.code, "inactive" in refused.message, JobRun.objects.count()) == (400, True, 0)

    on = api("post", id=f" {job.pk} ", action="Activate")
    assert (on.message, on.job["status"]) == (f"Job {job.pk} was successfully activated.", "waiting")
    assert list(
        LogEntry.objects.order_by("id").values_list("user__username", "object_id", "change_message")
    ) == [
        ("ada", str(job.pk), "Deactivated through the control API."),
        ("ada", str(job.pk), "Activated through the control API."),
    ]


def test_a_run_goes_through_every_status(api, job):
    assert api(id=job.pk, action="run").job["status"] == "due"
    assert JobRun.objects.get().triggered_by == "ada"

    WorkerTask.objects.update(lock_token=1)
    assert api(id=job.pk).job["status"] == "running"
    assert api(id=job.pk, action="deactivate").job["status"] == "inactive-running"

    WorkerTask.objects.update(lock_token=None)
    inline.run_due()
    ended = api(id=job.pk).job
    assert (ended["status"], ended["lastrun_status"], ended["runs"]) == ("inactive", "OK", "1")


@pytest.mark.parametrize(
    ("steps", "expected"), [(STEPS, ("done", "OK")), ([jobs.Call(fail)], ("waiting", "Failed"))]
)
def test_a_one_time_job_is_done_only_if_it_succeeded(api, steps, expected):
    job = jobs.define(
        "once", schedule=Calendar(start=datetime(2100, 1, 1, tzinfo=UTC), tz="UTC"), steps=steps
    )
    api(id=job.pk, action="run")
    inline.run_due()
    RecurrentTask.objects.update(next_execution_time=None)

    shown = api(id=job.pk).job
    assert (shown["status"], shown["lastrun_status"]) == expected


def test_a_switch_is_the_latest_edit_and_inactive_comes_before_done(api):
    job = jobs.define("once", schedule=Once(datetime(2100, 1, 1, tzinfo=UTC)), steps=STEPS)
    api(id=job.pk, action="run")
    inline.run_due()
    RecurrentTask.objects.update(next_execution_time=None)
    before, asked_at = api(id=job.pk).job, db.now()

    after = api(id=job.pk, action="deactivate").job

    edited = jobs.get(job).valid_from
    assert (before["status"], after["status"], after["created"]) == ("done", "inactive", before["created"])
    assert (edited >= asked_at, after["edited"]) == (True, time_to_string(edited))


def test_suspension_lets_a_run_go_on_and_the_last_run_goes_by_its_start(api, job):
    api(id=job.pk, action="run")
    api(action="suspend")
    inline.run_due()

    shown = api(id=job.pk).job

    run = JobRun.objects.get()
    assert (shown["lastrun_status"], shown["lastrun"]) == ("OK", time_to_string(run.started_at))
    assert jobs.get(job).last_run_at == run.started_at


def test_a_manual_job_has_no_slot_and_waits(api):
    job = jobs.define("by hand", schedule=Manual(), steps=STEPS)

    assert api(id=job.pk).job["status"] == "waiting"
    assert not RecurrentTask.objects.exclude(next_execution_time=None).exists()


def test_suspending_and_resuming_may_be_repeated(api):
    for action in ("resume", "suspend", "suspend", "resume", "resume"):
        reply = api(action=action)
        assert (reply.code, reply.job) == (200, None)
        assert getattr(recurrence.suspension(), "by", None) == ("ada" if action == "suspend" else None)
    assert LogEntry.objects.count() == 2


@pytest.mark.quick_on_postgres
@pytest.mark.parametrize(
    ("parameters", "code", "words"),
    [
        ({"password": "wrong", "action": "explode", "id": "x"}, 403, "wrong"),
        ({"action": "explode", "id": 0}, 400, "one of status"),
        ({"action": "activte", "id": 0}, 400, "Did you mean 'activate'?"),
        ({"do": None, "id": 0}, 400, "875"),
        ({"do": 827, "action": "suspend"}, 400, "875"),
        ({}, 400, "'id'"),
        ({"id": "1.0"}, 400, "'id'"),
        ({"id": "²"}, 400, "'id'"),
        ({"id": "9" * 5000}, 400, "'id'"),
        ({"id": [1, 2]}, 400, "more than once"),
        ({"id": list(range(2000))}, 400, "too many"),
        ({"id": 0}, 404, "no job 0"),
        ({"id": 10**17}, 404, "no job"),
    ],
)
def test_a_refusal_names_its_cause(api, parameters, code, words):
    reply = api(**parameters)
    assert (reply.code, words in reply.message, recurrence.suspension()) == (code, True, None)


@pytest.mark.once
def test_a_head_request_changes_nothing(client, ada):
    response = client.head("/.Node/", {"do": 875, "action": "suspend"}, headers=ada.bearer)
    assert (response.status_code, recurrence.suspension()) == (405, None)


def test_a_tenants_member_reaches_only_that_tenants_jobs(api, account, job):
    ours, theirs = (Tenant.objects.create(name=name) for name in ("ours", "theirs"))
    own, foreign = (jobs.define("report", steps=STEPS, tenant=tenant) for tenant in (ours, theirs))
    account("bob", "use_control_api", tenant=ours)

    for action in ("status", "run", "deactivate", "activate"):
        codes = [api(login="bob", id=each.pk, action=action).code for each in (own, foreign, job)]
        assert codes == [200, 404, 404]
    assert [api(login="bob", action=action).code for action in ("suspend", "resume")] == [403, 403]
    assert (JobRun.objects.get().job, recurrence.suspension()) == (own, None)
    assert api(id=foreign.pk).code == 200


def test_a_deleted_job_is_not_found(api, job):
    jobs.delete(job)
    assert api(id=job.pk).code == 404


def test_markup_and_control_characters_stay_text(api, job):
    Job.objects.update(name="</name><a b='&amp;'>]]>", description="one\r\ntwo\t\x1b[0m\uffff é😀")
    shown = api(id=job.pk).job
    assert shown["name"] == "</name><a b='&amp;'>]]>"
    assert shown["description"] == "one\r\ntwo\t\ufffd[0m\ufffd é😀"


WORDS = ["875", "ada", "right", "status", "run", "activate", "deactivate", "suspend", "resume", "1", "\0"]
VALUES = st.one_of(st.none(), st.sampled_from(WORDS), st.text(), st.integers(), st.binary())
FUZZ = settings(max_examples=80, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))


@pytest.mark.quick_on_postgres
@FUZZ
@given(
    st.dictionaries(st.sampled_from(["do", "login", "password", "id", "action", "x"]), VALUES, max_size=3),
    st.sampled_from(["get", "post"]),
)
def test_any_parameters_get_a_well_formed_answer(api, ada, job, parameters, method):
    assert api(method, **{"password": ada.token, "id": job.pk, **parameters}).code in (200, 400, 403, 404)


@pytest.mark.quick_on_postgres
@FUZZ
@given(
    st.binary(),
    st.sampled_from(
        ["application/x-www-form-urlencoded", "multipart/form-data; boundary=a", "multipart/form-data"]
    ),
    st.sampled_from(["", "Basic ", "Bearer "]),
    st.text(st.characters(max_codepoint=255)),
)
def test_any_body_and_header_are_refused_in_xml(client, db, body, content_type, scheme, secret):
    response = client.generic(
        "POST", "/.Node/", body, content_type, headers={"Authorization": scheme + secret}
    )
    assert ElementTree.fromstring(response.content).findtext("code") in ("400", "403")
