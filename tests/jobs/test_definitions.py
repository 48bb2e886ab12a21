"""Defining jobs, their versions and their tenants."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from itertools import pairwise
from threading import Barrier
from uuid import UUID, uuid4

import pytest
from django.db import IntegrityError, connection, transaction

from tasks_app import InvalidInput, jobs
from tasks_app.exceptions import AlreadyExists, NotFound, VersionConflict
from tasks_app.jobs.scheduling import service
from tasks_app.models import Job, JobVersion, RecurrentTask, Tenant
from tasks_app.schedules import Every
from tests.sample.basics import add
from tests.support.jobs import STEPS, utc

pytestmark = pytest.mark.django_db(transaction=True)


def test_defining_a_known_name_makes_a_version_only_if_something_changed(clock, django_user_model):
    django_user_model.objects.create_user("ada")
    first = jobs.define("report", schedule="0 3 * * *", steps=STEPS, timeout=timedelta(minutes=1))
    same = jobs.define(" report ", schedule="0 3 * * *", steps=STEPS, timeout=60)
    second = jobs.define("report", schedule="0 4 * * *", steps=STEPS, by="ada", comment="Later.")

    assert (first.version, same.version, second.version) == (1, 1, 2)
    assert (second.pk, second.uuid, second.options) == (first.pk, first.uuid, {})
    assert second.next_run_at == utc("2027-01-05 04:00")
    audit = second.versions.order_by("version").values_list(
        "modified_by", "change_reason_code", "change_commentary"
    )
    assert list(audit) == [("system", "system.new_record", ""), ("ada", "system.update", "Later.")]
    assert second.created_by == "system"


def test_a_definition_does_not_undo_what_an_operator_set():
    jobs.update(jobs.define("report", steps=STEPS), is_active=False, notify="a@example.org; b@example.org")

    job = jobs.define("report", schedule=timedelta(hours=1), steps=STEPS)

    assert (job.is_active, job.notify, job.next_run_at) == (False, ["a@example.org", "b@example.org"], None)


def test_periods_have_no_gap_and_no_overlap_even_within_one_instant(clock):
    with transaction.atomic():
        job = jobs.define("report", steps=STEPS)
        for text in "abc":
            jobs.update(job, description=text)
    clock.advance(hours=1)
    jobs.delete(job)

    versions = list(job.versions.order_by("version"))
    assert all(earlier.valid_to == later.valid_from for earlier, later in pairwise(versions))
    assert [JobVersion.objects.as_of(each.valid_from).get() for each in versions] == versions
    assert not JobVersion.objects.as_of(versions[0].valid_from - timedelta(microseconds=1))
    assert not JobVersion.objects.as_of(clock.now)


@pytest.mark.postgres
def test_the_database_refuses_periods_that_overlap():
    job = jobs.update(jobs.define("report", steps=STEPS), description="Second.")

    with pytest.raises(IntegrityError, match="versions_do_not_overlap"):
        job.versions.filter(version=1).update(valid_to=job.valid_from + timedelta(microseconds=1))


def test_preconditions():
    jobs.define("report", steps=STEPS, expected_version=0)
    jobs.update("report", description="Second.", expected_version=1)

    with pytest.raises(AlreadyExists):
        jobs.define("report", steps=STEPS, expected_version=0)
    with pytest.raises(VersionConflict, match="at version 2, not 1"):
        jobs.update("report", description="Stale.", expected_version=1)
    with pytest.raises(VersionConflict):
        jobs.delete("report", expected_version=1)
    with pytest.raises(NotFound):
        jobs.define("other", steps=STEPS, expected_version=1)
    assert list(Job.objects.values_list("name", "description")) == [("report", "Second.")]


def test_writers_at_the_same_moment_each_get_a_version():
    barrier = Barrier(4)

    def write(number):
        barrier.wait()
        try:
            return jobs.define("report", steps=STEPS, description=str(number)).version
        finally:
            connection.close()

    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(write, range(4))) == [1, 2, 3, 4]
    assert RecurrentTask.objects.count() == 1


def test_define_many_is_all_or_nothing():
    jobs.define("b", steps=STEPS)

    with pytest.raises(InvalidInput, match="In the job 'c'"):
        jobs.define_many([{"name": "a", "steps": STEPS}, {"name": "c", "steps": STEPS, "schedule": "soon"}])
    with pytest.raises(AlreadyExists):
        jobs.define_many([{"name": name, "steps": STEPS, "expected_version": 0} for name in "ab"])
    with pytest.raises(InvalidInput, match="defined twice"):
        jobs.define_many([{"name": "a", "steps": STEPS}] * 2)
    assert Job.objects.count() == 1

    stored = jobs.define_many({"name": name, "steps": STEPS, "description": "New."} for name in "cba")
    assert [(job.name, job.version) for job in stored] == [("c", 1), ("b", 2), ("a", 1)]


@pytest.mark.once
@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"schedule": "0 0 31 2 *"}, "31"),
        ({"schedule": "0 0 0 * * *"}, "6"),
        ({"shedule": "@daily"}, "Did you mean 'schedule'"),
        ({"steps": []}, "list of 1 to"),
        ({"steps": [add]}, "is not a step"),
        ({"steps": [jobs.Call(add, c=1)]}, "'[ac]'"),
        ({"missed": "some"}, "latest, skip, all"),
        ({"notify": "nobody"}, "not a mail address"),
        ({"description": "a\0b"}, "NUL"),
        ({"uuid": UUID(int=0)}, "nil"),
        ({"uuid": "abc"}, "UUID"),
        ({"expected_version": "1"}, "expected version"),
        ({"tenant": ["a"]}, "tenant"),
        ({"by": "nobody"}, "no account"),
        ({"reason": "whim"}, "system.new_record"),
    ],
)
def test_a_bad_definition_is_refused_with_the_cause(fields, message):
    with pytest.raises(InvalidInput, match=message):
        jobs.define("report", **{"steps": STEPS, **fields})
    assert not Job.objects.exists()


def test_a_known_uuid_renames_its_job():
    uuid = uuid4()
    job = jobs.define("old", steps=STEPS, uuid=str(uuid))
    jobs.define("taken", steps=STEPS)

    assert jobs.define("new", steps=STEPS, uuid=uuid).pk == job.pk
    with pytest.raises(AlreadyExists):
        jobs.define("taken", steps=STEPS, uuid=uuid)
    with pytest.raises(AlreadyExists):
        jobs.update(uuid, name="taken")
    with pytest.raises(AlreadyExists):
        jobs.define("stolen", steps=STEPS, uuid=uuid, tenant=Tenant.objects.create(name="acme"))
    assert jobs.get(uuid).name == "new"


def test_deleting_keeps_the_history_and_frees_the_name():
    old = jobs.define("report", schedule="@daily", steps=STEPS)
    jobs.run(old)
    jobs.delete("report")

    with pytest.raises(NotFound):
        jobs.get("report")
    new = jobs.define("report", schedule="@daily", steps=STEPS)
    assert (new.version, new.uuid != old.uuid) == (1, True)
    assert (old.versions.count(), old.runs.count()) == (1, 1)


def test_a_name_is_free_again_after_its_row_was_deleted_directly():
    jobs.define("report", schedule="@daily", steps=STEPS)
    Job.objects.all().delete()

    assert jobs.define("report", schedule="@daily", steps=STEPS).next_run_at


def test_restoring_makes_a_new_version():
    jobs.define("report", schedule=Every("1h"), steps=STEPS, priority=3)
    jobs.define("report", steps=STEPS, is_active=False)

    job = jobs.restore("report", 1)

    assert (job.version, job.options, job.is_active) == (3, {"priority": 3}, False)


def test_a_change_made_directly_becomes_a_version():
    job = jobs.define("report", steps=STEPS)
    job.description = "Saved."
    job.save()

    service.review(0)
    service.review(0)

    current = job.versions.get(valid_to=None)
    assert (current.version, current.description) == (2, "Saved.")
    assert current.change_reason_code == "system.external_change"


def test_each_tenant_has_its_own_names_and_members_see_only_theirs(django_user_model):
    acme, other = Tenant.objects.create(name="acme"), Tenant.objects.create(name="other")
    member, operator = (django_user_model.objects.create_user(name) for name in ("member", "operator"))
    acme.members.add(member)

    system, own, foreign = jobs.define_many(
        {"name": "report", "schedule": "@daily", "steps": STEPS, "tenant": tenant}
        for tenant in (None, "acme", other)
    )

    assert [jobs.get("report", tenant=tenant) for tenant in (None, acme, other.pk)] == [system, own, foreign]
    assert list(Job.objects.visible_to(member)) == [own]
    assert not Job.objects.visible_to(operator).exists()
    operator.is_superuser = True
    assert Job.objects.visible_to(operator).count() == 3
    with pytest.raises(IntegrityError):
        Job.objects.filter(pk=own.pk).update(tenant=None)


@pytest.mark.once
def test_a_lookup_in_a_tenant_finds_no_other_s_job(db):
    job = jobs.define("job", steps=STEPS, tenant=Tenant.objects.create(name="acme"))
    Tenant.objects.create(name="other")

    for reference in job.pk, job.uuid:
        assert jobs.get(reference) == jobs.get(reference, tenant="acme") == job
        with pytest.raises(NotFound):
            jobs.get(reference, tenant="other")


@pytest.mark.once
@pytest.mark.parametrize(
    ("given", "message"),
    [({"schedule": 0}, "a timedelta"), ({"schedule": 60}, "a timedelta"), ({"by": 7}, "account")],
)
def test_a_number_is_neither_a_schedule_nor_an_account(db, given, message):
    with pytest.raises(InvalidInput, match=message):
        jobs.define("job", steps=STEPS, **given)


@pytest.mark.once
def test_a_deleted_job_is_not_taken_for_its_namesake(db):
    run = jobs.run(jobs.define("job", steps=STEPS))
    jobs.cancel(run)
    jobs.delete("job")
    jobs.define("job", steps=STEPS)

    with pytest.raises(NotFound, match="'job' has been deleted"):
        jobs.resume(run)


@pytest.mark.once
def test_switching_many_refuses_what_is_no_job_or_no_flag(db):
    job = jobs.define("job", steps=STEPS, is_active=False)

    with pytest.raises(InvalidInput, match="is_active"):
        jobs.switch_many([job], is_active="no")
    with pytest.raises(NotFound, match="no job 'other'"):
        jobs.switch_many([job, "other"], is_active=True)
    assert jobs.get(job).version == 1
    jobs.switch_many(["job"], is_active=True)
    assert jobs.get(job).is_active
