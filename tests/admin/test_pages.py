import html
import re
from datetime import UTC, datetime, timedelta
from html import unescape

import pytest
from django.contrib.admin.models import LogEntry
from django.utils import timezone

from tasks_app import jobs, summaries, testing
from tasks_app.engine import queues
from tasks_app.models import Beat, Job, TaskRun, WorkerTask
from tasks_app.observability import rollup
from tasks_app.operations import amounts
from tasks_app.operations.monitoring import counts
from tasks_app.operations.reading import search
from tests.sample.admin_pages import sign_in
from tests.sample.basics import add, fail
from tests.support.pages import ROOT, act, confirm, form_of, post, read
from tests.support.statements import round_trips

MARKUP = "<i>&amp;"


def crawl(client):
    """Follow every link from the overview, once for each shape of address, and return the pages."""
    pages, shapes, ahead = {}, set(), [ROOT]
    while ahead:
        url = ahead.pop(0)
        path, _, query = url.partition("?")
        shape = (path, *re.findall(r"(?:^|&)(\w+)", query))
        if shape in shapes:
            continue
        shapes.add(shape)
        response = client.get(url, follow=True)
        assert response.status_code == 200, url
        assert response.request["QUERY_STRING"] != "e=1", url
        pages[url] = response.text
        links = [unescape(link) for link in re.findall(r'href="([^"#]*)', response.text)]
        ahead += [link for link in links if link.startswith(ROOT) and "_changelist_filters" not in link]
        ahead += [path + link for link in links if link.startswith("?") and not query]
    return pages


@pytest.mark.quick_on_postgres
def test_every_page_opens_keeps_text_as_text_and_hides_secrets(admin_client):
    secret = {"user": MARKUP, "password": "hunter2"}
    steps = [
        jobs.Call(sign_in, **secret),
        jobs.Call(fail, message=MARKUP),
        jobs.Shell("date", env={"TOKEN": "hunter2"}),
    ]
    job = jobs.define(MARKUP, description=MARKUP, schedule="0 3 * * *", steps=steps)
    jobs.update(job, steps=steps[:2], comment=MARKUP)
    act(admin_client, "job", "run_now", job)
    sign_in.enqueue(**secret)
    fail.enqueue(message=secret)
    jobs.run(jobs.define("leaky", steps=[jobs.Shell("echo $TOKEN; exit 1", env={"TOKEN": "hunter2"})]))
    testing.run_due(allow_failures=True)
    sign_in.using(queue=MARKUP, name=MARKUP).enqueue(**secret)
    sign_in.using(run_after=timedelta(hours=1)).enqueue(**secret)

    pages = crawl(admin_client)

    assert {f"{ROOT}job/{job.pk}/edit/", f"{ROOT}job/actions/"} < pages.keys()
    for model in "taskrun", "workertask", "futuretask", "jobrun", "notification":
        assert any(re.match(rf"{ROOT}{model}/\d+/change/", url) for url in pages)
    for url, page in pages.items():
        assert MARKUP not in page, url
        assert "hunter2" not in page, url
        assert "2retnuh" not in page, url
        assert not re.search(r'(src|<link[^>]*href)="(https?:)?//', page), url
    assert admin_client.get(ROOT + "taskrun/?data__contains=hunter").status_code == 400


@pytest.mark.once
def test_every_page_opens_when_there_is_nothing(admin_client):
    pages = crawl(admin_client)

    assert "There are no jobs yet" in pages[ROOT + "job/"]
    assert "No worker is running" in pages[ROOT + "worker/"]


def test_odd_addresses_are_no_server_errors(admin_client):
    huge = "9" * 30
    for path in (
        *(
            "taskrun/?before=soon",
            "taskrun/?q=%00",
            f"taskrun/?q={huge}",
            "taskrun/?outcome=x",
            "jobrun/?job=x",
        ),
        *(f"workertask/?before={huge}", f"workertask/{huge}/change/", "workertask/x/change/", "job/?p=99"),
        *("workertask/add/?like=x", "job/actions/?before=x", f"job/{huge}/edit/", "job/?o=9"),
        *("taskrun/?since=9999-12-31T23:59:59-23:00", "taskrun/?before=0001-01-01T00:00%2B14:00"),
        *(f"jobrun/?job={huge}", "worker/%00/change/", "beat/%00/history/"),
    ):
        assert admin_client.get(ROOT + path, follow=True).status_code in (200, 404), path
    for selected in "x", "#1", huge:
        assert (
            post(admin_client, "job/", {"action": "run_now", "_selected_action": selected}).status_code == 400
        )


