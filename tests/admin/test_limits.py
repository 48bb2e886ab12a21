"""Seeing what limits hold, and overriding them."""

import pytest

from tasks_app import Concurrency, Rate, scheduler_db
from tasks_app.models import LimitOverride, LoggedAction, TaskRun
from tasks_app.operations.reading import limits
from tasks_app.testing import run_due
from tests.sample.admin_pages import sign_in
from tests.sample.flow_control import index, sync, work
from tests.support import journal
from tests.support.pages import post, read

pytestmark = pytest.mark.django_db

RATE = f"{work.type}: rate per 1 hour by {{customer}}"
rated = work.using(limits=[Rate(2, "1h", key="{customer}")])


def override(client, name=RATE, **fields):
    return post(client, "limitoverride/", {"name": name, **fields})


def test_a_held_task_says_what_holds_it_and_for_how_long(admin_client):
    *_, by_rate = rated.enqueue_many([{}] * 3)
    first, by_order = work.using(ordered=True).enqueue_many([{}] * 2)
    leader, absorbed = work.using(unique=True).enqueue_many([{}] * 2)
    debounced = work.using(unique=True, debounce="10m").enqueue(1)
    assert all(scheduler_db.task_lock(each.id, 1, 1) for each in (first, leader))
    run_due()

    for handle, words in {
        by_rate: f"held by the limit “{RATE}”, which allows 2 in 1 hour. There is room again in 1 hour",
        by_order: f"oldest first. Task {first.id} goes first. It has been due for",
        absorbed: f"Task {leader.id} has absorbed it",
        debounced: "10 minutes after the last call. There is room again in ",
    }.items():
        page = read(admin_client, f"workertask/{handle.id}/change/")
        assert words in page.replace("again in 59 minutes", "again in 1 hour")


def test_an_operator_sees_a_limit_s_use_and_overrides_it(admin_client):
    rated.enqueue_many({"customer": number % 2} for number in range(20))
    assert len(run_due()) == 4
    [state] = [each for each in limits.states() if each.name == RATE]
    assert (state.taken, state.held.number, state.keys_held) == (2, 16, 2)
    assert f"{sync.type}: concurrency by function:" in read(admin_client, "limitoverride/")

    override(admin_client, size="5")
    assert len(run_due()) == 6
    assert '5 in 1 hour <span class="muted">(overridden from 2 in 1 hour)' in read(
        admin_client, "limitoverride/"
    )

    override(admin_client, reset="")
    assert not LimitOverride.objects.exists()
    assert [entry.subject for entry in LoggedAction.objects.all()] == [RATE] * 2


def test_a_size_of_0_holds_every_task(admin_client):
    [name] = [each.name for each in limits.states() if each.name.startswith(sync.type)]
    override(admin_client, name, size="0")
    sync.enqueue("Ann")
    assert run_due() == []


def test_a_wrong_override_changes_nothing(admin_client, staff):
    rated.enqueue_many([{}] * 3)
    run_due()

    assert override(staff("view"), size="5").status_code == 403
    for fields, words in [
        ({"size": "-1"}, "whole number"),
        ({"size": "9" * 12}, "from 0 to"),
        ({"size": "1", "name": "other"}, "There is no limit"),
    ]:
        assert words in override(admin_client, **fields).text
    assert not LimitOverride.objects.exists()


def use_of(name):
    [state] = [each for each in limits.states(with_keys=True) if each.name == name]
    return state.taken, [key.value for key in state.full_keys]


def test_a_rate_that_is_used_up_shows_its_key_when_no_task_is_left(cluster, admin_client, staff):
    cluster.worker(concurrency=1)
    for handle in rated.enqueue_many({"customer": name} for name in ("<b>acme", "<b>acme", "zenith")):
        handle.wait(60)

    assert use_of(RATE) == (2, ["<b>acme"])
    assert "“&lt;b&gt;acme”" in admin_client.get("/admin/tasks_app/limitoverride/").text
    assert "acme" not in read(staff("view_limitoverride"), "limitoverride/")


def test_a_declared_rate_counts_after_its_tasks_are_purged():
    name = f"{index.name}: rate per 1 hour by {{customer}}"
    for document in 1, 2:
        index.delay("acme", document, 0)
    assert len(run_due()) == len(journal.entries("index")) == 2
    assert use_of(name) == (2, ["acme"])

    TaskRun.objects.all().delete()

    assert use_of(name) == (2, [None])


def test_the_key_that_holds_a_task_is_named(admin_client):
    first, second = work.using(ordered="{customer}").enqueue_many([{"customer": "acme"}] * 2)
    assert scheduler_db.task_lock(first.id, 1, 1)
    run_due()

    assert use_of(f"{work.type}: ordered") == (1, ["acme"])
    assert "Its key is “acme”." in read(admin_client, f"workertask/{second.id}/change/")


def test_a_key_that_is_made_of_a_secret_is_not_shown(admin_client):
    limited = sign_in.using(limits=[Concurrency(1, key="{password[0]}{password[1]}{password[2]}!")])
    first, second = limited.enqueue("ada", "hunter2"), limited.enqueue("bob", "hunter2")
    assert scheduler_db.task_lock(first.id, 1, 1)
    run_due()

    pages = read(admin_client, "limitoverride/") + read(admin_client, f"workertask/{second.id}/change/")

    assert f"That of task {first.id}" in pages
    assert "hun!" not in pages
    assert "***!" not in pages
