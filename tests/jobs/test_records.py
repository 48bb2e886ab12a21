"""Jobs as flat records, their instances and their live status."""

from datetime import datetime
from uuid import UUID, uuid4

import pytest
from django.contrib.auth.models import Group, Permission

from tasks_app import InvalidInput, jobs
from tasks_app.exceptions import AlreadyExists, NotFound, VersionConflict
from tasks_app.jobs import records
from tasks_app.models import Job, Tenant
from tasks_app.schedules import Every
from tests.support.jobs import STEPS, utc, work

pytestmark = pytest.mark.django_db(transaction=True)


def fields(name="scrape", **others):
    return {"job_name": name, "schedule_expression": "*/5  * * * *", "command": "SELECT 1", **others}


@pytest.mark.parametrize(
    "action",
    [
        {"action_type": "execute_sql", "action_payload": {}},
        {"action_type": "execute_sql", "action_payload": {"statement_timeout": 5, "command": "x", "a": [1]}},
        {"action_type": "execute_sql", "action_payload": {"database": "default"}},
        {
            "action_type": "nats_publish",
            "action_payload": {"subject": "a.b", "body": {"x": 1}, "extra": None},
        },
        {"action_type": "nats_publish", "action_payload": {"subject": "a.b", "tenant_id": ""}, "command": ""},
    ],
)
def test_a_record_reads_back_as_it_was_written(action):
    given = fields(
        id=uuid4(), party_id=uuid4(), description="Né.", time_zone="Asia/Kolkata", is_active=False, **action
    )

    written = records.write(**given)

    assert {name: getattr(written, name) for name in given} == given
    assert records.get("scrape") == records.get(given["id"]) == records.get(str(given["id"])) == written
    assert (written.version, written.change_reason_code, written.valid_to) == (1, "system.new_record", None)


def test_every_write_is_a_version_and_keeps_what_a_record_cannot_say():
    first = records.write(fields())
    jobs.update("scrape", missed="skip", queue="slow")

    third = records.write(fields(), change_reason_code="common.correction", change_commentary="Again.")
    with pytest.raises(VersionConflict):
        records.write(first, description="Stale.")
    with pytest.raises(AlreadyExists):
        records.write(fields(version=0))
    renamed = records.write(third, job_name="renamed")

    assert (renamed.id, renamed.version, renamed.change_commentary) == (first.id, 4, "")
    assert (jobs.get("renamed").missed, jobs.get("renamed").options) == ("skip", {"queue": "slow"})
    page = records.versions("renamed", offset=1, limit=2)
    assert ([each.version for each in page.records], page.total) == ([2, 3], 4)
    assert records.version(first.id, 3).change_commentary == "Again."
    with pytest.raises(NotFound):
        records.version(first.id, 5)


@pytest.mark.once
@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"schedule_expression": "0 * * * * *"}, "6"),
        ({"action_type": "launch"}, "execute_sql or nats_publish"),
        ({"action_type": "nats_publish"}, "subject"),
        ({"action_payload": "{"}, "not a JSON object"),
        ({"action_payload": [1]}, "action_payload"),
        ({"id": UUID(int=0)}, "nil"),
        ({"valid_from": utc("2020-01-01")}, "cannot set valid_from"),
        ({"jobname": "x"}, "Did you mean 'job_name'"),
        ({"modified_by": "nobody"}, "no account"),
    ],
)
def test_one_bad_record_stops_its_whole_batch(bad, message):
    with pytest.raises(InvalidInput, match=message):
        records.write_many([fields("good"), fields(**bad)])
    assert not Job.objects.exists()


def test_a_job_that_is_more_than_a_record_is_listed_but_not_overwritten_by_its_record():
    jobs.define("calls", schedule=Every("1h", tz="UTC"), steps=STEPS)

    record = records.get("calls")

    assert (record.action_type, record.schedule_expression) == ("steps", "Every 1 hour (UTC)")
    with pytest.raises(InvalidInput):
        records.write(record, description="New.")


def test_reads_keep_to_a_tenant_and_can_look_back(clock):
    acme = Tenant.objects.create(name="acme")
    a, *_ = records.write_many(
        [fields("a"), fields("b"), fields("c", is_active=False), fields("a", tenant_id=acme.pk)]
    )
    before = clock.now
    clock.advance(hours=1)
    records.write(fields("b", command="SELECT 2"))
    with pytest.raises(NotFound):
        records.delete(a.id, tenant=acme)
    records.delete(a.id, version=1)

    then = records.list_jobs(as_of=before, limit=2)
    assert ([(each.job_name, each.command) for each in then.records], then.total) == (
        [("a", "SELECT 1"), ("b", "SELECT 1")],
        3,
    )
    assert [each.job_name for each in records.list_jobs(offset=1).records] == ["c"]
    assert (records.count(), records.count(tenant="acme")) == (2, 1)
    assert records.versions(a.id).records[0].valid_to == clock.now
    assert [(each.job_name, each.tenant_id) for each in jobs.read_all_active()] == [
        ("b", None),
        ("a", acme.pk),
    ]
    with pytest.raises(InvalidInput, match="time zone"):
        records.list_jobs(as_of=datetime.fromisoformat("2027-01-01"))


