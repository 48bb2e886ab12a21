"""Files are imported, translated and committed. Its beat runs a schedule that is made meanwhile."""

import subprocess

from django.db import transaction
from django_celery_beat.models import IntervalSchedule, PeriodicTask
from weblate.accounts.notifications import send_notification_email
from weblate.auth.models import User
from weblate.trans.models import Component, Project, Unit
from weblate.trans.tasks import perform_commit
from weblate.utils.state import STATE_TRANSLATED
from weblate.vcs.git import LocalRepository

import lab

HEARTBEAT = "weblate.utils.tasks.heartbeat"
FILES = {"en.json": b'{"greeting": "Hello", "farewell": "Goodbye"}', "de.json": b'{"greeting": "Hallo"}'}

translator = User.objects.create_superuser("translator", "translator@example.org", "a password")
with transaction.atomic():
    project = Project.objects.create(name="Shop", slug="shop", web="https://example.org/")
    LocalRepository.from_files(str(lab.FOLDER / "vcs" / "shop" / "pages"), FILES)
    component = Component.objects.create(
        project=project,
        name="Pages",
        slug="pages",
        vcs="local",
        repo="local:",
        branch="main",
        file_format="json",
        filemask="*.json",
        template="en.json",
    )
lab.wait_for_calls()

german = Unit.objects.filter(translation__component=component, translation__language__code="de")
with transaction.atomic():
    german.get(context="farewell").translate(translator, "Auf Wiedersehen", STATE_TRANSLATED)
    send_notification_email("en", [translator.email], "reset-nonexisting")
lab.wait_for_calls()
perform_commit.delay(component.pk, "commit", user_id=translator.pk)
lab.wait_for_calls()

interval = IntervalSchedule.objects.create(every=3, period=IntervalSchedule.SECONDS)
PeriodicTask.objects.create(name="Often", task=HEARTBEAT, interval=interval)

show = ["git", "-C", component.full_path, "show", "HEAD:de.json"]
lab.report(
    schedule_runs=lab.wait_for_beat(HEARTBEAT),
    schedules_on=sorted(PeriodicTask.objects.filter(enabled=True).values_list("name", flat=True)),
    translations=sorted(german.values_list("source", "target")),
    committed=subprocess.run(show, capture_output=True, text=True, check=True).stdout,
)
