"""Real workers with the real SDKs, which `tests.sample.observed` sets up."""

import json
import os
from collections import Counter
from datetime import timedelta
from importlib.metadata import version

import pytest
from django.utils import timezone
from django_celery_beat.models import IntervalSchedule, PeriodicTask

from tasks_app import jobs
from tasks_app.models import FutureTask, JobRun, Notification, TaskRun, WorkerTask
from tasks_app.schedules import Cron, Every
from tests.sample import observed
from tests.sample.basics import add, die, fail, mark
from tests.support import journal
from tests.support.cluster import ROOT
from tests.support.jobs import Clock
from tests.support.waiting import wait_until

pytestmark = pytest.mark.once


def finish(worker):
    """Let all tasks end, and the SDK send what it has."""
    wait_until(
        lambda: (
            not (FutureTask.objects.exists() or WorkerTask.objects.exists() or FutureTask.objects.exists())
        )
    )
    worker.stop()


def bodies(kind):
    return [entry.body for entry in journal.entries(f"sentry {kind}")]


def wait_for_event(*fingerprint):
    """It follows the record of the ending, and may come from upkeep, which a stopping worker cuts short."""
    wait_until(lambda: ["belfry", *fingerprint] in [event.get("fingerprint") for event in bodies("event")])


@pytest.mark.parametrize("sdks", ["sentry", "sentry celery", "otel", "otel celery"])
def test_each_attempt_has_one_span_in_its_callers_trace(cluster, sdks):
    jobs.define("traced", steps=[jobs.Call(add, a=1), jobs.Call(add, a=2)])
    observed.set_everything_off.enqueue()
    stranger = mark.enqueue()
    worker = cluster.worker(1, env={"OBSERVED_BY": sdks})
    wait_until(lambda: TaskRun.objects.count() >= 23)
    finish(worker)

    spans, runs = journal.entries("span"), TaskRun.objects.all()
    assert Counter(span.type for span in spans) == Counter(run.type for run in runs)
    by_trace = Counter(span.trace for span in spans)
    assert sorted(by_trace.values()) == [1, len(runs) - 1]
    assert [span.type for span in spans if by_trace[span.trace] == 1] == [stranger.run.type]
    failed = sorted(span.type for span in spans if span.failed)
    assert failed == [observed.celery_stumble.name, observed.stumble.type]
    if "sentry" in sdks:
        kinds = sorted(event["exception"]["values"][-1]["type"] for event in bodies("event"))
        assert bodies("event")[0]["sdk"]["version"] == version("sentry-sdk")
        assert kinds == ["OSError", "ValueError"]
        assert {event["contexts"]["trace"]["trace_id"] for event in bodies("event")} == {spans[0].trace}


def test_spans_follow_the_conventions_for_messaging(cluster):
    call = (
        "from tests.sample.observed import stumble; stumble.using(queue='mail').enqueue(password='hunter2!')"
    )
    cluster.python(f"import scheduler_project.setup; {call}", env={"OBSERVED_BY": "otel"})
    finish(cluster.worker(1, env={"OBSERVED_BY": "otel"}))

    (sent,), (span,) = journal.entries("send"), journal.entries("span")
    assert (sent.name, span.name) == ("send mail", "process mail")
    assert (span.parent, span.links) == (sent.id, [sent.id])
    assert span.attributes == {
        "messaging.system": "belfry",
        "messaging.operation.name": "process",
        "messaging.operation.type": "process",
        "messaging.destination.name": "mail",
        "messaging.message.id": str(TaskRun.objects.get().task_id),
        "belfry.task.type": observed.stumble.type,
        "belfry.task.attempt": 1,
        "error.type": "ValueError",
    }
    assert span.events[0]["exception.message"] == "ValueError: Refused ********"
    assert "hunter2!" not in str(span)


