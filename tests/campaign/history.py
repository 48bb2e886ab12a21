"""What the tables may still hold after a campaign: of secrets, of encrypted work and of work with `keep`."""

import time
from datetime import timedelta
from uuid import uuid4

from django.db import transaction

from tasks_app import TaskFailed
from tasks_app.celery.canvases import sweep
from tasks_app.models import TaskRun
from tests.sample.campaign_history import (
    KEEP_SECONDS,
    charge,
    diagnose,
    fleeting,
    log_in,
    log_in_with_celery,
    refer,
    treat,
)
from tests.support import dump, journal

SECRET, PLAINTEXT = "hunter", "diagnosis"


def made_up(kind):
    return f"{kind}{uuid4().hex}"


class History:
    def __init__(self, load):
        self._load = load
        self.encrypted = []  # Each handle, with the result that it should have.
        self.fleeting = []

    def send(self, seconds):
        load, text = self._load, made_up(PLAINTEXT)
        load.offer(log_in, [{"password": made_up(SECRET), "seconds": each} for each in (0, seconds)])
        load.accept(diagnose, [handle := diagnose.enqueue(text, seconds)])
        self.encrypted.append((handle, text))
        self.encrypted.append((treat.start({"text": text}), text))
        self.fleeting += [handle.id for handle in fleeting.enqueue_many([{}] * 3)]
        logins = log_in_with_celery.s(0, made_up(SECRET)) | log_in_with_celery.s(made_up(SECRET), seconds)
        with transaction.atomic():
            sent = [
                ("a chain with secrets", logins.delay(), 2),
                ("a call with hidden arguments", charge.apply_async([made_up(SECRET)], argsrepr="(…)"), 1),
                ("an encrypted chain", (refer.s(text) | refer.s(seconds)).delay(), text),
            ]
        load.canvases += sent

    def happened(self):
        return {
            "a secret of a task that succeeded": _spent_secrets(),
            "an encrypted task": any(handle.status == "succeeded" for handle, _ in self.encrypted),
            "an encrypted workflow": any(handle.status == "done" for handle, _ in self.encrypted),
            "a record removed for its keep": self.removed(),
        }

    def removed(self):
        on_record = TaskRun.objects.filter(type=fleeting.type).values_list("task_id", flat=True)
        return {*self.fleeting} - {*on_record}

    def wrong_results(self):
        """Unless a task kept crashing, each gives back the text that it was given."""

        def is_right(handle, text):
            try:
                return handle.wait(0) == text
            except TaskFailed as error:
                return "3 times" in str(error)

        return [(handle.id, handle.status) for handle, text in self.encrypted if not is_right(handle, text)]

    def removed_early(self):
        """Each has its record, which is due at the right time, or it ran long enough ago to have none."""
        runs = {run.task_id: run for run in TaskRun.objects.filter(type=fleeting.type, final=True)}
        long_ago = time.monotonic() - KEEP_SECONDS
        may_be_gone = {entry.id for entry in journal.entries("fleeting") if entry.at <= long_ago}

        def is_right(run):
            kept_for = run.keep_until and run.keep_until - run.finished_at
            return kept_for and kept_for > timedelta(seconds=KEEP_SECONDS - 0.01)

        return [
            task_id
            for task_id in self.fleeting
            if not (is_right(runs[task_id]) if task_id in runs else task_id in may_be_gone)
        ]


def kept_too_long(now):
    runs = TaskRun.objects.filter(type=fleeting.type, status="succeeded")
    return list(runs.filter(finished_at__lt=now - timedelta(seconds=KEEP_SECONDS)).values_list("task_id"))


def readable():
    """Return where the secrets of successes are still to be found, and where any encrypted text is."""
    sweep.remove_spent()  # Workers do so once a minute, and a short campaign does not wait for that.
    found, spent = dump.matches(rf"(?:{SECRET}|{PLAINTEXT})[0-9a-f]{{32}}"), _spent_secrets()
    return (
        [(place, text) for place, text in found if text in spent],
        [(place, text) for place, text in found if text.startswith(PLAINTEXT)],
    )


def _spent_secrets():
    runs = TaskRun.objects.filter(type__in=[log_in.type, log_in_with_celery.name, charge.name], final=True)
    succeeded = set(runs.filter(status="succeeded").values_list("task_id", flat=True))
    return {entry.secret for entry in journal.entries("given a secret") if entry.id in succeeded}
