"""The campaign's workflows that are functions, and how they are judged."""

from collections import Counter

from django.contrib.sessions.models import Session

from tasks_app.models import WorkflowRun
from tests.sample.campaign_functions import STEPS, errand
from tests.support import journal

RUNS = WorkflowRun.objects.filter(workflow=errand.name)


def send(seconds):
    errand.start_many({"seconds": each} for each in (0, seconds))


def repeated_steps():
    """A crash may repeat only the one step that it caught before its record."""
    starts = Counter(entry.run for entry in journal.entries("recorded step"))
    return [
        run.key for run in RUNS.all() if starts[run.key] > STEPS + run.step_runs.filter(status="lost").count()
    ]


def wrong_runs():
    """Unless one step kept crashing, each has the right result, and its atomic step has happened once."""
    bookings = Counter(Session.objects.values_list("session_data", flat=True))

    def story(run):
        return run.status, run.message.get("response"), bookings[f"errand {run.key}"]

    right = "done", {"result": sum(range(STEPS)) + 200}, 1
    return [(run.key, story(run)) for run in RUNS.all() if story(run) != right and "3 times" not in run.error]


def happened():
    return {"a function's run": RUNS.filter(status="done").exists()}
