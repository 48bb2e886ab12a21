"""Changes that go around `jobs.update`."""

from uuid import uuid4

import pytest

from tasks_app import jobs
from tasks_app.jobs.scheduling import service
from tasks_app.models import Job
from tests.support.jobs import STEPS, history, work


@pytest.mark.parametrize("description", ["", "changed"])
def test_saving_an_outdated_copy_makes_the_next_version(clock, description):
    outdated = jobs.define("job", schedule="0 13 * * *", steps=STEPS)
    jobs.update("job", schedule="0 14 * * *")
    outdated.description = description
    outdated.save()

    service.review(0)
    clock.fire_at("13:00")
    work()

    assert jobs.get("job").version == outdated.versions.get(valid_to=None).version == 3
    assert history(outdated) == ["13:00 succeeded"]


def test_a_change_of_the_party_alone_makes_a_version(clock):
    job, party = jobs.define("job", steps=STEPS), uuid4()

    for value in party, party, None, None:
        Job.objects.update(party_id=value)
        service.review(0)

    assert [each.party_id for each in job.versions.order_by("version")] == [None, party, None]


def test_saving_an_outdated_copy_of_a_deleted_job_brings_it_back(clock):
    outdated = jobs.define("job", schedule="0 13 * * *", steps=STEPS)
    jobs.delete(jobs.update("job", description="Second."))
    clock.advance(seconds=1)
    outdated.save()

    service.review(0)

    assert (jobs.get("job").version, jobs.get("job").next_run_at.hour) == (3, 13)
