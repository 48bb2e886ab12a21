"""Pages, retries and old rows, now that the history keeps only what is shown."""

import json
import random
import re
from hashlib import sha256
from io import StringIO

import pytest
from django.contrib.auth.models import User
from django.core.management import CommandError, call_command
from django.db.models.functions import Now

from tasks_app import testing
from tasks_app.core import masking
from tasks_app.core.masking import MASK
from tasks_app.core.trimming import suspects_among
from tasks_app.engine.settling import owners
from tasks_app.engine.settling.settle import settle
from tasks_app.engine.tasks import outcomes, task_locks
from tasks_app.exceptions import InvalidInput
from tasks_app.models import ApiToken, IdempotencyKey, Notification, RunStatus, TaskRun, WorkerTask
from tasks_app.operations.acting import idempotency
from tests.sample import logins
from tests.sample.logins import log_in, pay
from tests.support.dump import places_that_hold
from tests.support.pages import form_of, post, read

pytestmark = pytest.mark.django_db

MARK = "x7-Marked-9f3q"


def claim(handle):
    return task_locks.lock([handle.id], task_locks.new_token(), key=0, worker="here")[0]


def test_the_quick_look_misses_nothing_that_pages_mask():
    """It decides whether arguments are masked at all before they are stored."""
    pieces = [
        *(
            "pass",
            "PASS",
            "word",
            "pw",
            "d",
            "auth",
            "KEY",
            "key",
            "api",
            "token",
            "secret",
            "ping_urls",
            "db",
        ),
        *("_", "-", "--", " ", "=", ":", ": ", '"', "'", "\\", '\\"', "\n", "\t", "1", "x", "?", "&"),
        *("mysql", " -p", "curl", " -u ", "ftp://", "@", "identified by ", "x-"),
    ]
    choose, masked_ones = random.Random(1), 0
    for _ in range(5000):
        text = "".join(choose.choices(pieces, k=choose.randint(1, 7)))
        for value in {text: "abcd"}, [text, "abcd"], f"{text}abcd", f'{text}"abcd"':
            if masking.masked(value) != value:
                masked_ones += 1
                assert masking.may_hold_secrets(json.dumps(value)), value
    assert masked_ones > 1000


def test_looking_only_at_hints_finds_what_a_whole_search_would():
    introductions = [
        *("?api_key=", "&key=", "Authorization: Bearer ", "X-Auth-Token: ", "DB_PASS_PROD=", "PGPASSWORD="),
        *("--client-secret ", "--pw\t", '"token": ', "'password': 1", "password: ", "PASSWORD\n'", "é_key="),
        *(
            "identified by '",
            "mysql -u x -p",
            "sshpass -p ",
            "curl -s -u a:",
            "unzip \\\n -P ",
            "credentials=",
        ),
        *("echo -n ", " | docker login --password-stdin", "ping_urls=", "PWD=/", "redis-cli -a ", "ftp://a:"),
    ]
    others = ["abcd", '"a b"', "'", '"', "\\", " ", "\n", "-", "_", "x" * 50, "İ", "a secret ", "@", "&", ";"]
    choose, found = random.Random(2), 0
    for _ in range(3000):
        text = "".join(choose.choices(introductions + others * 2, k=choose.randint(1, 8)))
        whole = [*re.finditer(masking._INTRODUCED, text), *masking._IN_URL.finditer(text)]
        assert [each.span() for each in masking._introduced(text)] == [each.span() for each in whole], text
        if masking.masked([text]) != [text]:
            found += 1
            assert masking.may_hold_secrets(json.dumps([text], ensure_ascii=False)), text
    assert found > 1000


def test_among_many_calls_only_those_with_a_secret_are_looked_into():
    prose = {"text": "A secret key opens the pass - a token of “trust”."}
    calls = [prose, {"İİİ": "İİİ", "pw": 1}, {}, {"text": "so password=abcd"}, prose, {"args": []}, prose]
    assert suspects_among([json.dumps(each, ensure_ascii=False) for each in calls]) == {1, 3, 5}


def test_a_result_stays_whole_and_pages_still_mask_what_it_repeats(admin_client):
    handle = logins.quote.enqueue(MARK)
    [run] = testing.run_due()

    assert handle.wait() == f"You said {MARK}"
    assert places_that_hold(MARK) == {"tasks_app_taskrun.result"}
    call_command("tasks", "show", str(handle.id), stdout=(shown := StringIO()))
    for text in read(admin_client, f"taskrun/{run.pk}/change/"), shown.getvalue():
        assert f"You said {MASK}" in text
        assert MARK not in text


def test_what_is_shown_of_a_hidden_call_is_still_found(admin_client, transactional_db):
    pay.apply_async([MARK], argsrepr="(<Visa>,)")
    [run] = testing.run_due()

    for word, found in ("Visa", [run]), (MARK, []):
        page = admin_client.get("/admin/tasks_app/taskrun/", {"q": word})
        assert list(page.context["cl"].result_list) == found
    assert "Edit and enqueue" not in read(admin_client, f"taskrun/{run.pk}/change/")


@pytest.mark.parametrize("user", ["ada", f"named after {MARK}"])
def test_a_copy_of_a_success_needs_its_secret_again(admin_client, user):
    log_in.enqueue(user, MARK)
    [run] = testing.run_due()
    path = f"workertask/add/?like={run.pk}"
    form = form_of(admin_client, path)
    partly_typed = json.dumps({**json.loads(form["arguments"][0]), "password": MARK, "user": f"of {MASK}"})

    for arguments in form["arguments"], partly_typed:
        assert "Type it again" in post(admin_client, path, form | {"arguments": arguments}).text
    assert not WorkerTask.objects.exists()

    post(admin_client, path, form | {"arguments": form["arguments"][0].replace(MASK, MARK)})
    testing.assert_enqueued(log_in, user, MARK)


