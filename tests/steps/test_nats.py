import asyncio
import json
import sys
import threading

import nats as nats_client
import pytest

from tasks_app import jobs
from tasks_app.exceptions import InvalidInput
from tasks_app.models import Tenant
from tests.support.jobs import work
from tests.support.servers import Nats
from tests.support.waiting import wait_until

pytestmark = pytest.mark.once


@pytest.fixture
def received(nats):
    """The messages under `heard.`, as (subject, text). Requests to `heard.badly` get an error back."""
    messages, loop = [], asyncio.new_event_loop()

    async def hear(message):
        messages.append((message.subject, message.data.decode()))
        if message.reply:
            headers = {"X-Error": "no such report"} if message.subject == "heard.badly" else None
            await client.publish(message.reply, b"", headers=headers)

    async def listen():
        client = await nats_client.connect(nats.url)
        await client.subscribe("heard.>", cb=hear)
        await client.flush()
        await client.flush()
        return client

    client = loop.run_until_complete(listen())
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    yield messages
    asyncio.run_coroutine_threadsafe(client.close(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


def test_the_message_is_the_body_or_else_the_ids(run_step, received):
    for body in ("Grüße", {"a": [1]}, ""):
        assert run_step(jobs.NatsPublish("heard.body", body)).status == "succeeded"
    run = run_step(jobs.NatsPublish("heard.ids", tenant_id="t1"))
    wait_until(lambda: len(received) == 4)
    assert [text for _, text in received[:3]] == ["Grüße", '{"a":[1]}', ""]
    ids = {"report_definition_id": "", "tenant_id": "t1", "job_instance_id": run.owner_id}
    assert json.loads(received[3][1]) == ids


def test_a_message_with_no_body_has_the_parameters_of_its_run(run_step, received):
    job = jobs.define("announce", steps=[jobs.NatsPublish("heard.params")], params={"region": "us"})

    jobs.run(job, params={"region": "eu"})
    work()

    [(_, text)] = wait_until(lambda: received)
    assert json.loads(text)["params"] == {"region": "eu"}


def test_a_report_waits_for_its_reply(run_step, received):
    assert run_step(jobs.NatsPublish("heard.well", report_definition_id="r")).status == "succeeded"
    assert "no such report" in run_step(jobs.NatsPublish("heard.badly", report_definition_id="r")).error
    assert "no responders" in run_step(jobs.NatsPublish("unheard", report_definition_id="r")).error


def test_a_tenant_keeps_to_its_subjects(run_step, nats, settings):
    own = Tenant.objects.create(name="acme")
    assert run_step(jobs.NatsPublish(f"tenant.{own.pk}.a.b"), tenant=own).status == "succeeded"
    assert "may publish only to" in run_step(jobs.NatsPublish(f"tenant.{own.pk}0.a"), tenant=own).error
    settings.SCHEDULER_NATS_TENANT_SUBJECTS = "reports.*"
    assert run_step(jobs.NatsPublish("reports.daily"), tenant=own).status == "succeeded"
    assert run_step(jobs.NatsPublish("reports.daily.all"), tenant=own).status == "failed"


def test_what_the_server_does_not_take_is_a_failure(run_step, settings, tmp_path):
    config = tmp_path / "nats.conf"
    config.write_text(
        'max_payload: 100\nauthorization {users: [{user: u, password: hush, permissions: {publish: "open"}}]}'
    )
    with Nats(args=["--config", config]) as server:
        settings.NATS_URL = server.url
        assert "authorization violation" in run_step(jobs.NatsPublish("open", "")).error.lower()
        settings.NATS_URL = server.url.replace("//", "//u:hush@")
        assert run_step(jobs.NatsPublish("open", "")).status == "succeeded"
        assert "permissions violation" in run_step(jobs.NatsPublish("closed", "")).error
        assert "maximum payload" in run_step(jobs.NatsPublish("open", "x" * 101)).error
    stopped = run_step(jobs.NatsPublish("open", ""))
    assert "Publishing to open failed" in stopped.error
    assert "hush" not in stopped.error + stopped.traceback


def test_a_missing_client_names_its_extra(run_step, monkeypatch):
    monkeypatch.setitem(sys.modules, "nats", None)

    assert "pip install 'django-belfry[nats]'" in run_step(jobs.NatsPublish("a")).error


def test_there_is_no_default_server(run_step, settings, monkeypatch):
    settings.NATS_URL = ""
    monkeypatch.delattr(nats_client.NATS, "connect")
    assert "Set NATS_URL" in run_step(jobs.NatsPublish("a")).error


@pytest.mark.parametrize("subject", ["", "a b", "a..b", "a.*", "a.>", "a\r\nb", "a" * 1001])
def test_a_bad_subject_is_refused(subject):
    with pytest.raises(InvalidInput, match="subject"):
        jobs.NatsPublish(subject)
