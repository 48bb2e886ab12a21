"""The guide to live progress, on a real ASGI server, a worker and a browser."""

import sys
from urllib.error import HTTPError

import pytest
from playwright.sync_api import expect

from tasks_app.models import TaskRun
from tests.support.browser import press, visit
from tests.support.cluster import ROOT, open_url
from tests.support.servers import HOST, free_port, is_listening
from tests.test_docs import blocks

ASGI = """
import scheduler_project.setup
from django.conf import settings
from django.core.asgi import get_asgi_application

settings.ROOT_URLCONF = "exports"
settings.MIDDLEWARE = ["django.middleware.csrf.CsrfViewMiddleware"]
settings.TEMPLATES = []  # The standalone project has a page for 404 that needs its own URLs.
application = get_asgi_application()
"""

NOTE_FRACTIONS = """
window.fractions = new Set();
new MutationObserver(() => fractions.add(document.querySelector("progress")?.value))
    .observe(document, {attributes: true, subtree: true});
"""


@pytest.mark.once
def test_a_browser_sees_a_tasks_progress(cluster):
    (cluster.folder / "exports.py").write_text(*blocks("docs/live-progress.md", "python"))
    (cluster.folder / "asgi.py").write_text(ASGI)
    env, port = {"SCHEDULER_IMPORTS": "exports", "PYTHONPATH": f"{ROOT}:{cluster.folder}"}, free_port()
    uvicorn = [sys.executable, "-m", "uvicorn", "asgi:application", f"--host={HOST}", f"--port={port}"]
    cluster.start("web", uvicorn, env).wait_until(lambda: is_listening(port))
    cluster.worker(concurrency=1, env=env)
    url = f"http://{HOST}:{port}"

    def export(page):
        page.add_init_script(NOTE_FRACTIONS)
        page.goto(f"{url}/export/")
        press(page, "Export")
        expect(page.locator("output")).to_have_text("Exported 5 pages.")
        fractions = page.evaluate("[...fractions]")
        assert fractions[-1] == 1
        assert any(0 < fraction < 1 for fraction in fractions)

    visit(url, "none", export)
    with pytest.raises(HTTPError, match="404"):
        open_url(f"{url}/export/progress/{TaskRun.objects.get().task_id}/")