def test_the_overview_counts_by_queue_and_by_minute(admin_client):
    add.enqueue_many([{"a": 1}] * 3)
    fail.using(queue="mail").enqueue()
    testing.run_due(allow_failures=True)
    add.using(queue="mail").enqueue_many([{"a": 1}] * 2)
    now = timezone.now()
    WorkerTask.objects.filter(pk=WorkerTask.objects.first().pk).update(due_time=now - timedelta(hours=2))
    TaskRun.objects.update(finished_at=now)
    TaskRun.objects.filter(status="failed").update(finished_at=now - timedelta(minutes=2))

    default, mail = counts.queue_states(now - timedelta(days=1))
    rollup.roll_up()

    assert [(str(each.waiting), str(each.failed)) for each in (default, mail)] == [("0", "0"), ("2", "1")]
    assert mail.oldest == now - timedelta(hours=2)
    page = read(admin_client, "")
    assert "a queue that no worker serves: mail" in page
    assert re.findall(r">([^<>]+)</a> in the last hour", page) == ["4", "25.0%"]
    bars = re.findall(r'<a href="/admin/tasks_app/([^"]+)" tabindex="-1"[^>]*: (\S+)">', page)
    assert [count for _, count in bars] == ["1", "3", "100.0%"]
    assert "3 in this list" in " ".join(read(admin_client, html.unescape(bars[1][0])).split())
    TaskRun.objects.all().delete()
    assert "Queue 'mail' is not moving" in read(admin_client, "")


@pytest.mark.once
@pytest.mark.parametrize("hours", [-3, 3])
def test_pages_go_by_the_databases_clock(admin_client, monkeypatch, hours):
    now = timezone.now()
    Beat.objects.create(id="here", host="here", pid=1)
    Beat.objects.create(id="gone", host="gone", pid=1, last_seen=now - timedelta(hours=2))
    add.enqueue(1)
    testing.run_due()
    rollup.roll_up()
    monkeypatch.setattr(timezone, "now", lambda: datetime.now(UTC) + timedelta(hours=hours))

    beats, overview = read(admin_client, "beat/"), read(admin_client, "")

    assert re.findall(r'class="badge (\w+)', beats) == ["silent", "alive"]
    assert "2\xa0h ago" in beats
    assert ">1</a> in the last hour" in overview


@pytest.mark.once
def test_a_task_has_the_same_state_in_its_list_and_on_its_page(admin_client):
    held, later = add.enqueue(1), add.using(run_after=timedelta(hours=1)).enqueue(1)
    WorkerTask.objects.update(parked=True)

    for page, task, state in ("workertask", held, "held"), ("futuretask", later, "scheduled"):
        for path in f"{page}/", f"{page}/{task.id}/change/":
            assert re.findall(r'class="badge (\w+)', read(admin_client, path)) == [state], path


def test_counts_stop_at_a_cap_and_say_so(admin_client, monkeypatch):
    monkeypatch.setattr(amounts, "COUNT_CAP", 3)
    add.enqueue_many([{"a": 1}] * 5)

    assert "<strong>3+</strong> Waiting" in read(admin_client, "")
    assert "3 or more" in read(admin_client, "workertask/")
    monkeypatch.setattr("tasks_app.overview.SUMMARY_ROWS", 1)
    assert "And 3+ more." in read(admin_client, "?summaries")
    assert summaries.worker(1)[0]["left_out"] == 4


def test_a_search_goes_back_a_window_at_a_time(admin_client, monkeypatch):
    monkeypatch.setattr(search, "SEARCHED_ROWS", 2)
    needle = add.using(name="needle").enqueue(1)
    add.enqueue_many([{"a": 1}] * 4)

    first = admin_client.get(ROOT + "workertask/?q=needle").context["cl"]
    second = admin_client.get(ROOT + "workertask/" + first.older_url).context["cl"]
    by_id = admin_client.get(ROOT + f"workertask/?q=%23{needle.id}").context["cl"]

    assert [[task.pk for task in page.result_list] for page in (first, second, by_id)] == [
        [],
        [needle.id],
        [needle.id],
    ]
    assert "Look further back" in read(admin_client, "workertask/?q=needle")


@pytest.mark.once
def test_pages_follow_one_another(admin_client):
    ids = [handle.id for handle in add.enqueue_many([{"a": 1}] * 70)]

    pages = [admin_client.get(f"{ROOT}workertask/?p={number}").context["cl"].result_list for number in (1, 2)]

    assert [task.pk for page in pages for task in page] == ids[::-1]


@pytest.mark.once
def test_more_rows_take_no_more_queries(admin_client):
    def queries_after_adding(names):
        for name in names:
            jobs.run(jobs.define(name, schedule="@daily", steps=[jobs.Call(fail)]))
        testing.run_due(allow_failures=True)
        with round_trips() as queries:
            for path in "", "job/", "jobrun/", "taskrun/", "notification/":
                read(admin_client, path)
        return len(queries)

    assert queries_after_adding("a") == queries_after_adding("bcdef")