@pytest.mark.parametrize("arguments", [{"password": MASK}, {"user": f"https://ada:{MASK}@example.com"}])
def test_no_face_enqueues_a_mask_in_the_place_of_a_secret(client, admin_user, arguments):
    failed = log_in.enqueue("ada", MARK, "shut")
    testing.run_due(allow_failures=True)
    bearer = {"Authorization": f"Bearer {ApiToken(user=admin_user, name='test').issue()}"}
    call = {"type": log_in.type, "arguments": {"user": "ada", "password": "real"} | arguments}

    for path, body in ("tasks", call), (f"tasks/{failed.id}/retry", {"arguments": arguments}):
        answer = client.post(f"/api/v1/{path}", body, "application/json", headers=bearer)
        assert (answer.status_code, "real value" in answer.text) == (422, True)
    with pytest.raises(InvalidInput, match="real value"):
        failed.retry(**arguments)
    with pytest.raises(CommandError, match="real value"):
        call_command("schedule_task", log_in.type, "--data", json.dumps(call["arguments"]))
    assert not WorkerTask.objects.exists()

    call["arguments"] = {"user": f"{MASK} is just text here", "password": "real"}
    assert client.post("/api/v1/tasks", call, "application/json", headers=bearer).status_code == 201


def test_an_attempt_that_a_cancel_makes_the_last_can_be_retried():
    handle = logins.log_in_at_last.enqueue("ada", MARK)
    task = claim(handle)
    WorkerTask.objects.update(cancelled=True)  # While it runs, and unknown to it.
    settle([outcomes.failed(task, "Bad luck.")])

    handle.retry()

    testing.assert_enqueued(logins.log_in_at_last, "ada", MARK)
    assert places_that_hold(MARK) == {"tasks_app_workertask.data"}


def test_an_ending_that_has_to_wait_holds_no_secret_of_a_success(monkeypatch):
    monkeypatch.setitem(owners.handlers, owners.observers[0], lambda endings: endings)
    task = claim(log_in.enqueue("ada", MARK))
    task.output = f"Got {MARK}"
    settle([outcomes.Outcome(task, RunStatus.SUCCEEDED)])

    assert "tasks_app_pendingending.outcome" in places_that_hold('"ada"')
    assert places_that_hold(MARK) == set()


def test_a_notification_has_no_secret_that_another_argument_repeats():
    log_in.enqueue(f"named after {MARK}", MARK, "shut")
    testing.run_due(allow_failures=True)

    assert f"named after {MASK}" in Notification.objects.get().body
    assert places_that_hold(MARK) == {"tasks_app_taskrun.data"}


def test_an_idempotency_key_gives_no_way_to_test_a_guess(settings):
    user, request = User.objects.create(username="ada"), {"password": MARK}
    plain = sha256(json.dumps(request).encode()).hexdigest()
    assert idempotency.once(user, "key", request, lambda: 7) == (7, True)
    assert places_that_hold(plain) == set()

    settings.SECRET_KEY, settings.SECRET_KEY_FALLBACKS = "rotated", [settings.SECRET_KEY]
    assert idempotency.once(user, "key", request, lambda: 8) == (7, False)
    with pytest.raises(idempotency.KeyReused):
        idempotency.once(user, "key", {"password": "another"}, lambda: 8)

    IdempotencyKey.objects.update(request=plain)  # As 0.2.0 has stored it.
    assert idempotency.once(user, "key", request, lambda: 8) == (7, False)


def test_old_rows_stay_as_they_are_until_they_are_trimmed_by_hand(transactional_db):
    def old(task_id, status, **fields):
        message = {"headers": {"argsrepr": repr(("ada", MARK)), "root_id": "root"}, "body": f" {MARK}"}
        row = {"type": logins.log_in_with_celery.name, "final": True, "output": f"Saw {MARK}"}
        row |= {"data": {"user": "ada", "password": MARK}, "headers": {"celery": message}} | fields
        return TaskRun.objects.create(task_id=10**6 + task_id, status=status, finished_at=Now(), **row)

    success = old(1, "succeeded")
    old(1, "failed", final=False)
    by_position = {"data": {"__celery__": {"args": ["ada", MARK]}}, "headers": None, "error": f"Not {MARK}"}
    of_first_release = old(2, "failed", retried_as=1, **by_position)
    Notification.objects.create(
        run_model="taskrun", run_id=of_first_release.pk, body=f"Not {MARK}", facts={"error": f"Not {MARK}"}
    )
    needed = [old(3, "failed"), old(4, "succeeded", owner_kind="workflow", owner_id=1)]
    log_in.enqueue("bob", "another")
    testing.run_due()
    assert TaskRun.objects.filter(data__contains=MARK).count() == 5

    for expected in "3", "0":
        call_command("trimhistory", stdout=(said := StringIO()))
        assert said.getvalue() == f"Trimmed task runs: {expected}\n"

    assert list(TaskRun.objects.filter(data__contains=MARK).order_by("id")) == needed
    success.refresh_from_db()
    assert success.data == {"user": "ada", "password": MASK}
    assert success.headers == {"celery": {"headers": {"root_id": "root"}}}
    TaskRun.objects.filter(pk__in=[run.pk for run in needed]).delete()
    assert places_that_hold(MARK) == set()
