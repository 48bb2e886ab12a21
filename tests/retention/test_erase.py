"""Erasing a value from everything that is over."""

import json
import pickle
import tracemalloc
from base64 import b64encode
from datetime import timedelta
from io import StringIO
from urllib.parse import quote_plus

import pytest
from celery import chain, chord
from cryptography.fernet import Fernet
from django.apps import apps
from django.contrib.admin.models import CHANGE, LogEntry
from django.core.management import CommandError, call_command
from django.db import connection, models
from django.test.utils import CaptureQueriesContext, isolate_apps
from django.utils import timezone

from tasks_app import Batch, InvalidInput, TaskHandle, erase, jobs, notifications
from tasks_app.engine.database import bulk
from tasks_app.exceptions import WrongState
from tasks_app.models import (
    CeleryResult,
    JobRun,
    LoggedAction,
    Notification,
    Submission,
    TaskBatch,
    TaskRun,
    TypeStatistics,
    WorkerTask,
    WorkflowRun,
)
from tasks_app.observability import numbers
from tasks_app.operations.acting import action_log
from tasks_app.retention import searching, sources
from tasks_app.retention.matching import Wanted
from tasks_app.worker import inline
from tests.retention.test_purges import few_rows_in_time  # noqa: F401
from tests.sample import kept
from tests.sample.basics import add, echo, fail
from tests.support import journal
from tests.support.dump import places_that_hold
from tests.support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("transactional_db")

ADDRESS = "jürgen.o'neill@example.com"
OTHER = "bob@example.com"


def run_all():
    inline.run_due()
    Notification.objects.update(send_after=timezone.now())  # A digest would wait for the end of its hour.
    notifications.send_pending()


def command(*arguments):
    call_command("scheduler", "erase", *arguments, stdout=(output := StringIO()))
    return output.getvalue()


def every_kind_of_work(to):
    for fails in False, True:
        kept.greet.enqueue(to, fails)
        kept.post.delay(to=to, fails=fails)
        kept.post.apply_async(kwargs={"to": to, "fails": fails}, serializer="pickle")
        chain(kept.post.s(to="first", fails=fails), kept.post.s(to="second"), kept.post.s(to=to)).delay()
        chord([kept.post.s(to="a", fails=fails), kept.post.s(to=to)])(kept.post.s(to=to))
        with Batch(f"For {to}") as batch:
            kept.greet.using(batch=batch).enqueue(to, fails)
        for workflow in kept.welcome, kept.listed, kept.audited:
            workflow.start({"to": to, "fails": fails}).send_event("answer", to)
    fail.using(attempts=2, keep="3650d").enqueue(to, until_attempt=2)
    echo.using(run_after="1d", name=to).enqueue().cancel()
    run_all()


def test_nothing_that_is_over_holds_the_value_afterwards_and_the_rest_stays(admin_user):
    every_kind_of_work(OTHER)
    others = [*TaskRun.objects.order_by("pk").values()], places_that_hold(OTHER)
    every_kind_of_work(ADDRESS)
    action_log.record(admin_user, [TaskRun.objects.first()], f"Retried for {ADDRESS}.", CHANGE)
    Submission.objects.create(key="k", location=f"/?q={quote_plus(ADDRESS)}", messages=[[20, ADDRESS]])
    before, attempts, ran = (
        places_that_hold(ADDRESS),
        TaskRun.objects.count(),
        len(journal.entries("greeted")),
    )
    assert len({place.partition(".")[0] for place in before}) >= 10

    rehearsal = erase(ADDRESS.upper(), dry_run=True)
    assert (places_that_hold(ADDRESS), LoggedAction.objects.count()) == (before, 1)
    erasure = erase(ADDRESS.upper(), by=admin_user)

    assert (places_that_hold(ADDRESS), erasure.is_complete, erasure) == (set(), True, rehearsal)
    assert [*TaskRun.objects.order_by("pk").values()[: len(others[0])]] == others[0]
    assert places_that_hold(OTHER) >= {each for each in others[1] if "notification" not in each}
    totals = TypeStatistics.objects.filter(width=0).values_list("numbers", flat=True)
    assert sum(sum(numbers.decode(each).statuses.values()) for each in totals) == attempts
    assert (inline.run_due(), len(journal.entries("greeted"))) == ([], ran)
    assert (Submission.objects.get().location, LogEntry.objects.get().change_message) == ("/", "(erased)")
    entry = LoggedAction.objects.latest("pk")
    assert (entry.account, entry.kind) == ("admin", "erasure")
    assert entry.message.endswith("Not treated: 0.")
    assert erase(ADDRESS).erased == {}


