"""From each release to the present code, with real processes of both."""

import json
from collections import Counter, defaultdict
from contextlib import suppress
from subprocess import TimeoutExpired

import pytest

from tests.support import journal
from tests.support.waiting import wait_until, wait_while
from tests.upgrade.release import only_from, reached

VALUE = {"text": "Größe\0", "numbers": [1, 1.0, 2**60], "nothing": None}
QUICK_RESCUE = {"SCHEDULER_LOCK_TIMEOUT": 3}
CHANCE_SECONDS = 3


def versions_that_ran():
    ran = defaultdict(list)
    for entry in journal.entries("ran"):
        ran[entry.label].append(entry.version)
    return ran


def call(label):
    [entry] = [entry for entry in journal.entries("ran") if entry.label == label]
    return entry


def is_limited(entry):
    return getattr(entry, "label", None) in ("running", "parked 1", "parked 2")


def stop_after_its_chance(old_worker, is_done):
    """It may rightly do nothing on the new tables, and be unable to stop, so neither is waited for long."""
    with suppress(AssertionError):
        wait_until(is_done, CHANCE_SECONDS)
    stop_or_kill(old_worker)


def stop_or_kill(process):
    with suppress(TimeoutExpired):
        process.stop(CHANCE_SECONDS)
    process.kill()


def sales():
    return Counter(entry.label for entry in journal.entries("sold"))


