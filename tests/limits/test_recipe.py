"""The webhook sender in docs/webhooks.md, run as it is written."""

import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.error import HTTPError

import pytest

from tasks_app.engine import queues
from tasks_app.models import TaskRun
from tests.support.cluster import ROOT
from tests.support.servers import HOST
from tests.support.waiting import wait_until
from tests.test_docs import blocks
from tests.test_guides import load

pytestmark = pytest.mark.once

CALLS = """
import scheduler_project.setup
from webhooks import deliver
for number in range(25):
    deliver.enqueue(1, URL + "/busy", str(number), f"busy {number}")
for event, body in ("a", "draft"), ("c", "gone"), ("b", "second"), ("a", "first"):
    deliver.enqueue(2, URL + "/quiet", event, body)
"""


@pytest.fixture
def receiver():
    """It notes what it is sent. It refuses "first" once and "gone" always, and redirects "moved"."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()

        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"])).decode()
            server.bodies.append(body)
            server.arrivals[body] = time.monotonic()
            is_busy = body == "first" and server.bodies.count(body) == 1
            self.send_response(503 if is_busy else {"gone": 410, "moved": 301}.get(body, 204))
            self.send_header("Location", "/elsewhere")
            self.end_headers()

    with ThreadingHTTPServer((HOST, 0), Handler) as server:
        server.bodies, server.arrivals = [], {}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_the_webhook_sender(cluster, receiver):
    [recipe] = blocks("docs/webhooks.md", "python")
    (cluster.folder / "webhooks.py").write_text(recipe)
    env = {"SCHEDULER_IMPORTS": "webhooks", "PYTHONPATH": f"{ROOT}:{cluster.folder}", "no_proxy": HOST}
    called = cluster.python(f"URL = 'http://{HOST}:{receiver.server_port}'{CALLS}", env)
    assert called.returncode == 0, called.stderr

    queues.pause("default")
    cluster.worker(env=env)
    resumed_at = time.monotonic()
    queues.resume("default")
    wait_until(lambda: TaskRun.objects.filter(final=True).count() == 29)

    busy = [body for body in receiver.bodies if body.startswith("busy")]
    assert busy == [f"busy {number}" for number in range(25)]
    assert [body for body in receiver.bodies if body not in busy] == ["first", "first", "gone", "second"]
    assert receiver.arrivals["first"] < receiver.arrivals[busy[-1]]
    # Any request can be slow to arrive. But it started after the one before it had, so twelve span a second.
    times = [receiver.arrivals[body] for body in busy]
    assert min(later - earlier for earlier, later in zip(times, times[11:], strict=False)) >= 0.99
    # That would let eleven a second pass. This does not.
    assert min(at - resumed_at - 0.99 * (place // 10) for place, at in enumerate(times)) >= 0


def test_a_redirect_does_not_pass_for_a_delivery(receiver, monkeypatch):
    monkeypatch.setenv("no_proxy", HOST)

    with pytest.raises(HTTPError, match="301") as raised:
        load("webhooks").deliver(1, f"http://{HOST}:{receiver.server_port}", "a", "moved")
    raised.value.close()