def test_live_work_and_definitions_are_named_and_go_on():
    later = kept.greet.using(run_after="1d").enqueue(ADDRESS)
    retrying = fail.using(attempts=2, backoff="1d").enqueue(ADDRESS)
    waiting = kept.welcome.start({"to": ADDRESS})
    job = jobs.define("greeting", steps=[jobs.Call(kept.greet, to=ADDRESS)])
    run_all()
    attempts = TaskRun.objects.count()

    erasure = erase(ADDRESS)

    assert (erasure.erased, TaskRun.objects.count()) == ({}, attempts)
    assert erasure.live == {"tasks": [later.id, retrying.id], "workflow runs": [waiting.run.pk]}
    assert erasure.definitions == {"jobs": [job.pk], "versions of the jobs": [job.pk]}
    waiting.send_event("answer", "yes")
    run_all()
    assert waiting.wait(0) == [ADDRESS, ADDRESS, "others", "yes"]


def test_a_slot_and_a_key_do_not_run_again_and_their_runs_cannot_be_resumed():
    job = jobs.define("nightly", schedule="0 3 * * *", steps=[jobs.Call(kept.greet, to=ADDRESS, fails=True)])
    failed = jobs.run(job)
    workflow_run = kept.listed.start({"to": ADDRESS, "fails": True}, key=7)
    run_all()
    journal.note("mended")
    period = timezone.now() - timedelta(days=3), timezone.now()
    slots = jobs.backfill(job, *period).slots
    run_all()

    erasure = erase(ADDRESS)

    assert len(erasure.erased["job runs"]) == JobRun.objects.count() == 1 + len(slots)
    assert {place.partition(".")[0] for place in places_that_hold(ADDRESS)} == {
        "tasks_app_job",
        "tasks_app_jobversion",
    }
    assert jobs.backfill(job, *period).succeeded == slots
    assert kept.listed.start({"to": OTHER}, key=7) == workflow_run
    for resume in workflow_run.resume, lambda: jobs.resume(failed):
        with pytest.raises(WrongState, match="no longer kept"):
            resume()
    assert (WorkerTask.objects.count(), WorkflowRun.objects.get().status) == (0, "failed")


def test_the_last_error_of_a_job_goes():
    job = jobs.define("job", steps=[jobs.Call(fail, message=ADDRESS)])
    jobs.run(job)
    run_all()
    jobs.define("job", steps=[jobs.Call(add, a=1)])
    erase(ADDRESS)
    assert places_that_hold(ADDRESS) == {"tasks_app_jobversion.steps"}


def test_a_chord_under_way_keeps_its_members_and_one_that_has_lost_a_member_is_not_repaired():
    late = kept.post.s(to=OTHER, fails=True).set(queue="slow")
    result = chord([kept.post.s(to=ADDRESS), late])(kept.post.s(to="body"))
    inline.run_due(serves=lambda queue: queue != "slow")
    assert erase(ADDRESS).live["tasks"] == [TaskRun.objects.get().task_id]

    run_all()
    assert (erase(ADDRESS).is_complete, places_that_hold(ADDRESS)) == (True, set())
    with pytest.raises(WrongState):
        TaskHandle.of(result.parent.results[1]).retry()
    assert len(journal.entries("posted")) == 2


def store(count=1, **columns):
    shared = {"type": "t", "data": "{}", "options": "{}", "status": "succeeded", "final": True, **columns}
    first = 10**6 + TaskRun.objects.count()
    ids = [*range(first, first + count)]
    bulk.insert(TaskRun, {"task_id": ids}, {"finished_at": timezone.now(), **shared})
    return ids


