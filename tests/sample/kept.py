"""Work that handles a customer's address, and says how long its records stay."""

from celery import shared_task

from tasks_app import current_task, task
from tasks_app.workflows import Step, Workflow, workflow
from tests.support import journal


@task
def greet(to, fails=False):
    journal.note("greeted")
    current_task().checkpoint(to)
    current_task().output = f"Dear {to}"
    if fails and not journal.entries("mended"):
        raise ValueError(f"No mailbox {to!r}")
    return to


@task(keep="1h")
def greet_briefly(to):
    return to


@shared_task(bind=True, keep="1h")
def post(self, *earlier, to, fails=False):
    journal.note("posted", to=to)
    self.update_state(state="POSTING", meta={"to": to})
    if fails and not journal.entries("mended"):
        raise ValueError(f"No mailbox {to!r}")
    return to


def _welcome(flow, to, fails=False):
    greeted = [flow.run(str, to), *flow.map(greet, [{"to": to}, {"to": "others", "fails": fails}])]
    return [*greeted, flow.wait_for("answer")]


def _note(flow):
    journal.note("noted")
    return flow.options["to"]


def _fan_out(flow):
    flow.map(greet_briefly, [{"to": flow.options["to"]}])


def _finish(flow):
    if flow.options.get("fails") and not journal.entries("mended"):
        raise ValueError(f"No mailbox {flow.options['to']!r}")
    return flow.result


welcome = workflow(name="kept.welcome", keep="1h", keep_failed="30d")(_welcome)
archived = workflow(name="kept.archived", keep="2555d")(_welcome)
listed = Workflow("kept.listed", [_note, _fan_out, _finish], keep="1h", keep_failed="30d")
audited = Workflow("kept.audited", [Step(_note, keep="2555d"), _fan_out, _finish])
