"""The steps of a job's run, each with the attempts that were made at it."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from tasks_app.batches.members import WAITER
from tasks_app.models import FutureTask, JobRun, RunStatus, TaskRun, WorkerTask
from tasks_app.operations import wording
from tasks_app.operations.reading import task_rows
from tasks_app.operations.reading.task_rows import TaskRow
from tasks_app.operations.wording import StepText

ATTEMPTS_SHOWN = 200


class Stretch(NamedTuple):
    """Attempts that follow one another at a step. A run that is resumed in a later version may change it."""

    earlier_text: StepText | None  # What they ran, if the step has been changed since.
    attempts: list[TaskRun]


class ShownStep(NamedTuple):
    text: StepText
    stretches: list[Stretch]
    live: WorkerTask | FutureTask | None

    @property
    def awaits_first_attempt(self) -> bool:
        """Whether no attempt at the step as it is now has ended."""
        return not self.stretches or self.stretches[-1].earlier_text is not None

    @property
    def status(self) -> str:
        if self.live:
            return "running"
        return "" if self.awaits_first_attempt else self.stretches[-1].attempts[-1].status


def timeline_of(run: JobRun, live: WorkerTask | FutureTask | None) -> list[ShownStep]:
    attempts = task_rows.attempts_of_run(run, ATTEMPTS_SHOWN)
    version = run.job.versions.filter(version=run.version).first()
    # Once its version is purged, a run knows its steps by their last attempts alone.
    texts = {each.owner_step or 0: _text(each) for each in attempts if each.type != WAITER}
    texts |= enumerate(wording.steps(version.steps) if version else [])
    steps = []
    for number, text in sorted(texts.items()):
        own = [attempt for attempt in attempts if attempt.owner_step == number]
        own_live = live if live and live.owner_step == number else None
        number_across_resumes([*own, *filter(None, [own_live])])
        steps.append(ShownStep(text, _stretches(run, text, own), own_live))
    return steps


def number_across_resumes(attempts: Sequence[TaskRow]) -> None:
    """Number the attempts at one step for a page. Each resume makes a new task, which counts from 1 again."""
    before = 0
    for _, of_task in groupby((each for each in attempts if each.type != WAITER), task_rows.id_of):
        for attempt in of_task:
            attempt.attempt += before
        before = attempt.attempt


def _stretches(run: JobRun, text: StepText, attempts: list[TaskRun]) -> list[Stretch]:
    # A run cannot go on in a version that changes a step which it has passed.
    passed = {each.task_id for each in attempts if each.status == RunStatus.SUCCEEDED}

    def earlier_text(attempt: TaskRun) -> StepText | None:
        if not run.was_resumed or attempt.type == WAITER or attempt.task_id in passed:
            return None
        # Pages decrypt nothing, so encrypted arguments cannot be compared.
        has_same_data = attempt.is_encrypted or attempt.data == text.stored.get("data")
        is_same = attempt.type == text.stored["type"] and has_same_data
        return None if is_same else _text(attempt)

    return [Stretch(earlier, list(alike)) for earlier, alike in groupby(attempts, earlier_text)]


def _text(attempt: TaskRun) -> StepText:
    return wording.steps([{"type": attempt.type, "data": attempt.data}])[0]
