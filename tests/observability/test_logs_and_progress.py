import logging
import os
import re
import signal
from decimal import Decimal
from io import StringIO
from types import SimpleNamespace

import pytest
from django.db import connection
from django.urls import reverse

from tasks_app import TaskFailed, TaskHandle, signals
from tasks_app.core import log_context
from tasks_app.core.progress import Progress
from tasks_app.engine.claiming import marks
from tasks_app.engine.database import db as engine_db
from tasks_app.engine.settling.settle import settle
from tasks_app.engine.tasks import task_locks
from tasks_app.engine.tasks.outcomes import Outcome
from tasks_app.models import ApiToken, RunStatus, WorkerTask
from tasks_app.worker.inline import run_due
from tests.sample import adopted, observed
from tests.sample.basics import add, fail
from tests.support import journal
from tests.support.cluster import MANAGE
from tests.support.waiting import wait_until


def messages(log):
    return [re.fullmatch(r"[\d-]+T[\d:.]+Z WARNING [\w.]+: (.*)", line)[1] for line in log.splitlines()]


@pytest.mark.quick_on_sqlite
def test_each_of_many_tasks_in_one_process_has_its_own_lines(cluster):
    kinds = observed.talk_in_thread, observed.talk_in_coroutine
    handles = {(kind, word): kind.enqueue(word, "go") for kind, word in zip(kinds * 3, "abcdef", strict=True)}
    worker = cluster.worker(1)
    journal.wait_for("talking", 6)
    journal.open_gate("go")

    for (kind, word), handle in handles.items():
        handle.wait(30)
        assert messages(handle.run.log) == [f"{word} is 100% here", f"{word} again"]
        assert f"] task={kind.type} task_id={handle.id} {word} is 100% here\n" in worker.log
        assert f"] task={kind.type} task_id={handle.id} {word} again\n" in worker.log

    result = observed.talk_in_celery.delay("hello")
    handle = TaskHandle.of(result)
    handle.wait(30)
    assert messages(handle.run.log) == ["hello from Celery", "printed hello"]
    assert f"{observed.talk_in_celery.name}[{result.id}]: hello from Celery" in worker.log


def test_a_running_task_shows_its_log_and_progress(cluster, admin_client, admin_user):
    cluster.worker(1)
    waiting = cluster.start(
        "wait",
        [*MANAGE, "schedule_task", observed.talk.type, "--data", '{"word": "<b>", "gate": "go"}', "--wait"],
    )
    waiting.wait_for_log("1 of 4 (25%)")
    task_id = WorkerTask.objects.get().pk
    page = admin_client.get(reverse("admin:tasks_app_workertask_change", args=[task_id]))
    assert "&lt;b&gt; is 100% here" in page.text
    assert '<progress aria-label="Progress" max="100" value="25"></progress> 1 of 4 (25%)' in page.text
    bearer = {"Authorization": f"Bearer {ApiToken(user=admin_user, name='test').issue()}"}
    live = admin_client.get(f"/api/v1/tasks/{task_id}", headers=bearer).json()
    assert (messages(live["log"]), live["progress"]) == (["<b> is 100% here"], {"done": 1, "total": 4})
    journal.open_gate("go")
    waiting.wait_for_log("succeeded")
    (attempt,) = admin_client.get(f"/api/v1/tasks/{task_id}", headers=bearer).json()["attempts"]
    assert (messages(attempt["log"])[-1], attempt["progress"]) == ("<b> again", {"done": 4, "total": 4})


def test_a_lost_task_keeps_what_was_stored(cluster):
    cluster.worker(1)
    stuck = observed.talk.enqueue("stuck", "never")
    wait_until(lambda: stuck.progress == (1, 4))
    os.kill(journal.wait_for("talking")[0].pid, signal.SIGKILL)
    with pytest.raises(TaskFailed, match="Worker lost"):
        stuck.wait(30)
    assert (messages(stuck.run.log), stuck.progress) == (["stuck is 100% here"], (1, 4))


def test_a_start_mark_carries_the_log_and_progress_of_the_task_before(db):
    ids = [observed.talk.enqueue(word).id for word in ("first", "second")]
    first, second = task_locks.lock(ids, token := task_locks.new_token(), 1, "worker")
    engine_db.query(marks.first_mark(token))
    first.add_to_log("A line")
    first.progress(Decimal("1.5"), 3)
    marker = marks.Marker(token)
    marker.note(Outcome(first, RunStatus.SUCCEEDED))
    marker.mark(second, connection)

    settle(marks.take_over(task_locks.read_claimed(ids, token)).ended)
    assert (TaskHandle(ids[0]).run.log, TaskHandle(ids[0]).progress) == ("A line", (1.5, 3))


@pytest.mark.quick_on_sqlite
def test_a_log_is_masked_and_cut(db, settings):
    settings.SCHEDULER_OUTPUT_EDGE_BYTES = 1000
    secret = observed.talk.enqueue("hunter2!", password="hunter2!")
    long, wide, quiet = observed.chatter.enqueue(5000), observed.chatter.enqueue(1, 10**6), add.enqueue(1)
    run_due()

    assert messages(secret.run.log) == ["******** is 100% here", "******** again"]
    head, left_out, tail = re.split(r"\n\[… ([\d,]+) lines left out …\]\n", long.run.log)
    assert (messages(head)[0], messages(tail)[-1]) == ("line 0 xxxxxxxxxx", "line 4999 xxxxxxxxxx")
    assert len(messages(head) + messages(tail)) + int(left_out.replace(",", "")) == 5000
    assert len(long.run.log) < 2100
    assert len(wide.run.log) < 1000
    assert (quiet.run.log, quiet.progress) == (None, None)