@pytest.mark.once
def test_a_job_says_why_it_does_not_run(admin_client):
    job = jobs.define("nightly", schedule="0 3 * * *", steps=[jobs.Call(add, a=1)], queue="slow")
    now = timezone.now()
    skipped = job.runs.create(
        version=1,
        status="skipped",
        skip_reason="missed",
        slot=now,
        last_slot=now,
        slot_count=7,
        finished_at=now,
    )
    run = jobs.run(job)
    queues.pause("slow")

    page = read(admin_client, f"job/{job.pk}/change/")

    for reason in (
        "No beat is running",
        "“slow” is paused",
        "No worker serves",
        "No scheduler was running (7 slots)",
    ):
        assert reason in page
    assert "7 slots, from" in read(admin_client, f"jobrun/{skipped.pk}/change/")

    def says_running():
        paths = "job/", f"job/{job.pk}/change/", "jobrun/", f"jobrun/{run.pk}/change/"
        return {bool(re.search(r'class="(badge )?running"', read(admin_client, path))) for path in paths}

    assert says_running() == {False}
    WorkerTask.objects.update(lock_token=1)
    assert says_running() == {True}


@pytest.mark.once
def test_a_job_that_was_damaged_from_outside_can_be_opened_and_mended(admin_client):
    job = jobs.define("nightly", steps=[jobs.Call(add, a=1)])
    Job.objects.update(schedule="nonsense", steps=[{"type": "gone", "data": {}, "options": {}}, 7])

    assert "Not valid" in read(admin_client, "job/")
    assert "no task type “gone”" in read(admin_client, f"job/{job.pk}/change/")
    mended = {"schedule-kind": "manual", "step-0-type": add.type, "step-0-arguments": '{"a": 1}'}
    post(admin_client, f"job/{job.pk}/edit/", form_of(admin_client, f"job/{job.pk}/edit/") | mended)
    assert jobs.get(job).steps == job.steps


@pytest.mark.once
def test_an_action_reports_what_it_did_and_what_it_skipped(admin_client):
    add.enqueue(1), fail.enqueue(), fail.enqueue()
    runs = testing.run_due(allow_failures=True)

    page = act(admin_client, "taskrun", "retry", *runs)
    assert "Retried 2 task runs" in page
    assert "attempt 1”: succeeded." in page

    waiting = list(WorkerTask.objects.all())
    assert "Cancel: 2 tasks?" in act(admin_client, "workertask", "cancel", *waiting)
    assert WorkerTask.objects.count() == 2
    assert "Cancelled 2 tasks" in act(admin_client, "workertask", "cancel", *waiting, confirmed="")
    assert "cancelled" in read(admin_client, f"workertask/{waiting[0].pk}/change/")


@pytest.mark.once
def test_an_action_on_all_that_match_asks_first_and_logs_only_changes(admin_client):
    steps = [jobs.Call(add, a=1)]
    jobs.define_many({"name": name, "steps": steps, "is_active": name != "off"} for name in ("a", "b", "off"))
    everything = {"select_across": "1", "index": "0"}

    assert "Run now: 3 jobs?" in act(admin_client, "job", "run_now", 0, **everything)
    assert not WorkerTask.objects.exists()

    page = confirm(admin_client, act(admin_client, "job", "deactivate", 0, **everything))
    assert "Deactivated 2 jobs" in page
    assert "Skipped “off”: inactive already" in page
    assert sorted(LogEntry.objects.values_list("object_repr", flat=True)) == ["a", "b"]
    assert list(Job.objects.order_by("name").values_list("is_active", "version", "modified_by")) == [
        *[(False, 2, "admin")] * 2,
        (False, 1, "system"),
    ]
    assert "Activated “a”" in act(admin_client, "job", "activate", jobs.get("a"))
    assert jobs.get("a").is_active


@pytest.mark.once
def test_a_task_is_enqueued_again_with_edits_and_its_secret(admin_client):
    cancelled = sign_in.using(queue="auth", name="ada").enqueue("ada", "hunter2")
    cancelled.cancel()
    path = f"workertask/add/?like={cancelled.run.pk}"
    form = form_of(admin_client, path)
    form |= {"arguments": form["arguments"][0].replace("ada", "bob"), "run_after": "2090-03-01 09:00"}

    assert "Enqueued" in post(admin_client, path, form).text

    task = testing.assert_enqueued(sign_in, "bob", "hunter2")
    assert (task.queue, task.name, task.run_after.year) == ("auth", "ada", 2090)


@pytest.mark.once
def test_the_test_mail_arrives_or_says_why_not(admin_client, settings, smtp):
    assert "No mail is configured" in read(admin_client, "")
    assert 'class="warning"' in post(admin_client, "notification/test-mail/").text

    settings.SCHEDULER_JOB_FAILURE_EMAIL_TO = "ops@example.org"

    assert "Sent a test mail to ops@example.org" in post(admin_client, "notification/test-mail/").text
    assert len(smtp.messages) == 1
    assert "No mail is configured" not in read(admin_client, "")


@pytest.mark.quick_on_sqlite
def test_a_traceback_is_unfolded_unless_an_exit_code_tells_the_story(admin_client):
    fail.enqueue()
    [run] = testing.run_due(allow_failures=True)
    unfolded = f'id="traceback-{run.pk}" open'

    assert unfolded in read(admin_client, f"taskrun/{run.pk}/change/")
    TaskRun.objects.update(exit_code=3)
    assert unfolded not in read(admin_client, f"taskrun/{run.pk}/change/")
