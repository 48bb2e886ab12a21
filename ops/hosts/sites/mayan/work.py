"""Scans are uploaded, and go through Mayan's chain of tasks. Its beat runs a new schedule."""

from io import BytesIO

from django.core.files.base import ContentFile
from django_celery_beat.models import IntervalSchedule, PeriodicTask
from mayan.apps.documents.models import Document, DocumentType
from mayan.apps.documents.tasks.document_tasks import task_document_upload
from mayan.apps.dynamic_search.search_backends import SearchBackend
from mayan.apps.storage.models import SharedUploadedFile
from PIL import Image

import lab

CHECK_OUTS = "mayan.apps.checkouts.tasks.task_check_expired_check_outs"

SearchBackend.get_instance().initialize()
kind = DocumentType.objects.create(label="Invoice")
kind.ocr_settings.auto_ocr = False  # It needs Tesseract.
kind.ocr_settings.save()
for colour in ("red", "green", "blue"):
    Image.new("RGB", (200, 200), colour).save(scan := BytesIO(), "PNG")
    upload = SharedUploadedFile.objects.create(file=ContentFile(scan.getvalue(), name=f"{colour}.png"))
    task_document_upload.delay(document_type_id=kind.pk, shared_uploaded_file_id=upload.pk)
    lab.wait_for_calls()

interval = IntervalSchedule.objects.create(every=3, period=IntervalSchedule.SECONDS)
PeriodicTask.objects.create(name="Often", task=CHECK_OUTS, interval=interval)

lab.report(
    schedule_runs=lab.wait_for_beat(CHECK_OUTS),
    schedules_on=sorted(PeriodicTask.objects.filter(enabled=True).values_list("name", flat=True)),
    documents=[
        (each.label, each.file_latest.checksum, each.file_latest.mimetype, each.version_active.pages.count())
        for each in Document.objects.order_by("label")
    ],
)