def test_each_failure_is_one_event_with_its_own_user_and_no_secret(cluster):
    observed.stumble.enqueue(user="ada")
    anonymous = observed.stumble.enqueue(password="hunter" + "2!")
    observed.stumble_later.enqueue_many([{"user": name} for name in ("bob", "cy")])
    mark.using(timeout=0.2).enqueue(gate="never")
    die.using(on_crash="fail", run_after=1).enqueue()
    mark.using(run_after=60).enqueue().cancel()
    worker = cluster.worker(1, env={"OBSERVED_BY": "sentry celery log-events"})
    wait_for_event("lost", die.type)
    finish(worker)

    events = [event for event in bodies("event") if event.get("logger") in (None, "belfry")]
    # On a busy machine, Sentry takes long enough over a coroutine's failure to be warned of.
    events = [event for event in events if "blocks the event loop" not in str(event.get("logentry"))]
    errors = {event.get("user", {}).get("id"): event for event in events if "exception" in event}
    assert {user: event["exception"]["values"][-1]["value"] for user, event in errors.items()} == {
        "ada": "Refused None",
        None: "Refused ********",
        "bob": "'bob'",
        "cy": "'cy'",
    }
    assert str(errors[None]["tags"]["belfry.task.id"]) == str(anonymous.id)
    assert "Serving ada" not in json.dumps(errors[None].get("breadcrumbs"))
    assert "hunter2!" not in json.dumps(events)
    others = sorted(event["fingerprint"] for event in events if "exception" not in event)
    assert (others, len(events)) == ([["belfry", "lost", die.type], ["belfry", "timed_out", mark.type]], 6)


@pytest.mark.parametrize(("sdks", "events"), [("sentry celery", 1), ("sentry", 2)])
def test_a_retry_of_celerys_alerts_nobody_and_repeats_no_event(cluster, sdks, events):
    """Sentry's integration for Celery reports only the last attempt, and Belfry's each one."""
    observed.celery_blurt.delay("hunter" + "2!")
    finish(cluster.worker(1, env={"OBSERVED_BY": sdks}))

    assert [*TaskRun.objects.values_list("status", flat=True)] == ["failed", "failed"]
    assert len(bodies("event")) == events
    assert Notification.objects.filter(kind="failure").count() == 1


def test_no_secret_reaches_sentry_in_a_log_line_a_stack_or_a_command(cluster):
    secret = "hunter" + "2!"
    observed.blurt.enqueue(secret)
    observed.talk.using(timeout=0.2).enqueue("slow", gate="never", password=secret)
    jobs.run(jobs.define("dump", steps=[jobs.Shell(f"false --password={secret}")]))
    worker = cluster.worker(1, env={"OBSERVED_BY": "sentry log-events"})
    wait_for_event("timed_out", observed.talk.type)
    finish(worker)

    events = bodies("event")
    assert secret not in json.dumps([events, bodies("program")])
    (line,) = [event for event in events if "sent" in event.get("extra", {})]
    assert line["logentry"]["formatted"].endswith("Trying ********")
    assert line["extra"]["sent"] == "********"
    assert "Trying ********" in json.dumps([event["breadcrumbs"] for event in events if "exception" in event])


PING_WITHIN_A_TRACE = """
import scheduler_project.setup, sys, sentry_sdk, tests.sample.observed
from opentelemetry.instrumentation.utils import is_http_instrumentation_enabled
from urllib.request import urlopen
from tasks_app.jobs.monitoring import pings
from tests.support import journal

def as_opentelemetry_would(event, details):
    if event == "urllib.Request" and is_http_instrumentation_enabled():
        journal.note("request", url=details[0])

sys.addaudithook(as_opentelemetry_would)
with sentry_sdk.start_span(name="tick"):
    pings.send_due()
    urlopen("{url}/public").close()
    sentry_sdk.capture_message("Afterwards")
sentry_sdk.flush()
"""


def test_no_sdk_is_shown_a_ping_url(cluster, webhook):
    url = f"http://{webhook.address}"
    jobs.run(jobs.define("load", steps=[jobs.Shell("true")], ping_urls=f"{url}/hidden"))
    cluster.python(PING_WITHIN_A_TRACE.format(url=url), env={"OBSERVED_BY": "sentry otel"})

    assert [path for path, _ in webhook.requests] == ["/hidden/start", "/public"]
    assert [entry.url for entry in journal.entries("request")] == [f"{url}/public"]
    assert bodies("request") == [f"GET {url}/public"]
    assert "hidden" not in json.dumps(bodies("event"))


