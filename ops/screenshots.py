"""Renew the pictures of the admin in `docs/images`, from an invented shop: `python -m ops.screenshots`.

It needs the tests' packages and Chromium, and works in a database of its own, which it deletes.
"""

import logging
import os
import random
from contextlib import chdir
from datetime import timedelta
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Thread

import django

from tests.support.backend import configuration
from tests.support.servers import Smtp

IMAGES = Path(__file__).resolve().parents[1] / "docs" / "images"
WIDTH = 1280
# Each type's queue, its calls in the hour, the share that fails and with what, and its usual seconds.
TYPES = {
    "shop.charge_card": (
        "default",
        420,
        0.06,
        TimeoutError("The payment provider did not answer in 30 s"),
        0.8,
    ),
    "shop.send_receipt": ("mail", 510, 0.02, ConnectionRefusedError("The mail server is busy"), 0.3),
    "shop.book_courier": ("default", 330, 0.03, ValueError("The address has no postcode"), 0.5),
    "shop.render_invoice": ("media", 540, 0, None, 2.4),
}

chance = random.Random(1)


def run_an_hour_of_tasks():
    from tasks_app import task, testing
    from tasks_app.models import TaskRun

    def register(name, queue, share, error):
        @task(type=name, queue=queue)
        def work(order_id):
            if chance.random() < share:
                raise error

        return work

    tasks = {name: register(name, queue, share, error) for name, (queue, _, share, error, _) in TYPES.items()}
    for name, (_, calls, *_) in TYPES.items():
        tasks[name].enqueue_many({"order_id": 41_000 + number} for number in range(calls))
    runs = testing.run_due(allow_failures=True)
    for run in runs:  # They took no time, and all ran at once.
        run.duration = TYPES[run.type][-1] * chance.lognormvariate(0, 0.5)
        run.finished_at -= timedelta(minutes=chance.triangular(0, 75, 20))
        run.started_at = run.finished_at - timedelta(seconds=run.duration)
        run.due_at = run.started_at - timedelta(seconds=chance.expovariate(20))
    TaskRun.objects.bulk_update(runs, ["duration", "finished_at", "started_at", "due_at"])
    return tasks


def run_six_nights_of_exports(author):
    from tasks_app import jobs, task, testing
    from tasks_app.schedules import Cron

    nights = count()

    @task(type="shop.export_orders")
    def export_orders():
        if next(nights) != 3:  # On that night the next step fails.
            Path("orders.csv").write_text("order,total\n")

    job = jobs.define(
        "nightly export",
        description="Packs the orders of the day for the warehouse.",
        schedule=Cron("30 2 * * *", tz="Europe/Berlin"),
        steps=[jobs.Call(export_orders), jobs.Shell("gzip --force orders.csv")],
        by=author,
    )
    jobs.backfill(job, job.next_run_at - timedelta(days=6, hours=2), "now", by=author)
    testing.run_due(allow_failures=True)
    for name, schedule in {"refresh exchange rates": "*/15 * * * *", "clear sessions": "@hourly"}.items():
        jobs.define(name, schedule=schedule, steps=[jobs.Shell("true")])
    return job


def main():
    from django.contrib.auth.models import User
    from django.core.management import call_command
    from django.test import Client
    from waitress import create_server

    from scheduler_project.wsgi import application
    from tasks_app.models import Beat, Worker
    from tasks_app.observability import rollup
    from tests.support import browser

    call_command("migrate", verbosity=0)
    ada, client = User.objects.create_superuser("ada"), Client()
    client.force_login(ada)
    tasks, job = run_an_hour_of_tasks(), run_six_nights_of_exports(ada)
    rollup.roll_up()
    tasks["shop.render_invoice"].enqueue_many({"order_id": 42_000 + number} for number in range(8))
    tasks["shop.send_receipt"].using(run_after="2h").enqueue_many({"order_id": n} for n in range(3))
    Worker.objects.create(id="app-1", host="app-1", pid=1, concurrency=4)
    Beat.objects.create(id="app-1", host="app-1", pid=2)
    server = create_server(application, listen="127.0.0.1:0")
    Thread(target=server.run, daemon=True).start()
    pages = {"overview": "", "job": f"job/{job.pk}/change/"}
    pages |= {"types": "taskrun/types/?period=hour", "failures": "taskrun/failures/"}

    def photograph(page):
        page.set_viewport_size({"width": WIDTH, "height": 600})
        for name, path in pages.items():
            if not page.goto(path).ok:
                raise SystemExit(f"The page {path!r} does not open.")
            page.screenshot(path=IMAGES / f"{name}.png", full_page=True)

    browser.visit(f"http://127.0.0.1:{server.effective_port}", client.session.session_key, photograph)


if __name__ == "__main__":
    with TemporaryDirectory() as home, chdir(home), Smtp() as mail_server:
        for name in configuration():
            del os.environ[name]
        os.environ.update(
            DJANGO_SETTINGS_MODULE="scheduler_project.settings",
            SCHEDULER_HOME=home,
            SCHEDULER_TIME_ZONE="UTC",
            EMAIL_URL=mail_server.url,  # Or else the overview warns that failures reach nobody.
            SCHEDULER_JOB_FAILURE_EMAIL_TO="ada@example.org",
        )
        django.setup()
        logging.disable(logging.WARNING)  # The failures are meant.
        main()
