"""A day in the life of the project, while a worker and a beat run. It prints what it saw as JSON."""

import json

from django.contrib import admin
from django.contrib.auth import get_user_model
from django.test import Client
from django.urls import reverse
from django_celery_beat.models import PeriodicTask

from host.shop import tasks
from tasks_app import TaskHandle, jobs
from tasks_app.models import Job, JobVersion, TaskRun, WorkerTask
from tasks_app.schedules import Cron
from tests.support import journal
from tests.support.waiting import wait_until

boss = get_user_model().objects.create(email="boss@example.com", is_staff=True, is_superuser=True)
client = Client(raise_request_exception=False)
client.force_login(boss)

refused = client.get("/order/500/")
billed = TaskHandle(int(client.get("/order/5/").content)).wait(60)

jobs.define("nightly", schedule=Cron("0 3 * * *"), steps=[jobs.Call(tasks.note, event="job")], by=boss)
jobs.run("nightly")
journal.wait_for("job")
pulse_id = wait_until(TaskRun.objects.filter(name="pulse", status="succeeded").first).result

tasks.churn.enqueue_many([{}] * 20)
journal.wait_for("churn", 40)
tasks.note.delay("ordinary")
journal.wait_for("ordinary")
wait_until(lambda: not WorkerTask.objects.filter(type=tasks.churn.type).exists())

ours = [model._meta for model in admin.site._registry if model._meta.app_label == "tasks_app"]
pages = {
    meta.model_name: client.get(reverse(f"admin:tasks_app_{meta.model_name}_changelist")) for meta in ours
}

seen = {
    "orders": [refused.status_code, billed],
    "bills": list(TaskRun.objects.filter(type=tasks.bill.name).values_list("queue", "data")),
    "in the result backend": tasks.own_id.AsyncResult(pulse_id).result == pulse_id,
    "rows": sorted(PeriodicTask.objects.values_list("name", flat=True)),
    "zone": Job.objects.get(name="nightly").schedule["tz"],
    "author": JobVersion.objects.get(name="nightly").modified_by,
    "pages": {
        name: page.status_code == 200 and b"The back office" in page.content for name, page in pages.items()
    },
    "unsuccessful": list(TaskRun.objects.exclude(status="succeeded").values_list("error", flat=True)),
}
print(json.dumps(seen))