def test_encrypted_records_are_searched_with_their_key_and_named_without_it(settings):
    settings.SCHEDULER_ENCRYPTION_KEYS = keys = [Fernet.generate_key().decode()]
    holding, other = (kept.greet.using(encrypt=True).enqueue(to).id for to in (ADDRESS, OTHER))
    call = TaskHandle.of(kept.post.apply_async(kwargs={"to": ADDRESS}, encrypt=True)).id
    run_all()

    for wrong_keys in [], [Fernet.generate_key().decode()]:
        settings.SCHEDULER_ENCRYPTION_KEYS = wrong_keys
        erasure = erase(ADDRESS)
        assert (erasure.erased, erasure.encrypted["tasks"]) == ({}, [holding, other, call])
    settings.SCHEDULER_ENCRYPTION_KEYS = keys
    erasure = erase(ADDRESS)
    assert (erasure.erased["tasks"], erasure.is_complete) == ([holding, call], True)
    assert (TaskRun.objects.get().task_id, CeleryResult.objects.count()) == (other, 0)


def test_a_body_from_the_projects_own_serializer_is_named():
    [task_id] = store(headers='{"celery":{"body":"AAECAwQFBgcICQoL","content_type":"application/x-sealed"}}')
    assert erase(ADDRESS).encrypted == {"tasks": [task_id]}


@pytest.mark.once
@pytest.mark.parametrize("value", [ADDRESS, 'Ann "Nan" O\'Hara \\ Straße 1/2', "😀 Иван Петров"])
@pytest.mark.parametrize(
    "write",
    [
        str.upper,
        json.dumps,
        lambda text: json.dumps(json.dumps(json.dumps(text.upper()))),
        lambda text: json.dumps(repr(text)),
        lambda text: json.dumps(repr(text.encode())),
        lambda text: json.dumps(quote_plus(text)),
        lambda text: text.replace("ü", "u\u0308"),
        *(
            lambda text, n=n: json.dumps(b64encode(pickle.dumps(" " * n + text.upper())).decode())
            for n in range(3)
        ),
        lambda text: b64encode(json.dumps([text]).encode()).decode(),
    ],
)
def test_a_value_is_found_however_it_was_written(value, write):
    assert Wanted(value).is_in(f"Before, {write(value)} and after")
    assert not Wanted(value).may_be_in(f"Before, {write(value[:-2] + 'q' + value[-1])} and after")


@pytest.mark.parametrize(
    ("value", "own", "others"),
    [
        (
            "ann@example.com",
            [
                "Ann <ann@example.com>",
                "Write to ann@example.com.",
                "to:\nann@example.com",
                "?to=ann%40example.com",
            ],
            ["joann@example.com", "mary.ann@example.com", "éann@example.com", "ann@example.com.au"],
        ),
        ("brien@example.com", ["b'brien@example.com'", "'brien@example.com'"], ["o'brien@example.com"]),
        ("customer-123", ["/customer-123/orders", "_customer-123_"], ["customer-1234", "customer-123-4"]),
    ],
)
def test_a_longer_value_is_somebody_elses_unless_partial_is_given(value, own, others):
    own, others = ([store(result=json.dumps(text))[0] for text in texts] for texts in (own, others))

    erasure = erase(value)

    assert (erasure.erased, erasure.partial) == ({"tasks": own}, {"tasks": others})
    assert (TaskRun.objects.count(), erasure.is_complete) == (len(others), False)
    assert command(value).startswith("Only inside a longer word, which --partial counts too:\n  tasks (")
    assert json.loads(command(value, "--partial", "--json"))["erased"] == {"tasks": others}
    assert not TaskRun.objects.exists()


@pytest.mark.parametrize("text", ["", "     ", "ann", "@a.co", '{"":[]}', "x" * 1001, 123456, None])
def test_text_that_would_hit_everything_is_refused(text):
    store(result=json.dumps(text))
    with pytest.raises(InvalidInput, match="to erase"):
        erase(text)
    assert (TaskRun.objects.count(), LoggedAction.objects.count()) == (1, 0)


