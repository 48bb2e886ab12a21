"""The failures that nobody has retried or dismissed, in groups with the same type and error."""

from dataclasses import dataclass
from datetime import datetime

from django.db.models import QuerySet
from django.db.models.functions import Left

from tasks_app.engine.database import db
from tasks_app.models import TaskRun
from tasks_app.models.runs import OPEN_FAILURE
from tasks_app.operations import amounts
from tasks_app.operations.monitoring.error_kinds import COMPARED_LENGTH, ErrorKind, ErrorKinds


@dataclass
class Group:
    example: TaskRun  # The newest.
    count: int
    first_at: datetime


def groups(runs: QuerySet[TaskRun], most: int) -> tuple[list[Group], amounts.Amount]:
    """The largest groups among the newest open failures, and how many failures those were."""
    members = sorted(_members(runs).values(), key=len, reverse=True)
    shown = members[:most]
    ends = TaskRun.objects.only("type", "error", "task_id", "finished_at").in_bulk(
        [pk for ids in shown for pk in (ids[0], ids[-1])]
    )
    found = [
        Group(ends[ids[0]], len(ids), ends[ids[-1]].finished_at)
        for ids in shown
        if ids[0] in ends and ids[-1] in ends
    ]
    return found, amounts.Amount.up_to_cap(sum(map(len, members)))


def like(run_id: int) -> QuerySet[TaskRun]:
    """The open failures in the group of a run, whatever has become of that run itself."""
    ids: list[int] = []
    if run := TaskRun.objects.only("type", "error").filter(pk=run_id).first():
        ids = _members(TaskRun.objects.filter(type=run.type)).get((run.type, ErrorKinds().of(run.error)), [])
    return TaskRun.objects.filter(pk__in=db.id_list(ids))


def _members(runs: QuerySet[TaskRun]) -> dict[tuple[str, ErrorKind], list[int]]:
    newest = runs.filter(OPEN_FAILURE).order_by("-finished_at", "-id")[: amounts.COUNT_CAP]
    members: dict[tuple[str, ErrorKind], list[int]] = {}
    kinds = ErrorKinds()
    for pk, task_type, error in newest.values_list("pk", "type", Left("error", COMPARED_LENGTH)):
        members.setdefault((task_type, kinds.of(error)), []).append(pk)
    return members
