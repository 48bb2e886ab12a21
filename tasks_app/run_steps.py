"""What jobs and workflows do alike with the steps of their runs.

A step is a task that its run owns. So both start it with `enqueue_all`, hear of its end through `owners`, and
stop it with `control.cancel`. A run whose step waits for a batch remembers that batch, and sends a
`batches.waiting.waiter` in the place of the step. Which step comes next is each one's own business.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from django.db.models import QuerySet

from tasks_app.engine.database import db
from tasks_app.engine.tasks.outcomes import Outcome
from tasks_app.exceptions import WrongState
from tasks_app.models import JobRun, WorkflowRun

Run = TypeVar("Run", JobRun, WorkflowRun)
# By primary key, why a run was left as it was, in words that suit one run or many.
Refusals = dict[int, str]

EMPTIED = "its contents are no longer kept"


def why_not_resumable(run: JobRun | WorkflowRun) -> str | None:
    if run.status not in (run.Status.FAILED, run.Status.CANCELLED):
        return "neither failed nor cancelled"
    return EMPTIED if run.emptied_at else None


def resume(wanted: Iterable[int], locked: Iterable[Run], take_up: Callable[[Run], str | None]) -> Refusals:
    """Offer each run that failed or was cancelled to `take_up`, which returns its reason if it refuses."""
    answers = {run.pk: why_not_resumable(run) or take_up(run) for run in locked}
    return {pk: reason for pk in wanted if (reason := answers.get(pk, "no longer there"))}


def require_resumed(run: JobRun | WorkflowRun, refusals: Refusals) -> None:
    if run.pk in refusals:
        raise WrongState(f"{run} is {run.status}, and cannot resume: {refusals[run.pk].removesuffix('.')}.")


def with_runs(endings: Sequence[Outcome], among: QuerySet[Run]) -> Iterator[tuple[Outcome, Run]]:
    """Pair the endings of steps with their runs, as far as those still exist."""
    ids = [ending.task.owner_id or 0 for ending in endings]
    runs = {run.pk: run for run in among.filter(pk__in=db.id_list(ids))}
    return ((ending, runs[pk]) for ending, pk in zip(endings, ids, strict=True) if pk in runs)