def test_the_command_says_what_it_did(monkeypatch):
    done = store(22, result=json.dumps(ADDRESS))
    waiting = echo.enqueue(ADDRESS).id
    named = f"  tasks (22): {', '.join(map(str, done[:20]))} and 2 more, which --json lists\n"
    left = "Not over yet, or needed by work that is not. Erase again when that has ended:\n"
    left += f"  tasks (1): {waiting}\n"

    assert command(ADDRESS, "--dry-run") == f"Would erase:\n{named}{left}"
    assert json.loads(command(ADDRESS, "--dry-run", "--json"))["erased"] == {"tasks": done}
    monkeypatch.setattr("sys.stdin", StringIO(f"{ADDRESS}\n"))
    assert command("-") == f"Erased:\n{named}{left}"
    assert LoggedAction.objects.values_list("account", "message").get() == (
        "the command line",
        "Erased it. Records treated: 22. Not treated: 1.",
    )
    assert command(OTHER) == "No record holds that text.\n"
    with pytest.raises(CommandError, match="at least 5 letters or digits"):
        command("@")


def test_big_tables_are_read_in_pages_that_fit_their_rows(monkeypatch):
    monkeypatch.setattr(searching, "FIRST_PAGE_ROWS", 2)
    monkeypatch.setattr(searching, "PAGE_CHARACTERS", 100_000)
    store(400, output="." * 20_000)
    wanted = store(result=json.dumps(ADDRESS))
    erase(OTHER, dry_run=True)  # Whatever is imported or cached on first use.
    tracemalloc.start()
    try:
        with CaptureQueriesContext(connection) as queries:
            assert erase(ADDRESS, dry_run=True).erased == {"tasks": wanted}
        assert tracemalloc.get_traced_memory()[1] < 400 * 20_000 / 4
    finally:
        tracemalloc.stop()
    reads = [each["sql"] for each in queries if '"tasks_app_taskrun"."output"' in each["sql"]]
    assert {" LIMIT " in each for each in reads} == {True}


@pytest.mark.postgres
@pytest.mark.usefixtures("few_rows_in_time")
def test_a_delete_that_is_too_slow_is_made_smaller():
    ids = store(100, result=json.dumps(ADDRESS))
    assert (erase(ADDRESS).erased, TaskRun.objects.count()) == ({"tasks": ids}, 0)


def neither_searched_nor_exempt(tables):
    searched = {(source.model, name) for source in sources.all_sources() for name in source.columns}
    return {
        f"{model.__name__}.{name}"
        for model in tables
        for name in sources.text_columns(model)
        if (model, name) not in searched and name not in sources.EXEMPT.get(model, ())
    }


@pytest.mark.once
def test_every_column_of_text_is_searched_or_listed_as_exempt():
    """For a new table, add a `Source` or an entry of `EXEMPT` in `tasks_app.retention.sources`."""
    assert neither_searched_nor_exempt(apps.get_app_config("tasks_app").get_models()) == set()
    for model, names in sources.EXEMPT.items():
        assert {*names} <= {*sources.text_columns(model)}

    with isolate_apps("tasks_app"):

        class Note(models.Model):
            text = models.TextField()

            class Meta:
                app_label = "tasks_app"

            def __str__(self):
                return self.text

    assert neither_searched_nor_exempt([Note]) == {"Note.text"}


def test_a_map_from_an_earlier_release_that_has_lost_a_result_fails_and_gives_no_shorter_list():
    run = kept.welcome.start({"to": OTHER, "fails": True})
    run_all()
    TaskBatch.objects.update(workflow_run_id=None)
    TaskRun.objects.filter(owner_kind="batch", owner_step=0).update(result=ADDRESS)
    assert len(erase(ADDRESS).erased["tasks"]) == 1

    journal.note("mended")
    run.resume()
    wait_until(lambda: run_all() or run.status == "failed")
    assert "results are no longer kept" in run.run.error
