import shutil
import sys
from argparse import ArgumentParser
from dataclasses import asdict
from itertools import starmap
from typing import Any

from django.core.management import CommandError
from django.db import DEFAULT_DB_ALIAS, connections

from tasks_app import summaries
from tasks_app.core.notation import time_to_string
from tasks_app.core.options import checked_queue
from tasks_app.engine import recurrence
from tasks_app.exceptions import InvalidInput, WrongState
from tasks_app.management.base import BelfryCommand
from tasks_app.operations.accounts import roles
from tasks_app.operations.maintenance import reencryption
from tasks_app.operations.monitoring import health
from tasks_app.operations.reading import job_rows

MAX_ROWS = 10_000
NAMED_RECORDS = 20
WIDTH_IN_A_PIPE = 1000  # Every row stays on one line, for grep.


class Command(BelfryCommand):
    help = "Look at the scheduler, suspend or resume it, run what is due, erase a value, or uninstall Belfry."

    def add_arguments(self, parser: ArgumentParser) -> None:
        actions = parser.add_subparsers(dest="action", required=True)
        summary = actions.add_parser("summary", help="show the future, recurrent and worker tasks")
        summary.add_argument("group", nargs="?", choices=summaries.GROUPS, help="only this group")
        summary.add_argument(
            "--limit",
            type=int,
            default=summaries.ROWS,
            metavar="N",
            help="rows per table (default: %(default)s)",
        )
        check = actions.add_parser(
            "health", help="list the problems, and exit with status 1 if there are any"
        )
        suspend = actions.add_parser("suspend", help="let no schedule fire; tasks and runs by hand go on")
        suspend.add_argument(
            "--except",
            dest="exempt",
            metavar="JOB",
            nargs="+",
            action="extend",
            help="jobs that go on firing",
        )
        actions.add_parser("resume", help="let schedules fire again, from their next slots on")
        actions.add_parser("groups", help="make the groups Belfry Viewer, Operator and Author")
        actions.add_parser("reencrypt", help="encrypt all that is under an older key with the first key")
        tick = actions.add_parser("tick", help="fire and run what is due, send mail, and exit")
        tick.add_argument("--queues", "-Q", metavar="Q1,Q2", help="run the tasks of these queues only")
        tick.add_argument("--quiet", action="store_true", help="print no report, as suits a crontab")
        erase = actions.add_parser("erase", help="remove the finished records that hold a value")
        erase.add_argument("text", metavar="TEXT", help="such as an address, or - to read standard input")
        erase.add_argument("--partial", action="store_true", help="also where it is part of a longer word")
        erase.add_argument("--dry-run", action="store_true", help="say what would go, and remove nothing")
        uninstall = actions.add_parser(
            "uninstall",
            help="hand the waiting Celery calls to the broker, and remove all that Belfry has stored",
        )
        uninstall.add_argument("--yes", action="store_true", help="do not ask first")
        uninstall.add_argument("--force", action="store_true", help="drop work that only Belfry can run")
        uninstall.add_argument(
            "--database",
            default=DEFAULT_DB_ALIAS,
            choices=tuple(connections),
            help="only remove the unused tables from this other database",
        )
        for action in (summary, check, tick, erase):
            action.add_argument("--json", action="store_true", help="print one JSON object")

    def handle(self, *, action: str, **given: Any) -> None:
        getattr(self, action)(**given)

    def summary(self, *, group: str | None, limit: int, json: bool, **_: Any) -> None:
        if not 0 <= limit <= MAX_ROWS:
            raise InvalidInput(f"--limit must be from 0 to {MAX_ROWS:,}, not {limit}.")
        tables = summaries.GROUPS[group](limit, None) if group else summaries.everything(limit)
        suspension = recurrence.suspension()
        if json:
            self.write_json({"suspended": suspension is not None, "tables": tables})
            return
        if suspension:
            self.stdout.write(f"The scheduler is suspended, since {time_to_string(suspension.began_at)}.\n\n")
        self.stdout.write("\n\n".join(map(_drawn, tables)))

    def health(self, *, json: bool, **_: Any) -> None:
        problems, warnings = health.check(), health.warnings()
        if json:
            answer = {"healthy": not problems, "problems": problems}
            self.write_json(answer | {"warnings": warnings} if warnings else answer)
        else:
            self.stdout.write("\n".join([*(problems or ["Belfry is healthy."]), *warnings]))
        if problems:
            raise CommandError("Belfry is not healthy.")

    def groups(self, **_: Any) -> None:
        made = roles.create_groups()
        self.stdout.write(f"Made {', '.join(made)}." if made else "The groups exist already.")

    def suspend(self, *, exempt: list[str] | None, **_: Any) -> None:
        is_new = recurrence.suspend(
            "the command line", [job_rows.job_as_typed(job).pk for job in exempt or ()]
        )
        if exempt and not is_new:
            raise WrongState("The scheduler is suspended already. To exempt other jobs, resume it first.")
        but = (
            f", but for {', '.join(names)}"
            if (names := job_rows.exempt_jobs(recurrence.suspension()))
            else ""
        )
        state = "now" if is_new else "already"
        self.stdout.write(
            f"The scheduler is {state} suspended. No schedule fires until `scheduler resume`{but}."
        )

    def resume(self, **_: Any) -> None:
        resumed = recurrence.resume()
        self.stdout.write(
            "Schedules fire again from their next slots." if resumed else "The scheduler was not suspended."
        )

    def reencrypt(self, **_: Any) -> None:
        report = reencryption.reencrypt()
        self.stdout.write(f"Values encrypted anew: {report.rewritten:,}.")
        if report.unreadable:
            places = ", ".join(f"{count:,} in {table}" for table, count in report.unreadable.items())
            raise CommandError(f"Some values are under a key that this process lacks: {places}.")
        if not report.is_complete:
            raise CommandError("A process still encrypts with an older key. Restart it, and try again.")
        self.stdout.write("All that is stored is under the first key.")

    def tick(self, *, queues: str | None, quiet: bool, json: bool, **_: Any) -> None:
        from tasks_app.management.tick import tick  # Only a tick pays for importing the beat and the worker.

        report = tick([] if queues is None else [checked_queue(name.strip()) for name in queues.split(",")])
        if json:
            self.write_json(report._asdict())
        elif not quiet:
            self.stdout.write(
                f"Slots fired: {report.fired}. Tasks run: {report.ran}, of which failed: {report.failed}. "
                f"Mails sent: {report.mailed}."
            )

    def erase(self, *, text: str, partial: bool, dry_run: bool, json: bool, **_: Any) -> None:
        from tasks_app.retention.erasing import erase

        text = sys.stdin.read() if text == "-" else text
        erasure = erase(text, partial=partial, dry_run=dry_run, by="the command line")
        if json:
            self.write_json({"dry_run": dry_run, "complete": erasure.is_complete, **asdict(erasure)})
            return
        for heading, records in (
            ("Would erase" if dry_run else "Erased", erasure.erased),
            ("Not over yet, or needed by work that is not. Erase again when that has ended", erasure.live),
            ("Definitions, which only you can change", erasure.definitions),
            ("Encrypted, and so not searched", erasure.encrypted),
            ("Only inside a longer word, which --partial counts too", erasure.partial),
        ):
            if records:
                self.stdout.write("\n".join([f"{heading}:", *starmap(_named, records.items())]))
        if erasure.is_complete and not erasure.erased:
            self.stdout.write("No record holds that text.")

    def uninstall(self, *, yes: bool, force: bool, database: str, **_: Any) -> None:
        from tasks_app.operations.maintenance import uninstalling

        if database == DEFAULT_DB_ALIAS:
            uninstalling.check(force=force)
        if not (yes or _is_confirmed(database)):
            raise CommandError("Belfry stays installed. To go on without a question, give --yes.")
        if database != DEFAULT_DB_ALIAS:
            uninstalling.remove_from(database)
            self.stdout.write(f"Belfry's tables are gone from the database {database!r}.")
            return
        handed_over = uninstalling.uninstall(force=force)
        self.stdout.write(
            f"Calls handed to the broker: {handed_over:,}. Belfry's tables and permissions are gone.\n"
            "Now take tasks_app out of your settings, or the next `migrate` brings them back."
        )


