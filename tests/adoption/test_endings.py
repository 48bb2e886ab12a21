"""What follows a Celery call's ending, what is said of it, and what a retry by hand gets."""

import logging
from datetime import timedelta
from uuid import uuid4

import pytest
from celery import Celery, chord, current_app, group
from django.db import connection
from django.utils import timezone, translation
from django_celery_beat.models import IntervalSchedule, PeriodicTask

from tasks_app import TaskFailed, TaskHandle
from tasks_app.celery import durability
from tasks_app.celery.controlling import revocations
from tasks_app.celery.periodic import calls
from tasks_app.celery.running import forwarding
from tasks_app.core.masking import MASK, editable
from tasks_app.engine.gate import overrides
from tasks_app.engine.settling import settle
from tasks_app.engine.tasks import outcomes, task_locks
from tasks_app.models import CeleryResult, Notification, TaskRun, WorkerTask
from tasks_app.models.runs import OPEN_FAILURE
from tests.sample import adopted, endings
from tests.sample.adopted import plus
from tests.sample.endings import speak
from tests.support import journal
from tests.support.statements import round_trips
from tests.support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("transactional_db")


def languages():
    return [each.language for each in journal.entries("spoke")]


@pytest.mark.once
def test_links_bodies_and_errbacks_get_the_caller_s_context(run_due, settings):
    settings.SCHEDULER_MIDDLEWARE = ["tests.sample.endings.Language"]
    with translation.override("fi"):
        speak.s().on_error(endings.speak_later.s()).delay()
    WorkerTask.objects.update(lock_token=1)
    [held] = task_locks.read_claimed([WorkerTask.objects.get().pk], 1)
    settle.settle([outcomes.crashed(held, "its process died", own=True)])
    run_due()
    assert languages() == ["fi"]

    with translation.override("de"):
        (speak.s() | speak.s() | chord([speak.s(), speak.s()], speak.s()) | speak.s()).delay()
    run_due()
    assert languages() == ["fi", *["de"] * 6]


@pytest.mark.once
def test_a_link_that_middleware_refuses_fails_alone_and_can_be_retried(run_due, settings):
    settings.SCHEDULER_MIDDLEWARE = ["tests.sample.endings.NoSums"]
    result = (adopted.divide.s(4, 2) | plus.s(1).on_error(adopted.note_failed_id.s())).delay()
    run_due()

    assert TaskHandle.of(result.parent).wait(0) == 2
    with pytest.raises(TaskFailed, match=r"Middleware refused this call: .*No sums today"):
        result.get(timeout=0)
    assert [each.id for each in journal.entries("errback task")] == [result.id]

    settings.SCHEDULER_MIDDLEWARE = []
    again = TaskHandle.of(result).retry()
    run_due()
    assert again.wait(0) == 3


@pytest.mark.once
def test_a_call_that_expired_runs_when_it_is_retried(run_due):
    result = plus.apply_async((1, 2), expires=timezone.now() - timedelta(seconds=1))
    run_due()
    assert result.state == "REVOKED"

    again = TaskHandle.of(result).retry()
    run_due()
    assert again.wait(0) == 3


def test_a_retry_outlasts_an_earlier_revocation_but_not_a_later_one(run_due):
    revocations.revoke(["early"], terminate=False)
    plus.apply_async((1, 2), task_id="early")
    plus.s(3, 4).set(stamped_headers=["shop"], shop="north").apply_async(task_id="late")
    TaskHandle.of("late").cancel()
    run_due()

    early, late = TaskHandle.of("early").retry(), TaskHandle.of("late").retry()
    wait_until(lambda: timezone.now() > WorkerTask.objects.latest("id").create_time + timedelta(seconds=0.01))
    revocations.Revocation.objects.create(stamp="shop", value="north")
    run_due()
    assert (early.status, late.status) == ("succeeded", "cancelled")


def test_a_call_asks_for_revocations_only_if_there_are_any(run_due):
    plus.delay(1, 2)
    with round_trips() as sent:
        run_due()
    assert not any("revoked_at" in each for each in sent)

    revocations.revoke(["unwanted"], terminate=False)
    plus.apply_async((1, 2), task_id="unwanted")
    with round_trips() as sent:
        run_due()
    assert any("revoked_at" in each for each in sent)
    assert TaskHandle.of("unwanted").status == "cancelled"


@pytest.mark.once
def test_a_retry_by_hand_gets_the_automatic_retries_again(run_due):
    result = adopted.flaky.delay(5)
    run_due()
    assert result.state == "FAILURE"

    again = TaskHandle.of(result).retry()
    run_due()
    assert again.wait(0) == "at last"


@pytest.mark.once
def test_an_expected_error_is_on_record_and_no_alert(run_due, caplog):
    with caplog.at_level(logging.INFO):
        result = endings.sell.delay(expected=True)
        run_due()

    run = TaskHandle.of(result).run
    assert (run.status, run.traceback, result.state) == ("failed", "", "FAILURE")
    assert "No seat is left." in run.error
    assert not Notification.objects.exists()
    assert not TaskRun.objects.filter(OPEN_FAILURE).exists()
    assert [each for each in caplog.records if each.exc_info or each.levelno > logging.INFO] == []

    endings.sell.delay(expected=False)
    run_due()
    assert "KeyError" in TaskRun.objects.get(OPEN_FAILURE).traceback
    assert Notification.objects.count() == 1


