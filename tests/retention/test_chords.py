"""A chord whose member is lost never ends, so a purge must remove it."""

from datetime import timedelta
from io import StringIO

import pytest
from celery import chord
from django.core.management import call_command
from django.utils import timezone

from tasks_app.models import ArmedCounter, Chord, ChordPart, CounterShare, FutureTask
from tasks_app.worker import inline
from tests.sample.adopted import plus, total

pytestmark = pytest.mark.usefixtures("transactional_db")

OLD = timezone.now() - timedelta(days=400)


def rows_after_a_purge():
    call_command("purgelogs", stdout=StringIO())
    return [model.objects.exists() for model in (Chord, ChordPart, ArmedCounter, CounterShare)]


@pytest.mark.parametrize("spared_by", ["its age", "a recent ending", "a live member", None])
def test_a_chord_goes_with_all_its_rows_once_nothing_can_end_it(spared_by):
    chord([plus.s(1, 1), plus.s(2, 2).set(countdown=3600)])(total.s())
    inline.run_due()
    plus.apply_async((3, 3), countdown=7200)  # It is just as old, but no member.
    FutureTask.objects.update(create_time=OLD)
    if spared_by != "its age":
        Chord.objects.update(created_at=OLD)
    if spared_by != "a recent ending":
        ChordPart.objects.update(stored_at=OLD)
    if spared_by != "a live member":
        FutureTask.objects.earliest("execution_time").delete()

    assert rows_after_a_purge() == [bool(spared_by)] * 4