def test_all_that_the_release_leaves_or_is_asked_meanwhile_is_finished(old, new, smtp, pytestconfig):
    size = pytestconfig.getoption("tasks")
    smtp.stop()
    worker, doomed = old.worker(queues="default,sales", wait=False), old.worker(queues="doomed", wait=False)
    beat, web = old.beat(), old.begin("before:leave_work")
    busy_web = old.begin("sales:keep_calling", size // 300, 600 / size)
    reached(web, "stop")
    reached(busy_web, "sold")
    stop_or_kill(beat)  # It hangs if the signal finds it in the middle of a statement.
    worker.stop()
    doomed.kill()
    journal.open_gate("stopped")
    left = reached(web, "left")

    new.migrate()
    journal.open_gate("migrated")
    tasks = left.tasks | reached(web, "enqueued").tasks
    smtp.start()
    new.worker(concurrency=3, queues="default,later,doomed,sales", env=QUICK_RESCUE, wait=False)
    new.beat()
    wait_until(lambda: any(entry.version == "new" for entry in journal.entries("ran") if is_limited(entry)))
    journal.open_gate("limit")
    journal.open_gate("restart")
    assert busy_web.wait() == 0, busy_web.log
    found = new.call("after:finish", tasks, left.runs)

    failed = dict.fromkeys(["failed", "failed job", "unrepeatable"], "failed")
    succeeded = dict.fromkeys([*tasks, *left.runs], "succeeded")
    assert found["statuses"] == succeeded | failed | {"next year": "scheduled"}
    assert found["errors"]["failed"] == "ValueError: failed is out of order"
    assert "Worker lost" in found["errors"]["unrepeatable"]
    for label in "succeeded", "waiting task", "meanwhile task":
        assert json.dumps(found["results"][label]) == json.dumps(VALUE)
    assert found["django"] == {
        "succeeded django": [["succeeded django", 1, 2], {}, 3],
        "waiting django": [["waiting django", 1, 2], {"tax": 4}, 7],
        "meanwhile django": [["meanwhile django", 1, 2], {"tax": 4}, 7],
    }

    assert new.call("after:go_on", tasks["failed"], left.runs["failed job"], left.token) == {
        "retry": "succeeded",
        "resumed": ["succeeded", 1],
        "steps in each version": [2, 1, 2],
        "order": ["order: ask", {"cents": 2500}],
        "metrics": 200,
    }

    wait_until(lambda: "daily" in versions_that_ran() and "new" in versions_that_ran()["often: row"])
    daily = call("daily")
    assert (daily.args, daily.kwargs, daily.region) == ("(7,)", "{'copies': 2}", "north")
    assert call("waiting celery").amount == call("meanwhile celery").amount == "Decimal('9.50')"
    assert call("retrying").polled

    ran = {label: versions for label, versions in versions_that_ran().items() if "often" not in label}
    assert {label: versions for label, versions in ran.items() if len(versions) > 1} == {
        label: ["old", "new"] for label in ("running", "failed", "failed job 2")
    }
    steps = {"half-way 1", "half-way 2", "half-way 3", "held 1", "held 2", "failed job 1", "failed job 2"}
    assert ran.keys() == tasks.keys() - {"next year"} | steps | {"daily", "order: ask", "order: ship"}
    assert ran["held 2"] == ["new" if new.postgres else "old"]
    limited = [entry.event for entry in journal.entries() if is_limited(entry)]
    assert limited == ["ran"] + ["ran", "ended"] * 3  # The first was killed.

    subjects = {f"Scheduler Run Failed: {name}" for name in ("shop.mended", "failed job", "shop.hold")}
    wait_until(lambda: subjects <= {message["Subject"] for message in smtp.messages})
    assert sum("Failed" in message["Subject"] for message in smtp.messages) == 3

    if left.since_0_2:
        assert new.call("since_0_2:finish", left.since_0_2) == {
            "chord": 2,
            "batch": {"members": 2, "succeeded": 2},
            "job": "succeeded",
            "map": ["mapped 1", "mapped 2"],
            "absorbed": ["unique 3"] * 3,
            "slept on": True,
            "woken": "done",
            "undone": ["reserve"],
            "held by the rate": True,
        }
        ordered = [entry.label for entry in journal.entries("sold") if entry.label.startswith("in line")]
        assert ordered == ["in line 1", "in line 2", "in line 3"]

    called = Counter(label for entry in journal.entries("called") for label in entry.labels)
    wait_while(lambda: [*(called - sales())][:10], 60 + size / 200)
    assert new.call("after:close_shop") == {
        "seconds between slots": [1],
        "succeeded": len(versions_that_ran()["often: job"]),
    }
    assert sales() == called  # No process that served them was killed, so each ran just once.
    versions = Counter(each.version for each in journal.entries("sold"))
    print(f"\n{called.total():,} calls, by the version that ran them: {dict(versions)}")


def test_a_worker_of_the_release_loses_nothing_and_runs_nothing_wrongly_on_the_new_tables(old, new, smtp):
    worker = old.worker(wait=False)
    tasks, runs = old.call("before:start_work")
    assert [entry.version for entry in journal.wait_for("ran", 2)] == ["old", "old"]

    new.migrate()
    journal.open_gate("migrated")
    new_tasks, new_runs = new.call("after:offer_work")
    tasks, runs = tasks | new_tasks | old.call("before:enqueue", "old"), runs | new_runs
    labels = {*tasks, "step under way", "next step", "new job 1", "new job 2", "new order: ask"}
    labels.update(old.call("before:start_runs"))
    stop_after_its_chance(worker, lambda: labels <= versions_that_ran().keys())
    new.worker(env=QUICK_RESCUE, wait=False)
    found = new.call("after:finish", tasks, runs)

    assert found["statuses"] == dict.fromkeys([*tasks, *runs], "succeeded") | {"new failure": "failed"}
    assert (found["results"]["old task"], found["results"]["new task"]) == (VALUE, [1])
    assert found["errors"] == {"new failure": "ValueError: new failure"}
    assert found["django"] == {
        label: [[label, 1, 2], {"tax": 4}, 7] for label in ("old django", "new django")
    }
    assert new.call("after:pay", 43) == ["new order: ask", {"cents": 2500}]
    wait_until(lambda: labels <= versions_that_ran().keys())
    labels.add("new order: ship")
    ran = versions_that_ran()
    assert ran.keys() == labels
    # Those two are safe to repeat, and are repeated if the old worker cannot record their end.
    assert {label for label in ran if len(ran[label]) > 1} <= {"under way", "step under way"}
    assert call("new job 1").at < call("new job 2").at


def test_a_worker_of_the_release_runs_no_call_without_its_headers(old, new):
    worker = old.worker()
    new.migrate()
    new.call("after:add_row")
    new.beat()
    new.call("after:wait_for_row")

    stop_after_its_chance(worker, versions_that_ran)
    new.worker(env=QUICK_RESCUE, wait=False)

    [daily] = journal.wait_for("ran")
    assert (daily.args, daily.kwargs, daily.region) == ("(7,)", "{}", "north")


def test_the_release_s_database_has_a_whole_history_once_migrated(new):
    new.migrate()

    for command in "makemigrations", "migrate":
        checked = new.manage(command, "--check")
        assert checked.returncode == 0, checked.stdout + checked.stderr


@only_from("0.1")
def test_ids_go_on_and_the_release_can_neither_lock_nor_move_a_newer_task(old, new):
    last_id = old.call("before:use_ids")
    new.migrate()

    ids = new.call("after:offer_ordered")

    assert min(ids) > last_id
    assert old.call("before:take_and_move", ids[0]) == [True, True]
    assert new.call("after:statuses", ids) == ["waiting", "scheduled"]


@pytest.mark.postgres
def test_a_worker_of_the_release_fails_no_step_whose_job_is_held(old, new, release):
    worker = old.worker(wait=False)
    tasks, runs = old.call("before:start_work")
    journal.wait_for("ran", 2)
    new.migrate()
    reached(new.begin("after:hold_job", "job under way"), "holding")

    journal.open_gate("migrated")
    if release == "0.1":  # Its table for such endings is gone.
        worker.wait_for_log("tasks_app_stepending")
    else:
        new.call("after:wait_for_a_pending_ending")
    journal.open_gate("commit")
    worker.stop()
    new.worker(env=QUICK_RESCUE, wait=False)

    assert set(new.call("after:finish", tasks, runs)["statuses"].values()) == {"succeeded"}
    assert versions_that_ran()["step under way"] == ["old"]
