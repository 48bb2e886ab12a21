"""A conference takes and reviews talks, releases its schedule, and mails some of its speakers."""

from django.core.management import call_command
from django_scopes import scopes_disabled
from pretalx.common.models.settings import GlobalSettings
from pretalx.event.models import Event
from pretalx.mail.tasks import task_send_outbox_mails
from pretalx.person.models import User
from pretalx.submission.tasks import task_recalculate_review_scores

import lab

with scopes_disabled():
    GlobalSettings().settings.update_check_enabled = False  # It would call out.
    User.objects.create(email="chair@example.org", name="Chair", is_administrator=True)
    call_command("create_test_event", stage="schedule", slug="meeting", seed="1")
    event = Event.objects.get()
    task_recalculate_review_scores.apply_async(kwargs={"event_id": event.pk}).get(
        timeout=lab.PATIENCE_SECONDS
    )

    letters = [
        event.queued_mails.create(
            to=f"speaker{number}@example.org", subject="Your talk", text="It is at ten."
        ).pk
        for number in range(10)
    ]
    sending = task_send_outbox_mails.apply_async(kwargs={"event_id": event.pk, "mail_pks": letters})
    answer = sending.get(timeout=lab.PATIENCE_SECONDS)
    lab.wait_for_calls()
    lab.report(
        answer=answer,
        letters=list(event.queued_mails.filter(pk__in=letters).values_list("state", flat=True)),
        released=event.current_schedule.version,
    )
