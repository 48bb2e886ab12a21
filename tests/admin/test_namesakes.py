"""Two tenants each have a job called nightly."""

import pytest

from tasks_app import jobs
from tasks_app.models import JobRun, LoggedAction, Notification, Tenant
from tests.sample.basics import fail
from tests.support.jobs import work
from tests.support.pages import act, read
from tests.support.statements import round_trips

pytestmark = pytest.mark.django_db


def nightly(*tenants):
    return [
        jobs.define(
            "nightly",
            schedule="@daily",
            steps=[jobs.Call(fail)],
            attempts=1,
            tenant=Tenant.objects.create(name=name),
        )
        for name in tenants
    ]


def test_mail_and_rows_name_the_tenant(admin_client):
    both = nightly("acme", "globex")
    act(admin_client, "job", "run_now", *both)
    work()

    names = ["nightly (acme)", "nightly (globex)"]
    assert sorted(Notification.objects.values_list("title", flat=True)) == [
        f"Scheduler Run Failed: {name}" for name in names
    ]
    assert sorted(LoggedAction.objects.values_list("subject", flat=True)) == names
    asked = (
        act(admin_client, "job", "delete", *both),
        act(admin_client, "jobrun", "cancel", *JobRun.objects.all()),
    )
    for page in (*asked, *(read(admin_client, path) for path in ("", "notification/", "recurrenttask/"))):
        assert all(name in page for name in names)
    assert "nightly</a> (globex)" in read(admin_client, "taskrun/")


@pytest.mark.parametrize(("model", "action"), [("job", "delete"), ("jobrun", "cancel")])
def test_naming_them_takes_no_query_for_each(admin_client, model, action):
    def count_queries(*tenants):
        runs = [*map(jobs.run, nightly(*tenants))]
        rows = [run.job_id if model == "job" else run.pk for run in runs]
        with round_trips() as sent:
            act(admin_client, model, action, *rows)
            for path in "job/", "jobrun/", "workertask/":
                read(admin_client, path)
        return len(sent)

    count_queries("warming up")
    assert count_queries("a", "b") == count_queries("c", "d", "e", "f", "g")
