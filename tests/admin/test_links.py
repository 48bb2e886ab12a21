"""Every link leads to a page that the account may open."""

import re
from datetime import timedelta
from html import unescape

import pytest
from celery import chain
from django.contrib import admin
from django.contrib.auth.models import Permission
from django.utils.safestring import mark_safe
from django_celery_beat.models import IntervalSchedule, PeriodicTask

from tasks_app import Batch, jobs, testing
from tasks_app.celery.periodic import bookmarks
from tasks_app.models import Beat, Tenant, Worker
from tasks_app.observability import rollup
from tasks_app.workflows import Workflow
from tests.sample.admin_pages import connect, export
from tests.sample.basics import add, fail
from tests.support.pages import read


def stumble(flow):
    raise ValueError("No luck.")


@pytest.fixture
def rows_of_every_kind(transactional_db):
    job = jobs.define(
        "nightly", schedule="@daily", steps=[jobs.Call(fail)], tenant=Tenant.objects.create(name="a")
    )
    jobs.run(job)
    with Batch("mailing") as batch:
        fail.using(batch=batch).enqueue()
        add.using(batch=batch, run_after=timedelta(hours=1)).enqueue(1)
    chain(connect.si("ada", "hunter2"), export.si()).delay()
    Workflow("linked", [stumble]).start({})
    failure = fail.enqueue()
    testing.run_due(allow_failures=True)
    failure.retry()
    jobs.run(job)
    rollup.roll_up()
    daily = IntervalSchedule.objects.create(every=1, period="days")
    PeriodicTask.objects.create(name="report", task=add.type, interval=daily)
    bookmarks.review_all()
    Worker.objects.create(id="here", host="here", pid=1)
    Beat.objects.create(id="here", host="here", pid=1)


def dead_ends(client):
    """Follow each link from the home page, once for each shape of address, and return those that fail."""
    seen, ahead, failed = set(), [("", "/admin/")], []
    while ahead:
        origin, url = ahead.pop()
        # The pages of tasks differ with their owners.
        shape = url if "/taskrun/" in url and "?" not in url else re.sub(r"\d+", "", url.partition("?")[0])
        if shape not in seen:
            seen.add(shape)
            response = client.get(url, follow=True)
            if response.status_code != 200:
                failed.append(f"{origin} leads to {url}")
            links = re.findall(r'<a [^>]*?href="(?:https?://[^/"]+)?(/admin/[^"#]*)', response.text)
            ahead += [(url, unescape(link)) for link in links]
    return failed


def test_no_single_permission_leads_to_a_refusal(rows_of_every_kind, staff):
    ours = Permission.objects.filter(content_type__app_label="tasks_app").values_list("codename", flat=True)
    failed = {each: dead_ends(staff(each, "access_all_tenants")) for each in [*ours, "view_periodictask"]}
    failed["a member"] = dead_ends(staff("view", tenant="a"))

    assert {account: links for account, links in failed.items() if links} == {}


@pytest.mark.once
def test_a_tile_keeps_its_number_where_it_cannot_lead_on(staff):
    add.enqueue(1)

    assert '<a class="card"><strong>1</strong> Waiting</a>' in read(staff("view_queue"), "")
    assert '?state=waiting"><strong>1</strong>' in read(staff("view_queue", "view_workertask"), "")


@pytest.mark.once
def test_a_project_s_own_links_stay(staff, monkeypatch):
    link = '<a href="/admin/auth/user/me/">My profile</a>'
    monkeypatch.setattr(admin.site, "site_header", mark_safe(link))
    client = staff("view_queue")

    assert [path for path in ("", "queue/") if link not in read(client, path)] == []


@pytest.mark.once
def test_the_home_page_lists_sections_and_not_tables(admin_client, staff):
    def listed(client):
        ours = read(client, "/admin/").partition('class="app-tasks_app')[2].partition("</table>")[0]
        return re.findall(r'<th scope="row"[^>]*>\s*<a href="/admin/tasks_app/([^"]*)"[^>]*>([^<]*)', ours)

    assert [name for _, name in listed(admin_client)] == [
        *("Batches", "Notifications", "Queues", "Schedules", "Tasks", "Tenants", "Workflow runs")
    ]
    assert listed(staff("view_jobrun")) == [("jobrun/", "Job runs")]


@pytest.mark.once
def test_a_project_can_still_order_its_home_page_for_every_site(admin_client, monkeypatch):
    usual = admin.AdminSite.get_app_list
    monkeypatch.setattr(admin.AdminSite, "get_app_list", lambda *arguments: usual(*arguments)[::-1])

    names = [app["name"].lower() for app in admin_client.get("/admin/").context["app_list"]]

    assert names == sorted(names, reverse=True) != sorted(names)