@pytest.mark.once
@pytest.mark.parametrize(
    "canvas",
    [
        lambda: endings.check.map(["hunter22"]),
        lambda: endings.check.starmap([("hunter22",)]),
        lambda: endings.check.chunks([("hunter22",), ("hunter22",)], 2),
    ],
)
def test_a_password_in_a_map_is_masked(run_due, admin_client, canvas):
    canvas().delay()
    run_due()

    run, notice = TaskRun.objects.get(), Notification.objects.get()
    pages = [f"taskrun/{run.pk}/change/", "taskrun/", f"workertask/add/?like={run.pk}"]
    shown = [admin_client.get(f"/admin/tasks_app/{page}", follow=True).text for page in pages]
    assert MASK in shown[0]
    assert "hunter22" not in str([shown, run.error, run.traceback, vars(notice)])
    assert editable(run.type, run.data) is None


@pytest.mark.once
def test_the_worker_s_log_and_inspect_mask_what_the_admin_masks(cluster):
    worker = cluster.worker(concurrency=1)
    result = endings.log_in.delay("ann", "hunter22")
    worker.wait_for_log(f"[{result.id}] succeeded")

    assert f"Task {endings.log_in.name}[{result.id}] received" in worker.log
    assert f"Trying ann with {MASK}" in worker.log
    assert f"ValueError: Wrong: {MASK}" in worker.log
    assert "hunter22" not in worker.log

    endings.log_in.apply_async(["ann", "hunter22"], countdown=3600)
    endings.log_in.apply_async(["ann"], {"password": "hunter22"}, countdown=3600)
    endings.log_in.starmap([("ann", "hunter22")]).apply_async(countdown=3600)
    inspect = current_app.control.inspect([worker.name], timeout=30, limit=1)
    listed = [each["request"] for each in inspect.scheduled()[worker.name]]
    assert (len(listed), listed[0]["args"]) == (3, ["ann", MASK])
    assert "hunter22" not in str(listed)


@pytest.mark.once
def test_the_calls_of_a_paused_type_are_not_forwarded():
    plus.delay(1, 2)
    other = adopted.divide.delay(1, 2)
    overrides.set_paused(plus.name, True)

    assert forwarding._calls("default") == [TaskHandle.of(other).id]


@pytest.mark.once
def test_a_mistyped_periodic_task_is_reported_and_its_form_warns(cluster, admin_client):
    every = IntervalSchedule.objects.create(every=1, period="days")
    form = {"name": "sums", "task": f"{plus.name}s", "interval": every.pk, "args": "[]", "kwargs": "{}"}
    page = admin_client.post("/admin/django_celery_beat/periodictask/add/", form, follow=True)
    assert "This project has no task" in page.text
    assert "Did you mean" in page.text

    flower = cluster.flower()
    cluster.worker(concurrency=1, args=["--task-events"])
    wait_until(lambda: plus.delay(1, 1).get(timeout=60) and flower.api.tasks())
    tasks = calls.Caller(timezone.now()).tasks_for(calls.read(PeriodicTask.objects.all())[0])
    calls.enqueue_all(tasks)

    failure = wait_until(TaskRun.objects.filter(OPEN_FAILURE).first)
    assert f"discarded a call of '{plus.name}s' from the periodic task 'sums'" in failure.error
    assert Notification.objects.exists()
    wait_until(lambda: flower.api.tasks(taskname=calls.publish.type, state="SUCCESS"))


@pytest.mark.postgres
def test_revoking_many_calls_opens_few_sessions(cluster):
    def sessions():
        with connection.cursor() as cursor:
            cursor.execute("SELECT sessions FROM pg_stat_database WHERE datname = current_database()")
            return cursor.fetchone()[0]

    cluster.worker(concurrency=1)
    stored = [plus.apply_async((1, 2), countdown=3600) for _ in range(100)]
    before = sessions()
    for result in stored:
        result.revoke()
    unsent = [str(uuid4()) for _ in range(10_000)]
    current_app.control.revoke(unsent, reply=True, limit=1, timeout=60)

    wait_until(lambda: {result.state for result in stored} == {"REVOKED"})
    assert CeleryResult.objects.exclude(state="REVOKED").count() == 0
    assert sessions() - before < 30


UUID_AS_ID = """
import scheduler_project.setup, uuid
from tests.sample.adopted import flaky
print(flaky.apply_async([1], task_id=uuid.uuid4()).get(timeout=30))
"""


@pytest.mark.postgres
# Before Celery 5.7 its Redis backend takes no UUID, with Belfry or without.
@pytest.mark.parametrize("results", [pytest.param("redis", marks=pytest.mark.needs("celery>=5.7")), "belfry"])
def test_an_id_may_be_a_uuid(cluster, results):
    env = {"CELERY_RESULT_BACKEND": cluster.redis.url if results == "redis" else "belfry"}
    cluster.worker(concurrency=1, env=env)
    ran = cluster.python(UUID_AS_ID, env)

    assert ran.stdout == "at last\n", ran.stderr
    wait_until(lambda: TaskRun.objects.count() == 2)
    assert TaskRun.objects.values("task_id").distinct().count() == 1


@pytest.mark.once
@pytest.mark.parametrize("url", ["redis://localhost/0", "amqp://shop:secret@localhost//"])
def test_the_app_s_own_broker_is_known_though_its_url_has_no_port(url):
    app = Celery(set_as_current=False, fixups=[])
    app.conf.broker_write_url = url
    with app.producer_or_acquire() as producer:  # It connects only when it publishes.
        assert durability._address(producer.connection) in durability._addresses_of(app)
    assert durability._address(app.connection_for_write()) in durability._addresses_of(app)


@pytest.mark.once
def test_a_group_may_have_a_proxy_for_its_app():
    group([plus.s(1, 2), plus.s(3, 4)], app=current_app).delay()

    assert WorkerTask.objects.count() == 2