def _named(label: str, ids: list[int | str]) -> str:
    more = f" and {len(ids) - NAMED_RECORDS:,} more, which --json lists" if len(ids) > NAMED_RECORDS else ""
    return f"  {label} ({len(ids):,}): {', '.join(map(str, ids[:NAMED_RECORDS]))}{more}"


def _is_confirmed(database: str) -> bool:
    question = f"This deletes Belfry's history, jobs and tokens from the database {database!r} for good."
    try:
        return input(f"{question} Type 'yes' to go on: ").strip() == "yes"
    except EOFError:
        return False


def _drawn(table: summaries.Table) -> str:
    """Fit a table to the terminal. What is too long for its column goes on in the next line."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

    lines = [table["header"]]
    if table["rows"]:
        grid = Table(box=box.SIMPLE_HEAD, show_edge=False, collapse_padding=True)
        for column in table["columns"]:
            grid.add_column(column["label"], overflow="fold")
        for row in table["rows"]:
            grid.add_row(*(str(row[column["key"]]) for column in table["columns"]))
        width = shutil.get_terminal_size(fallback=(WIDTH_IN_A_PIPE, 0)).columns
        console = Console(width=width, markup=False, emoji=False, highlight=False, color_system=None)
        with console.capture() as capture:
            console.print(grid)
        lines += [line.rstrip() for line in capture.get().splitlines()]
    if table["left_out"]:
        lines.append(f" {table['left_out']:,} more left out. --limit shows more.")
    elif not table["rows"]:
        lines.append(f" {table['no_data_message']}")
    return "\n".join(lines)
