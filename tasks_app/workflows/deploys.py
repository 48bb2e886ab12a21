"""Whether the code of this process can carry on the runs that are under way."""

from collections import defaultdict

from tasks_app.core import registry
from tasks_app.exceptions import InvalidInput, NotFound
from tasks_app.models import WorkflowRun
from tasks_app.workflows import steps, undoing
from tasks_app.workflows.storage import encrypted


def stranded() -> dict[str, list[str]]:
    """Return the ids of the live runs that could not go on, by the reason."""
    found = defaultdict(list)
    for run in WorkflowRun.objects.unfinished().exclude(workflow="").order_by("id").iterator(chunk_size=200):
        try:
            _check(run)
        except (InvalidInput, NotFound) as error:
            found[str(error)].append(run.key)
    return found


def _check(run: WorkflowRun) -> None:
    plan = steps.plan_of(run.workflow)
    plan.check_options(readable := encrypted.decrypted(run))
    for step, task in undoing.record_of(run).tasks.items():
        if not registry.lookup(task.type):
            raise NotFound(f"The workflow {plan.name!r} has no undo for the step {step!r}.")
    if not undoing.has_begun(run):
        if run.step and plan.present_name(run.step) not in plan.names:
            raise plan.lacks(run.step)
        plan.remaining(run)
        plan.check_records(readable)
