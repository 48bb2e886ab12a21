"""How an action is applied to any number of rows, and what it reports."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Concatenate, Generic, NamedTuple, TypeVar

from django.db.models import Model

from tasks_app.engine.database import db
from tasks_app.exceptions import BelfryError
from tasks_app.operations.accounts.access import User
from tasks_app.operations.acting import action_log

M = TypeVar("M", bound=Model)
# By primary key, why a row was left as it was, or else a Caveat.
Remarks = dict[int, str]

ROWS_TOGETHER = 2000


class Caveat(str):
    """What has to be said of a row that was changed, to follow its name."""


class Report(NamedTuple, Generic[M]):
    done: dict[str, list[M]]  # By caveat, which is empty for most.
    skipped: dict[str, list[M]]  # By reason.


@dataclass(frozen=True)
class Action(Generic[M]):
    """Something to do to rows. Its verb may refuse some in its remarks, or all with a BelfryError."""

    verb: Callable[..., Remarks | None]
    label: str
    done: str
    # Why it does not apply to a row as it stands, in words that suit one row or many. No button offers that.
    objection: Callable[[M], str | None]
    singly: bool  # Whether each row needs a transaction of its own.
    # Given the ids of rows, what it would do that its label does not say. The admin asks before any of that.
    consequences: Callable[[Sequence[int]], list[str]]

    def perform(self, user: User, rows: Sequence[M], via: str = "", **details: object) -> Remarks:
        with db.transaction():
            remarks = self.verb(user, rows, **details) or {}
            changed = [row for row in rows if _was_changed(row, remarks)]
            action_log.record(user, changed, f"{self.done}{via}.")
        return remarks

    def apply(self, user: User, rows: Sequence[M], via: str = "", **details: object) -> Report[M]:
        """The rows commit a set at a time, so the log tells how far a request got that was cut short."""
        remarks = {row.pk: reason for row in rows if (reason := self.objection(row))}
        fitting, size = [row for row in rows if row.pk not in remarks], 1 if self.singly else ROWS_TOGETHER
        for start in range(0, len(fitting), size):
            group = fitting[start : start + size]
            try:
                remarks |= self.perform(user, group, via, **details)
            except BelfryError as refusal:
                remarks |= {row.pk: str(refusal) for row in group}
        report: Report[M] = Report({}, {})
        for row in rows:
            part = report.done if _was_changed(row, remarks) else report.skipped
            part.setdefault(remarks.get(row.pk, ""), []).append(row)
        return report


def _was_changed(row: Model, remarks: Remarks) -> bool:
    return row.pk not in remarks or isinstance(remarks[row.pk], Caveat)


def action(
    label: str,
    done: str,
    *,
    objection: Callable[..., str | None] = lambda row: None,
    singly: bool = False,
    consequences: Callable[[Sequence[int]], list[str]] = lambda ids: [],
) -> Callable[[Callable[Concatenate[User, Sequence[M], ...], Remarks | None]], Action[M]]:
    return lambda verb: Action(verb, label, done, objection, singly, consequences)
