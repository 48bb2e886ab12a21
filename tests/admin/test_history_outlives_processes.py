from xml.etree import ElementTree

import pytest

from tasks_app import jobs
from tasks_app.templatetags.belfry_admin import duration
from tests.support.pages import read


@pytest.mark.postgres
def test_nothing_is_forgotten_with_the_broker_and_every_process(cluster, backend, admin_client):
    worker = cluster.worker(concurrency=1)
    job = jobs.define("report", schedule="0 0 29 2 *", steps=[jobs.Shell("expr 6000 + 789")])
    run = jobs.wait(jobs.run(job), timeout=60)

    worker.kill()
    backend.empty_broker()
    cluster.worker(concurrency=1)

    run_page, job_page = (
        read(admin_client, f"jobrun/{run.pk}/change/"),
        read(admin_client, f"job/{job.pk}/change/"),
    )
    assert ">6789\n</pre>" in run_page
    assert f"<dd>{duration(run.duration)}</dd>" in run_page
    assert f'?job={job.pk}">1</a>' in job_page
    assert job.next_run_at.isoformat() in job_page
    reply = admin_client.get("/.Node/", {"do": 875, "login": "admin", "password": "password", "id": job.pk})
    told = ElementTree.fromstring(reply.content).find("job")
    assert [told.findtext(name) for name in ("runs", "lastrun_status", "status")] == ["1", "OK", "waiting"]
