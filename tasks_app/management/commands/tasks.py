"""Look at tasks, retry them and cancel them, in a project with or without the admin."""

from argparse import ArgumentParser
from collections.abc import Sequence
from typing import Any

from django.core.management import CommandError
from django.db.models import Q

from tasks_app.core import codec
from tasks_app.core.notation import parse_id
from tasks_app.engine import control
from tasks_app.exceptions import InvalidInput, NotFound
from tasks_app.management import job_listing as listing
from tasks_app.management.base import BelfryCommand
from tasks_app.models import TaskRun
from tasks_app.operations.acting import actions
from tasks_app.operations.acting.bulk_action import Action
from tasks_app.operations.monitoring import task_facts
from tasks_app.operations.monitoring.task_facts import Facts
from tasks_app.operations.reading import paging, task_rows
from tasks_app.operations.reading.task_rows import TaskRow

MOST_LISTED = 10_000
ERROR_EDGE = 250
FILTERS = ("type", "name", "queue")
COLUMNS = ("id", "type", "name", "queue", "status", "attempt", "due_at", "finished_at", "retried_as", "error")
ATTEMPT_COLUMNS = ("attempt", "status", "worker", "started_at", "duration", "error")
AN_ID = "A task's number, or its id in Celery."


class Command(BelfryCommand):
    help = "List, show, retry and cancel tasks."

    def add_arguments(self, parser: ArgumentParser) -> None:
        subparsers = parser.add_subparsers(dest="action", required=True)
        listed = subparsers.add_parser("list", help="List tasks, the newest first.")
        listed.add_argument("--status", choices=(*task_facts.LIVE_STATUSES, *task_facts.FINAL_STATUSES))
        for name in FILTERS:
            listed.add_argument(f"--{name}", help=f"Only tasks of this {name}.")
        listed.add_argument("--limit", type=int, default=50, metavar="N", help="Default: %(default)s.")
        listed.add_argument("--before", metavar="NUMBER", help="Only tasks that are older than this one.")
        shown = subparsers.add_parser("show", help="Show a task with its arguments, ending and attempts.")
        shown.add_argument("id", help=AN_ID)
        retried = subparsers.add_parser("retry", help="Enqueue failed or cancelled tasks again.")
        cancelled = subparsers.add_parser("cancel", help="Cancel tasks, and interrupt those that run.")
        for action in retried, cancelled:
            action.add_argument("ids", nargs="+", metavar="id", help=AN_ID)
        for action in listed, shown, retried, cancelled:
            action.add_argument("--json", action="store_true", help="Print JSON.")

    def handle(self, *, action: str, **given: Any) -> None:
        getattr(self, f"_{action}")(**given)

    def _list(self, *, status: str | None, limit: int, before: str | None, json: bool, **given: Any) -> None:
        if not 0 < limit <= MOST_LISTED:
            raise InvalidInput(f"--limit must be from 1 to {MOST_LISTED:,}, not {limit}.")
        if (position := None if before is None else parse_id(before)) is None and before is not None:
            raise InvalidInput(f"--before must be a task's number, not {before!r}.")
        wanted = Q(**{name: codec.storable(given[name]) for name in FILTERS if given[name] is not None})
        sources = [*task_facts.sources(status, wanted)]
        ids, position = paging.ids(sources, position, limit)
        while position and len(ids) < limit:  # One look tests only so many rows, and older ones may match.
            older, position = paging.ids(sources, position, limit - len(ids))
            ids += older
        tasks = task_facts.summaries(ids, ERROR_EDGE)
        if json:
            self.write_json(tasks)
        else:
            for task in tasks:
                task["status"] += ", worker silent" if task["worker_is_silent"] else ""
            self.stdout.write(_table(tasks, COLUMNS) if tasks else "There are no such tasks.")
        if position and not json:
            self.warn(f"There may be more. --before {position} lists them.")

    def _show(self, *, id: str, json: bool, **_: Any) -> None:
        facts = task_facts.details(_find(id))
        if json:
            self.write_json(facts)
            return
        attempts = facts.pop("attempts")
        facts["result"] = None if facts["result"] is None else codec.encode(facts["result"])
        facts["traceback"] = attempts[-1]["traceback"].rstrip() if attempts else None
        self.stdout.write(listing.sheet(facts))
        if attempts:
            self.stdout.write(f"\n{_table(attempts, ATTEMPT_COLUMNS)}")

    def _retry(self, *, ids: list[str], json: bool, **_: Any) -> None:
        rows = _find_all(ids)
        runs = [row for row in rows if isinstance(row, TaskRun)]
        answers = _apply(actions.retry_tasks, runs, among=rows, otherwise="not over")
        for run in runs:
            if (answer := answers[run.task_id])["changed"]:
                run.refresh_from_db(fields=["retried_as"])
                answer |= {"retried_as": run.retried_as, "remark": f"retried as task {run.retried_as}"}
        self._report([*answers.values()], json)

    def _cancel(self, *, ids: list[str], json: bool, **_: Any) -> None:
        rows = _find_all(ids)
        live = [row for row in rows if not isinstance(row, TaskRun)]
        self._report([*_apply(actions.cancel_tasks, live, among=rows, otherwise=actions.OVER).values()], json)

    def _report(self, answers: list[Facts], json: bool) -> None:
        if json:
            self.write_json(answers)
        else:
            self.stdout.write("\n".join(f"Task {each['id']}: {each['remark']}." for each in answers))
        if unchanged := sum(not each["changed"] for each in answers):
            raise CommandError(f"Nothing was done to {unchanged} of {len(answers)}.")


def _find(typed: str) -> TaskRow:
    if (task_id := parse_id(typed) or control.id_for(codec.storable(typed))) is None:
        raise NotFound(f"There is no task {typed!r}. It may have been purged.")
    return task_facts.find(task_id)


def _find_all(typed: Sequence[str]) -> list[TaskRow]:
    """One wrong id is refused before anything is done to the others."""
    try:
        return [*{task_rows.id_of(row): row for row in map(_find, typed)}.values()]
    except NotFound as error:
        raise NotFound(f"{error} No task was changed.") from None


def _apply(
    action: Action[Any], rows: Sequence[TaskRow], *, among: Sequence[TaskRow], otherwise: str
) -> dict[int, Facts]:
    """Act on `rows`, and say what became of each of `among`, by its id."""
    report = action.apply(None, rows)
    remarks = dict.fromkeys(map(task_rows.id_of, among), (False, otherwise))
    for caveat, done in report.done.items():
        remarks |= dict.fromkeys(map(task_rows.id_of, done), (True, action.done.lower() + caveat))
    for reason, skipped in report.skipped.items():
        remarks |= dict.fromkeys(map(task_rows.id_of, skipped), (False, reason.removesuffix(".")))
    return {
        task_id: {"id": task_id, "changed": changed, "remark": remark}
        for task_id, (changed, remark) in remarks.items()
    }


def _table(rows: Sequence[Facts], columns: Sequence[str]) -> str:
    return listing.table([{name: row[name] for name in columns} for row in rows])
