"""The failures that nobody has retried or dismissed, in groups with the same type and error."""

import re
from dataclasses import dataclass
from datetime import datetime
from functools import cache

from django.db.models import QuerySet
from django.db.models.functions import Left

from tasks_app.engine import db
from tasks_app.models import TaskRun
from tasks_app.models.runs import OPEN_FAILURE
from tasks_app.operations import counts

COMPARED_LENGTH = 200
# What differs between two cases of one error: numbers, ids and addresses.
_PARTICULAR = re.compile(r"\b[a-f-]*\d[\w.-]*|\d+")


@dataclass
class Group:
    example: TaskRun  # The newest.
    count: int
    first_at: datetime


def groups(runs: QuerySet[TaskRun], most: int) -> tuple[list[Group], counts.Amount]:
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
    return found, counts.Amount.up_to_cap(sum(map(len, members)))


def like(run_id: int) -> QuerySet[TaskRun]:
    """The open failures in the group of a run, whatever has become of that run itself."""
    ids: list[int] = []
    if run := TaskRun.objects.only("type", "error").filter(pk=run_id).first():
        ids = _members(TaskRun.objects.filter(type=run.type)).get((run.type, _general(run.error)), [])
    return TaskRun.objects.filter(pk__in=db.listed(ids))


def _members(runs: QuerySet[TaskRun]) -> dict[tuple[str, str], list[int]]:
    newest = runs.filter(OPEN_FAILURE).order_by("-finished_at", "-id")[: counts.COUNT_CAP]
    members: dict[tuple[str, str], list[int]] = {}
    general = cache(_general)
    for pk, task_type, error in newest.values_list("pk", "type", Left("error", COMPARED_LENGTH)):
        members.setdefault((task_type, general(error)), []).append(pk)
    return members


def _general(error: str) -> str:
    return _PARTICULAR.sub("#", error[:COMPARED_LENGTH].partition("\n")[0])
