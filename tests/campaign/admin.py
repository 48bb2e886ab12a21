"""Somebody who works in the admin throughout a campaign and sends each form twice, and how that is judged."""

import re
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from html import unescape
from itertools import count, cycle

from django.conf import settings
from django.test import Client

from tasks_app import jobs
from tasks_app.engine import control
from tasks_app.engine.database import db, db_errors
from tasks_app.models import FutureTask, TaskRun
from tests.sample import campaign
from tests.support import pages

SECONDS_BETWEEN_FORMS = 4
COUNTED = 4
TOMORROW = campaign.by_hand.using(run_after=timedelta(days=1))


class Operator:
    """An answer is a page. It is empty if an outage cut it short, and then the form may yet have acted."""

    def __init__(self, logged_in):
        self._session = logged_in.session.session_key
        self._numbers = count()
        self._leaving = threading.Event()
        self.job = jobs.define("edited", steps=[jobs.Call(campaign.plain)])
        self.enqueued = {}  # By the task's number: the answers.
        self.cancelled = []  # The ids that were counted, the one that came later, and the answers.
        self.edits = {}  # By description: the version that the form showed, and the answer.

    def __str__(self):
        return f"{len(self.enqueued)} enqueues, {len(self.cancelled)} cancels, {len(self.edits) // 2} edits"

    def __enter__(self):
        self._thread = ThreadPoolExecutor(1)
        self._work = self._thread.submit(self._keep_working)
        return self

    def __exit__(self, *exception):
        self._leaving.set()
        self._thread.shutdown()
        self._work.result()

    def _keep_working(self):
        forms = cycle([self.enqueue, self.cancel, self.edit])
        while not self._leaving.wait(SECONDS_BETWEEN_FORMS):
            _unless_cut_short(next(forms))
        if not all(self.happened().values()):  # The faults, which are over, have cut short all of a kind.
            _unless_cut_short(self.use_every_form)

    def enqueue(self):
        number, path = next(self._numbers), "workertask/add/"
        form = pages.form_of(self._tab(), path)
        form |= {"type": campaign.by_hand.type, "arguments": f'{{"number": {number}}}'}
        self.enqueued[number] = self._at_once(self._post, (path, form), (path, form))

    def cancel(self):
        """Between the question and the answer, one more task comes, and workers get at half of the rest."""
        name = f"round{next(self._numbers)}"
        calls = TOMORROW.using(name=name)
        counted = [handle.id for handle in calls.enqueue_many([{}] * COUNTED)]
        everything = {"action": "cancel", "_selected_action": 0, "select_across": 1, "index": 0}
        question = self._post(f"futuretask/?name={name}", everything)
        assert f"Cancel: {COUNTED} future tasks?" in question
        newcomer = calls.enqueue().id
        control.hasten(counted[::2])
        answers = self._at_once(lambda: pages.confirm(self._tab(), question), (), ())
        self.cancelled.append((counted, newcomer, answers))

    def edit(self):
        path = f"job/{self.job.pk}/edit/"
        form = pages.form_of(self._tab(), path)
        texts = [f"Edit {next(self._numbers)}" for _ in range(2)]
        answers = self._at_once(self._post, *[(path, form | {"description": text}) for text in texts])
        for text, answer in zip(texts, answers, strict=True):
            self.edits[text] = int(form["expected_version"][0]), answer

    def _tab(self):
        """It has none of the messages that an earlier answer left unread."""
        client = Client()
        client.cookies[settings.SESSION_COOKIE_NAME] = self._session
        return client

    def _post(self, path, form):
        return unescape(pages.post(self._tab(), path, form).text)

    def _at_once(self, send, *arguments):
        with ThreadPoolExecutor(len(arguments)) as threads:
            return [*threads.map(lambda each: _unless_cut_short(send, *each) or "", arguments)]

    def use_every_form(self):
        for form in self.enqueue, self.cancel, self.edit:
            form()

    def happened(self):
        return {
            "a task enqueued in the admin": any(map(_says_enqueued, self.enqueued.values())),
            "a cancel in the admin": any(_told(each) for *_, answers in self.cancelled for each in answers),
            "a stale edit": any("is at version" in answer for _, answer in self.edits.values()),
        }

    def wrong_enqueues(self):
        """A form makes one task at most, and makes it if an answer says so."""
        runs = TaskRun.objects.filter(type=campaign.by_hand.type, final=True)
        made = Counter(run.data.get("number") for run in runs)
        return [
            (number, made[number])
            for number, answers in self.enqueued.items()
            if made[number] > 1 or (made[number] != _says_enqueued(answers) and _is_known(answers))
        ]

    def wrong_cancels(self):
        """The newcomer is spared, and an answer accounts for each counted task as its history does."""
        runs = TaskRun.objects.filter(type=campaign.by_hand.type, final=True, status="cancelled")
        cancelled = set(runs.values_list("task_id", flat=True))

        def is_true(told, really):
            return told.total() == COUNTED and 0 <= really - told["cancelled"] <= told["stopping"]

        return [
            (counted, [*map(_told, answers)])
            for counted, newcomer, answers in self.cancelled
            if newcomer in cancelled
            or not all(is_true(told, len(cancelled & {*counted})) for told in map(_told, answers) if told)
        ]

    def wrong_edits(self):
        """A saved edit follows the version that its form showed, and its answer says whether it was saved."""
        saved = dict(self.job.versions.values_list("description", "version"))
        return [
            (text, shown, saved.get(text))
            for text, (shown, answer) in self.edits.items()
            if saved.get(text, shown + 1) != shown + 1
            or (answer and ("Saved “" in answer) != (text in saved))
        ]


def hasten_the_rest():
    control.hasten(FutureTask.objects.filter(type=campaign.by_hand.type).values_list("id", flat=True))


def _unless_cut_short(action, *arguments):
    try:
        with db_errors.suppress_transient():
            return action(*arguments)
    finally:
        db.disconnect()


def _says_enqueued(answers):
    return any("Enqueued “" in answer for answer in answers)


def _is_known(answers):
    return all(answers) or _says_enqueued(answers)


def _told(answer):
    """How many tasks an answer calls cancelled, stopping and skipped."""
    told = Counter()
    for verb, number, rest in re.findall(r">(Cancelled|Skipped) (\d*)([^<]*)\.<", answer):
        told["stopping" if "may yet finish" in rest else verb.lower()] += int(number or 1)
    return told
