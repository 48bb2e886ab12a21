"""Jobs run by hand, one of Nautobot's own among them, and one that Nautobot's own scheduler starts."""

from datetime import timedelta

from django.contrib.auth import get_user_model
from django.contrib.contenttypes.models import ContentType
from django.utils.timezone import now
from nautobot.dcim.models import Manufacturer
from nautobot.extras.models import Job, JobResult, ScheduledJob

import lab

user = get_user_model().objects.create_superuser("engineer", "engineer@example.org", "a password")
Job.objects.update(enabled=True)
add = Job.objects.get(job_class_name="AddManufacturer")

for title in ("Acme", "Bolt", "Crest"):
    JobResult.enqueue_job(add, user, job_kwargs={"title": title})
lab.wait_for_calls()
exported = JobResult.enqueue_job(
    Job.objects.get(job_class_name="ExportObjectList"),
    user,
    job_kwargs={"content_type": ContentType.objects.get_for_model(Manufacturer).pk},
)
ScheduledJob.create_schedule(
    add,
    user,
    name="Later",
    start_time=now() + timedelta(seconds=5),
    interval="future",
    job_kwargs={"title": "Delta"},
)
lab.wait_until(Manufacturer.objects.filter(name="Delta").exists)
lab.wait_for_calls()

lab.report(
    manufacturers=sorted(Manufacturer.objects.values_list("name", flat=True)),
    results=sorted(
        (each.name, each.status, str(each.result), each.job_log_entries.count())
        for each in JobResult.objects.all()
    ),
    exported_lines=len(exported.files.get().file.read().splitlines()),
)
