"""`JobQueue`: documents, views, locks, items and totals."""

import re
from datetime import timedelta
from types import SimpleNamespace

import pytest
from django.db import connection
from django.db.models.functions import Now

from tasks_app import InvalidInput
from tasks_app.engine.database import db
from tasks_app.exceptions import NotFound
from tasks_app.models import Notification, WorkflowRun
from tasks_app.workflows import JobQueue
from tasks_app.workflows.storage import views

pytestmark = pytest.mark.django_db

TEN_O_CLOCK = 1_800_007_200


def message(meta=None, **options):
    return {"meta": meta or {}, "data": {"command": "bill", "options": options}}


def worker(name):
    jobs = JobQueue(name)
    jobs.jobqueue_sync_delay = 0
    return jobs


@pytest.fixture
def jobs(monkeypatch):
    monkeypatch.setattr(views, "_views", {"jobqueue": dict(views._views["jobqueue"])})
    return worker("ours")


@pytest.fixture
def at(monkeypatch):
    return lambda seconds: monkeypatch.setattr("time.time", lambda: TEN_O_CLOCK + seconds)


def test_defaults_and_configuration(settings):
    jobs = JobQueue()
    assert (jobs.jobqueue_db, jobs.jobqueue_sync_delay, jobs.job) == ("jobqueue", 1, {})
    assert (jobs.log_worker_enabled, jobs.job_locked) == (True, False)
    stored = jobs.create_job(message())

    settings.SCHEDULER_JOBQUEUE = '{"db": "other", "sync_delay": 3}'
    jobs.configure()

    assert (jobs.jobqueue_db, jobs.jobqueue_sync_delay) == ("other", 3)
    assert jobs.get_job(stored["_id"]) is None


def test_a_new_job_is_stored_current_and_locked(jobs):
    sent = message(a=1)

    document = jobs.create_job(sent)

    assert re.fullmatch("[0-9a-f]{32}", sent["meta"]["id"])
    assert (document["status"], document["message"], document.duplicate) == ("new", sent, False)
    assert document["created"] == document["updated"]
    assert jobs.job_locked
    assert jobs.job == document == worker("theirs").get_job(sent["meta"]["id"])


def test_duplicates_are_equal_data_of_one_user_in_one_window(jobs, at):
    at(5)
    original = jobs.create_job(message(a=1, b=2))
    at(115)
    other = worker("theirs")
    again = other.create_job(message({"lang": "de"}, b=2, a=1))

    assert (again, again.duplicate, other.job_locked) == (original, True, False)
    assert not jobs.create_job(message({"user": 1}, a=1, b=2)).duplicate
    assert not jobs.create_job(message({"account": 1}, a=1, b=2)).duplicate
    at(120)
    assert not jobs.create_job(message(a=1, b=2)).duplicate


def test_debug_mode_marks_the_job():
    assert JobQueue(debug=True).create_job(message())["message"]["data"]["options"] == {"testmode": 1}


def test_what_is_not_a_job_gives_none(jobs):
    assert jobs.create_job("text") is None
    assert [jobs.get_job(id) for id in (None, "0" * 32, "\0", 7)] == [None] * 4
    assert jobs.update_job(message()) is None
    assert jobs.job_done(message({"id": "0" * 32})) is None
    assert jobs.lock_job(message())
    assert not jobs.job_locked
    assert not WorkflowRun.objects.exists()


def test_an_update_replaces_the_message_and_takes_any_status(jobs):
    key = jobs.create_job(message(a=1))["_id"]
    replacement = message({"id": key}, b=2) | {"error": "So what."}

    assert jobs.update_job(replacement)["status"] == "new"
    for update, status, is_over in [
        (jobs.job_done, "done", True),
        (jobs.job_pending, "pending", False),
        (jobs.job_failed, "failed", True),
        (lambda sent: jobs.update_job(sent, "on hold"), "on hold", False),
    ]:
        assert update(replacement) == jobs.get_job(key)
        assert (jobs.job["status"], jobs.job["message"]) == (status, replacement)
        assert WorkflowRun.objects.unfinished().exists() != is_over
    assert "So what." in Notification.objects.get().body


def test_an_update_overwrites_neither_a_locked_job_nor_a_newer_one(jobs):
    sent, other = message(), worker("theirs")
    other.get_job(jobs.create_job(sent)["_id"])
    assert other.job_failed(sent) is None

    jobs.job_pending(sent)
    jobs.unlock_job(sent)
    assert other.job_failed(sent) is None

    assert other.get_job(sent["meta"]["id"])["status"] == "pending"
    assert other.job_failed(sent)["status"] == "failed"


def test_a_lock_has_one_holder_until_it_is_released_or_runs_out(jobs):
    sent, other = message(), worker("theirs")
    jobs.create_job(sent)
    assert jobs.lock_job(sent)

    assert other.unlock_job(sent)
    assert not other.lock_job(refused := dict(sent))
    assert "ours:" in refused["error"]
    assert not other.job_locked

    jobs.lock_job(sent, mode="unlock")
    assert other.lock_job(sent)
    WorkflowRun.objects.update(locked_until=Now() - timedelta(seconds=1))
    assert jobs.lock_job(sent)
    jobs.stop()
    assert other.lock_job(sent)