@pytest.mark.once
def test_a_log_is_kept_although_the_only_handler_is_older_than_django_s_setup(db, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [logging.StreamHandler(StringIO())])
    monkeypatch.setattr(logging, "_handlerList", [])  # As `dictConfig` leaves it.
    handle = observed.chatter.enqueue(1)
    run_due()
    assert messages(handle.run.log) == ["line 0 xxxxxxxxxx"]


@pytest.mark.quick_on_sqlite
def test_a_failure_is_logged_and_signalled_with_its_exception_unless_that_shows_a_secret(
    transactional_db, caplog
):
    heard = []

    def hear(exception, **_):
        heard.append(exception)

    signals.task_failed.connect(hear)
    fail.enqueue("Plain.")
    observed.stumble.enqueue(password="hunter2!")
    run_due()
    signals.task_failed.disconnect(hear)

    assert [*map(repr, heard)] == ["ValueError('Plain.')", "ValueError('Refused hunter2!')"]
    assert caplog.records[0].exc_info[1] is heard[0]
    assert "ValueError: Refused ********" in caplog.text
    assert "hunter2!" not in caplog.text


@pytest.mark.quick_on_sqlite
def test_celerys_own_lines_about_a_retry_and_a_failure_show_no_secret(transactional_db, caplog):
    caplog.set_level("INFO", "celery.app.trace")
    observed.celery_blurt.delay("hunter" + "2!")
    run_due()

    retry, failure = [record for record in caplog.records if record.name == "celery.app.trace"]
    assert "retry" in retry.getMessage()
    assert "OSError: Refused ********" in failure.exc_text
    assert "hunter2!" not in caplog.text + str([retry.data, failure.data])


@pytest.mark.parametrize(
    ("message", "arguments", "expected"),
    [
        ("50% off", (), "a=5% 50% off"),
        ("%d%% off", (50,), "a=5% 50% off"),
        ("%(n)d off", ({"n": 50},), "a=5% 50 off"),
        ("got %s", ({"n": 50},), "a=5% got {'n': 50}"),
        ("got nothing", ({"n": 50},), "a=5% got nothing"),
        (KeyError("k"), (), "a=5% 'k'"),
        ('{"event": "json"}', (), '{"event": "json"}'),
        ('{\n  "event": "json"\n}', (), '{\n  "event": "json"\n}'),
        ("%s", ('{"event": "json"}',), '{"event": "json"}'),
        ('[{"event": "json"}]', (), '[{"event": "json"}]'),
        ("[1, 2]", (), "[1, 2]"),
        ("[1/3] Copying", (), "a=5% [1/3] Copying"),
        ("[shop] Paid", (), "a=5% [shop] Paid"),
    ],
)
def test_a_prefix_fits_any_message_and_stays_out_of_its_template(message, arguments, expected):
    record = logging.LogRecord("shop", logging.INFO, "", 0, message, arguments, None)
    log_context.prepend(record, {"a": "5%"})
    assert record.getMessage() == expected
    assert "a=5" not in str(record.msg)


def test_a_prefix_leaves_alone_what_only_the_project_can_format():
    class Braces(logging.LogRecord):
        def getMessage(self):
            return self.msg.format(*self.args)

    event = SimpleNamespace(name="paid")
    of_object = logging.LogRecord("shop", logging.INFO, "", 0, event, (), None)
    with_braces = Braces("shop", logging.INFO, "", 0, "{} off", (50,), None)
    for record in of_object, with_braces:
        log_context.prepend(record, {"a": 1})

    assert (of_object.msg, with_braces.getMessage()) == (event, "50 off")


@pytest.mark.postgres
def test_a_failure_reaches_the_log_as_from_celery_itself(cluster):
    def errors_after(task, *arguments, **options):
        """The lines at the level of an error, from when the call is made until the log says how it ended."""
        start, result = len(worker.log), task.apply_async(arguments, **options)
        wait_until(lambda: re.search(f"ERROR/.*{result.id}", worker.log[start:]))
        lines = re.findall(r"ERROR/[^]]+\] (.*)", worker.log[start:])
        return [line.replace(result.id, "ID") for line in lines]

    worker = cluster.worker(1)

    stored, sent = (errors_after(adopted.plus, 1, "2", durable=durable) for durable in (True, False))
    assert stored == sent
    assert len(stored) == 1
    assert errors_after(adopted.overstay) == [
        f"Hard time limit (0.2s) exceeded for {adopted.overstay.name}[ID]"
    ]


@pytest.mark.quick_on_sqlite
@pytest.mark.parametrize("numbers", [("3", 4), (-1, 4), (None, 4), (1, "4"), (1, 10**30)])
def test_progress_refuses_what_is_no_amount(db, numbers):
    handle = observed.report.enqueue(*numbers)
    run_due()
    assert handle.run.error.startswith("progress takes numbers")


def test_progress_in_words():
    shown = [str(Progress(*each)) for each in [(1200,), (29, 100), (0, 0), (5, 4), (0.999, 1)]]
    assert shown == ["1,200 done", "29 of 100 (29%)", "0 of 0 (100%)", "5 of 4 (100%)", "1.0 of 1 (99%)"]
