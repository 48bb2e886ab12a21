import json

import pytest
from django.core.management import CommandError, call_command

from tasks_app import task
from tasks_app.models import LoggedAction, WorkerTask
from tasks_app.operations.reading import paging
from tasks_app.testing import run_due
from tests.sample.adopted import plus
from tests.sample.basics import add, echo

SECRET = "hunter2-hunter2"


@task
def log_in(user, password):
    raise ValueError(f"{user} was refused with {password}")


@pytest.fixture
def tasks(db, capsys):
    def run(*arguments):
        call_command("tasks", *map(str, arguments))
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in arguments else printed

    return run


def failed():
    handle = log_in.enqueue("ada", SECRET)
    run_due(allow_failures=True)
    return handle


def test_the_list_has_tasks_of_every_state_with_the_newest_first(tasks):
    over, later, due = failed(), add.using(run_after=60).enqueue(1), echo.using(queue="mail").enqueue(1)

    def listed(*filters):
        return [(each["id"], each["status"]) for each in tasks("list", "--json", *filters)]

    assert listed() == [(due.id, "waiting"), (later.id, "scheduled"), (over.id, "failed")]
    assert listed("--status", "failed") == listed("--type", log_in.type) == [(over.id, "failed")]
    assert listed("--queue", "mail") == listed("--limit", 1) == [(due.id, "waiting")]
    assert listed("--before", due.id, "--limit", 1) == [(later.id, "scheduled")]
    assert [line.split()[0] for line in tasks("list").splitlines()] == ["ID", *(str(n) for n, _ in listed())]
    assert tasks("list", "--name", "nobody") == "There are no such tasks.\n"


def test_the_list_looks_past_tasks_that_do_not_match(tasks, monkeypatch):
    monkeypatch.setattr(paging, "SCAN_ROWS", 2)
    old = echo.enqueue(1)
    for number in range(9):
        add.enqueue(number)

    assert [each["id"] for each in tasks("list", "--type", echo.type, "--json")] == [old.id]


@pytest.mark.parametrize("form", [(), ("--json",)])
def test_secrets_are_masked(tasks, form):
    over, waiting = failed(), log_in.enqueue("bob", SECRET)

    shown = [str(tasks(*each, *form)) for each in (["list"], ["show", over.id], ["show", waiting.id])]

    assert "ada was refused with" in shown[0]
    assert "Traceback" in shown[1]
    assert "bob" in shown[2]
    assert SECRET not in "".join(shown)


def test_a_celery_call_is_found_by_its_id(tasks):
    result = plus.delay([1], [2])
    run_due()

    assert tasks("show", result.id, "--json")["result"] == [1, 2]
    assert "[1,2]" in tasks("show", result.id)


def test_a_task_s_number_goes_before_a_celery_id_that_looks_the_same(tasks):
    own = add.enqueue(1)
    plus.apply_async((1, 2), task_id=str(own.id))

    assert tasks("show", own.id, "--json")["type"] == add.type


def test_a_failed_task_is_retried_once_and_that_is_logged(tasks):
    over = failed()

    [answer] = tasks("retry", over.id, over.id, "--json")

    assert answer["retried_as"] == WorkerTask.objects.get().pk
    assert LoggedAction.objects.values_list("account", "message").get() == ("the command line", "Retried.")
    assert "RETRIED AS" in tasks("list", "--status", "failed")
    with pytest.raises(CommandError, match="Nothing was done to 2 of 2"):
        tasks("retry", over.id, answer["retried_as"])
    assert WorkerTask.objects.count() == 1


def test_cancelling_goes_on_past_a_task_that_is_over(tasks, capsys):
    over, later, due = failed(), add.using(run_after=60).enqueue(1), add.enqueue(2)

    with pytest.raises(CommandError, match="Nothing was done to 1 of 3"):
        tasks("cancel", over.id, later.id, due.id)

    assert capsys.readouterr().out.splitlines() == [
        f"Task {over.id}: over already.",
        f"Task {later.id}: cancelled.",
        f"Task {due.id}: cancelled.",
    ]
    assert later.status == due.status == "cancelled"


@pytest.mark.parametrize("wrong", ["0", "9" * 18, "9" * 30, "no-such-id", "\0", "\udcff"])
def test_a_wrong_id_is_refused_before_anything_is_done(tasks, wrong):
    due = add.enqueue(1)

    with pytest.raises(CommandError, match=r"There is no task.*No task was changed"):
        tasks("cancel", due.id, wrong)

    assert due.status == "waiting"


@pytest.mark.parametrize("wrong", [("--limit", 0), ("--limit", 10_001), ("--before", "x")])
def test_wrong_options_are_named(tasks, wrong):
    with pytest.raises(CommandError, match=wrong[0]):
        tasks("list", *wrong)