@pytest.mark.once
def test_a_lease_lasts_ten_minutes_from_the_last_lock_and_a_refusal_is_tried_again(jobs, monkeypatch):
    sent, other = message(), JobQueue("theirs")
    jobs.create_job(sent)
    WorkflowRun.objects.update(locked_until=Now() + timedelta(seconds=60))
    assert jobs.lock_job(sent)
    assert 540 < (WorkflowRun.objects.get().locked_until - db.now()).total_seconds() <= 600

    pauses = []
    # For that module alone, since other threads of this process sleep too.
    pausing = SimpleNamespace(sleep=lambda seconds: (pauses.append(seconds), jobs.unlock_job(sent)))
    monkeypatch.setattr("tasks_app.workflows.jobqueue.documents.time", pausing)
    assert other.lock_job(sent)
    assert pauses == [1]


def test_views_find_by_exactly_the_key_and_follow_updates(jobs):
    one, two, text, _ = (
        jobs.create_job(sent)
        for sent in (message(order=1), message(order=1, n=2), message(order="1"), message())
    )

    assert jobs.find_job("by_order", 1) == one == jobs.job
    assert jobs.find_all_jobs("by_order", "1") == [text]
    assert jobs.job == one
    jobs.update_job(message({"id": one["_id"]}, order=2))
    assert jobs.find_all_jobs("by_order", 1) == [two]
    assert jobs.find_job("by_order", 2)["_id"] == one["_id"]
    assert jobs.find_job("by_order", 3) is None
    with pytest.raises(NotFound, match="Did you mean 'by_order'"):
        jobs.find_job("by_ordre", 1)


def test_a_new_view_covers_older_documents_and_a_broken_one_harms_none(jobs):
    old = jobs.create_job(message(order=1))
    jobs.view("by_status", lambda document: [document["status"]])
    jobs.view("broken", lambda document: 1 / 0)

    assert jobs.find_all_jobs("by_status", ["new"]) == [old]
    assert jobs.job_done(old["message"]) == jobs.find_job("by_status", ["done"])

    jobs.view("by_status", lambda document: document["status"])
    jobs.rebuild_view("by_status")
    assert jobs.find_job("by_status", "done")


def test_a_view_is_read_through_its_index(jobs):
    jobs.create_job(message(order=1))
    if connection.vendor == "postgresql":
        connection.cursor().execute("SET LOCAL enable_seqscan = off")
    assert "belfry_view_keys" in views.find("jobqueue", "by_order", 1).explain()


@pytest.mark.once
def test_items_are_found_and_removed_by_name(jobs):
    a, b, again = {"domain": "a"}, {"domain": "b"}, {"domain": "a", "n": 2}
    data = {"domains": [a, b, again]}

    assert [jobs.find_item_index(data, name) for name in "abc"] == [0, 1, None]
    assert jobs.remove_items(data, "c") == []
    assert "removed_domains" not in data
    removed = jobs.remove_items(data, "b", "a", "c")

    assert data == {"domains": [again], "removed_domains": [b, a]}
    assert removed == [b, a]
    assert removed is not data["removed_domains"]

    jobs.items_key, jobs.item_key = "books", "isbn"
    assert jobs.remove_items(shelf := {"books": [{"isbn": 1}]}, 1) == shelf["removed_books"] == [{"isbn": 1}]


@pytest.mark.once
@pytest.mark.parametrize(
    ("items", "terms", "expected"),
    [
        ([(10, 2), (5, 1)], {"discount": 10, "tax": 15}, {"net": 22.5, "tax_amount": 3.38, "total": 25.88}),
        ([(1.005, None)], {}, {"total": 1.01}),
        ([("0.1", "0"), ("0.2", 0)], {"discount": 101}, {"total": 0.3}),
        ([(-1, 1), ("x", 1), (None, 1), (1, -1), (1, "x"), ("NaN", 1), (True, 1)], {}, {"total": 0}),
        ([(8, 1)], {"discount": 100, "tax": 19}, {"total": 0}),
    ],
)
def test_totals(jobs, items, terms, expected):
    domains = [{"amount": amount, "interval": interval} for amount, interval in items]
    jobs.job = {"message": message(domains=domains, net=9, tax_amount=9, **terms)}

    assert jobs.recalculate() is True

    options = jobs.job["message"]["data"]["options"]
    assert options == {"domains": domains, "currency": "USD", **terms, **expected}


@pytest.mark.once
def test_totals_need_items_of_a_sane_size(jobs):
    assert jobs.recalculate() is None
    jobs.job = {"message": message(domains=[{"amount": "1e999999999"}])}
    with pytest.raises(InvalidInput, match="too large"):
        jobs.recalculate()