@pytest.mark.parametrize(
    ("mode", "report", "changed"),
    [
        ("upsert", (1, 1, 1, 0), ("SELECT 2", "@daily", False, 3)),
        ("insert_only", (1, 0, 2, 0), ("SELECT 1", "@daily", False, 2)),
        ("replace_all", (3, 0, 0, 2), ("SELECT 2", "*/5  * * * *", True, 1)),
    ],
)
def test_importing_shipped_jobs(mode, report, changed):
    records.import_shipped([fields("same"), fields("changed"), fields("own")])
    jobs.update("changed", schedule="@daily", is_active=False)
    own = records.get("own")

    shipped = [fields("same"), fields("changed", command="SELECT 2"), fields("new")]
    assert records.import_shipped(shipped, mode=mode) == report

    now = records.get("changed")
    assert (now.command, now.schedule_expression, now.is_active, now.version) == changed
    assert (records.get("own"), records.get("same").version) == (own, 1)


def test_instances_and_status_show_a_member_only_the_tenant_s_jobs(client, django_user_model):
    acme = Tenant.objects.create(name="acme")
    member = django_user_model.objects.create_user("member")
    acme.members.add(member)
    records.write(fields("system", command="INSERT INTO auth_group (name) VALUES ('written')"))
    broken = records.write(fields("broken", command="SELEKT", tenant_id=acme.pk))
    gone = records.write(fields("gone", tenant_id=acme.pk))
    records.write(fields("paused", tenant_id=acme.pk, is_active=False))
    for job in "system", gone.id, broken.id:
        jobs.run(job)
    work()
    jobs.delete(gone.id)
    jobs.run(broken.id)

    assert client.get("/jobs/status").status_code == 401
    client.force_login(member, "django.contrib.auth.backends.ModelBackend")
    assert client.get("/jobs/status").status_code == client.get("/jobs/instances").status_code == 403
    member.user_permissions.set(Permission.objects.filter(codename__in=["view_job", "view_jobrun"]))

    listed = client.get("/jobs/instances?limit=0").json()
    starting, failed, succeeded = listed["instances"]
    assert (starting["status"], starting["duration_ms"], starting["completed_at"]) == ("starting", None, None)
    assert (failed["status"], failed["action_type"]) == ("failed", "execute_sql")
    assert "SELEKT" in failed["error_message"]
    assert (succeeded["status"], succeeded["job_name"]) == ("succeeded", str(gone.id))
    assert client.get("/jobs/instances?offset=1&limit=1").json() == {**listed, "instances": [failed]}
    assert client.get("/jobs/instances?offset=-1").status_code == 400

    status = client.get("/jobs/status").json()
    running, paused = status["jobs"]
    assert (status["total_running"], status["total_active"]) == (1, 1)
    assert (running["running_count"], running["next_fire_at"][-4:]) == (1, ":00Z")
    assert not {"next_fire_at", "last_run_at", "last_run_status"} & paused.keys()
    assert records.instance_list()["total_available_count"] == 4
    assert Group.objects.get().name == "written"


@pytest.mark.once
def test_a_record_has_defaults_and_its_deletion_a_precondition():
    record = records.write(fields())

    assert (record.action_type, record.action_payload, record.is_active) == ("execute_sql", {}, True)
    assert (record.tenant_id, record.party_id, record.description) == (None, None, "")
    assert (record.modified_by, bool(record.performed_by)) == ("system", True)
    with pytest.raises(VersionConflict):
        records.delete(record.id, version=2)
    with pytest.raises(NotFound):
        records.delete(uuid4())


@pytest.mark.once
def test_the_status_counts_every_instance_under_way_and_a_duration_counts_from_the_trigger(clock):
    record = records.write(fields(party_id=uuid4()))
    job = jobs.update(record.id, overlap="allow")
    clock.fire_at("12:05")
    clock.fire_at("12:10")
    job.runs.update(triggered_at=clock.now)
    [running] = records.scheduler_status()["jobs"]
    clock.advance(seconds=3)
    work()

    assert (running["running_count"], running["last_run_status"]) == (2, "starting")
    assert records.scheduler_status()["jobs"][0]["last_run_status"] == "succeeded"
    newest, _ = records.instance_list()["instances"]
    assert (newest["party_id"], newest["job_definition_id"]) == (str(record.party_id), str(record.id))
    assert (newest["triggered_at"], newest["duration_ms"]) == ("2027-01-04T12:10:00Z", 3000)