def test_scheduled_runs_check_in_if_asked(cluster, monkeypatch):
    with monkeypatch.context() as patch:
        clock, steps = Clock(patch, "2020-01-06 11:59:30"), [jobs.Call(add, a=1), jobs.Call(add, a=2)]
        jobs.define("watched", schedule=Cron("0 13 * * mon", tz="Europe/Berlin"), steps=steps)
        broken = jobs.define("watched too", schedule=Every("1h"), steps=[*steps, jobs.Call(fail)])
        jobs.define("ignored", schedule=Every("1h"), steps=steps)
        clock.fire_at("12:59:31")
    jobs.define("watched by hand", steps=steps)
    jobs.run("watched by hand")
    finish(cluster.worker(1, env={"OBSERVED_BY": "sentry", "SCHEDULER_SENTRY_MONITORS": "watched*"}))

    assert JobRun.objects.exclude(started_at=None).count() == 4
    by_run = {}
    for each in bodies("check_in"):
        by_run.setdefault((each["monitor_slug"], each["check_in_id"]), []).append(each["status"])
    assert {slug: statuses for (slug, _), statuses in by_run.items()} == {
        "watched": ["in_progress", "ok"],
        f"watched-too-{broken.uuid.hex[:8]}": ["in_progress", "error"],
    }
    configs = [each["monitor_config"] for each in bodies("check_in")]
    assert {(each.pop("checkin_margin"), each.pop("max_runtime")) for each in configs} == {(6, 10_080)}
    assert set(map(json.dumps, configs)) == {
        '{"schedule": {"type": "crontab", "value": "0 13 * * mon"}, "timezone": "Europe/Berlin"}',
        '{"schedule": {"type": "interval", "value": 60, "unit": "minute"}}',
    }


def test_periodic_tasks_check_in_if_sentrys_integration_for_celery_asks(cluster):
    hourly = IntervalSchedule.objects.create(every=1, period="hours")
    long_ago = timezone.now() - timedelta(hours=2)
    for name, task in ("Sync stock", observed.celery_link), ("Bill", observed.celery_stumble):
        PeriodicTask.objects.create(name=name, task=task.name, interval=hourly, last_run_at=long_ago)
    cluster.beat()
    worker = cluster.worker(1, env={"OBSERVED_BY": "sentry celery beat"})
    journal.wait_for("sentry check_in", 4)
    finish(worker)

    assert sorted((each["monitor_slug"], each["status"]) for each in bodies("check_in")) == [
        ("Bill", "error"),
        ("Bill", "in_progress"),
        ("Sync stock", "in_progress"),
        ("Sync stock", "ok"),
    ]
    assert len({each["check_in_id"] for each in bodies("check_in")}) == 2
    assert bodies("check_in")[0]["monitor_config"]["schedule"]["value"] == 60


def test_so_do_entries_of_the_beat_schedule_without_django_celery_beat(cluster, tmp_path):
    (tmp_path / "without_rows.py").write_text(
        f"""from datetime import UTC, datetime
from celery.schedules import crontab
from tests.settings import *
INSTALLED_APPS.remove("django_celery_beat")
entry = {{"task": {observed.celery_link.name!r}, "last_run_at": datetime(2020, 1, 1, tzinfo=UTC)}}
CELERY_BEAT_SCHEDULE = {{"Sync stock": {{**entry, "schedule": crontab("5", "3", "mon", "1-7", "2")}}}}"""
    )
    env = {
        "DJANGO_SETTINGS_MODULE": "without_rows",
        "PYTHONPATH": os.pathsep.join(map(str, [tmp_path, ROOT])),
    }
    cluster.beat(env=env)
    worker = cluster.worker(1, env={**env, "OBSERVED_BY": "sentry celery beat"})
    journal.wait_for("sentry check_in", 2)
    finish(worker)

    assert {(each["monitor_slug"], each["status"]) for each in bodies("check_in")} == {
        ("Sync stock", "in_progress"),
        ("Sync stock", "ok"),
    }
    assert bodies("check_in")[0]["monitor_config"]["schedule"]["value"] == "5 3 1-7 2 mon"
    assert not PeriodicTask.objects.exists()


def test_enqueueing_needs_no_function_that_sentry_added_in_2_12(cluster):
    script = """import scheduler_project.setup, sentry_sdk, types
from tasks_app.observability import sentry
from tests.sample.basics import add
added = "get_current_scope", "get_isolation_scope", "get_global_scope"
sentry.sentry_sdk = types.SimpleNamespace(**{k: v for k, v in vars(sentry_sdk).items() if k not in added})
add.enqueue(1)"""
    ran = cluster.python(script, env={"OBSERVED_BY": "sentry"})
    assert ran.returncode == 0, ran.stderr
    assert "sentry-trace" in WorkerTask.objects.get().headers["sentry"]


def test_belfry_imports_no_sdk_that_the_project_has_not(cluster):
    script = """import sys, scheduler_project.setup
from tests.sample.basics import add
from tasks_app.worker.inline import run_due
add.enqueue(1)
print(len(run_due()), [name for name in sys.modules if name.startswith(("sentry", "opentelemetry"))])"""
    assert cluster.python(script, fresh=True).stdout == "1 []\n"
