import os
import pwd
import shlex
import shutil
import sys
from argparse import ArgumentParser
from collections import defaultdict
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from django.db import connection

from tasks_app import conf
from tasks_app.core.masking import masked_text
from tasks_app.core.options import DEFAULT_QUEUE, checked_label, checked_queue
from tasks_app.engine import queues
from tasks_app.exceptions import InvalidInput
from tasks_app.jobs.importing import crontabs
from tasks_app.jobs.importing.crontabs import Crontab, Plan
from tasks_app.jobs.steps.base import one_line
from tasks_app.management.base import BelfryCommand
from tasks_app.models import Job
from tasks_app.schedules.crontab import LONGEST_CRONTAB, parse_crontab

PIPED = "(piped)"
SPOOLS = [Path("/var/spool/cron"), Path("/var/spool/cron/crontabs"), Path("/var/cron/tabs")]


class Command(BelfryCommand):
    help = "Make a job of each line of a crontab on this host. Import it again to take over its changes."

    def add_arguments(self, parser: ArgumentParser) -> None:
        add = parser.add_argument
        add("file", help="The crontab, or - for standard input.")
        kind = parser.add_mutually_exclusive_group().add_argument
        kind("--system", action="store_true", help="Each line names its user, as in /etc/cron.d.")
        kind("--user", help="Whose crontab it is. Default: you, or for root the file's owner.")
        add("--source", help="A name by which the next import knows this crontab. Default: the file's path.")
        add("--queue", help="Default: this host's own queue.")
        add("--activate", action="store_true", help="Switch the jobs on. Without this, new ones are off.")
        add("--dry-run", action="store_true", help="Show what would happen, and store nothing.")
        add("--json", action="store_true", help="Print the jobs as JSON.")

    def handle(self, *args: Any, **options: Any) -> None:
        crontab = _read(options["file"], options["system"], options["user"], options["source"])
        queue = None if options["queue"] is None else checked_queue(options["queue"])
        self._warn(crontab)
        if options["dry_run"]:
            self._dry_run(crontab, queue, options["activate"], options["json"])
            return
        if crontab.source == PIPED and options["system"]:
            _refuse_unrelated(crontab)
        changes, jobs = crontabs.apply(crontab, queue=queue, activate=options["activate"])
        if options["json"]:
            described = [
                {**line.entry.to_json(), "id": job.pk, "name": job.name}
                | {"is_active": job.is_active, "change": line.change}
                for line, job in zip(changes.lines, jobs, strict=True)
            ]
            self.write_json({"jobs": described, "deactivated": [job.name for job in changes.removed]})
            return
        self._show(crontab, changes)
        self._advise(crontab, jobs, **options)

    def _dry_run(self, crontab: Crontab, queue: str | None, activate: bool, as_json: bool) -> None:
        """This works on any machine, and before there is a database."""
        for error in crontabs.unknown_users(crontab):
            self.stderr.write(f"An import would be refused. {error}")
        stored = not as_json and Job._meta.db_table in connection.introspection.table_names()
        known = crontabs.imported(crontab) if stored else []
        changes = crontabs.plan(crontab, known, queue=queue, activate=activate)
        if as_json:
            self.write_json({"jobs": [entry.to_json() for entry in crontab.entries]})
        else:
            self._show(crontab, changes)
            self.stdout.write("This was a dry run: nothing was stored.")

    def _warn(self, crontab: Crontab) -> None:
        lines: dict[str, list[int]] = defaultdict(list)
        for entry in crontab.entries:
            word, *rest = entry.command.split()
            path = entry.env.get("PATH", crontabs.CRON_PATH)
            if not entry.user and rest and crontabs.is_user(word) and not shutil.which(word, path=path):
                lines[f"{word!r} is a user, not a program. Is --system missing?"].append(entry.line)
            for note in entry.notes:
                lines[note].append(entry.line)
        for note, (first, *others) in lines.items():
            more = f" and {len(others):,} more" if others else ""
            self.stderr.write(f"Crontab line {first}{more}: {note}")

    def _show(self, crontab: Crontab, changes: Plan) -> None:
        total = len(changes.lines)
        self.stdout.write(f"Read {total} job{'' if total == 1 else 's'} from {crontab.origin}.")
        for line in changes.lines:
            entry, job = line.entry, line.definition
            when = entry.expression + (f" ({zone})" if (zone := job["schedule"].get("tz")) else "")
            state, user = "active" if job["is_active"] else "inactive", crontab.user_of(entry) or "the worker"
            self.stdout.write(f"  {line.change:<11} {job['name']} ({state})")
            self.stdout.write(f"  {'':<11} {when} as {user}: {one_line(masked_text(entry.command), 80)}")
        for removed in changes.removed:
            self.stdout.write(f"  deactivated {removed.name}, whose line is gone")

    def _advise(self, crontab: Crontab, jobs: list[Job], **options: Any) -> None:
        steps = []
        for queue in sorted({job.options.get("queue", DEFAULT_QUEUE) for job in jobs}):
            if not queues.is_served(queue):
                steps.append(f"Start a worker that serves the queue {queue}, and a beat: `up` does both.")
        if others := sorted({crontab.user_of(entry) for entry in crontab.entries} - {_login(os.geteuid())}):
            steps.append(f"Make sure that the worker may run commands as {', '.join(others)}. Root may.")
        if not all(job.is_active for job in jobs):
            file = options["file"] if Path(options["file"]).is_file() else "-"
            again = ["import_crontab", file, *["--system"] * options["system"]]
            again += [f"--{name}={options[name]}" for name in ("user", "source", "queue") if options[name]]
            steps.append(f"Between two slots, switch the jobs on: {shlex.join([*again, '--activate'])}")
        if jobs:
            steps.append("Take the lines out of cron at once, or both will run them.")
            self.stdout.write("\nTo cut over:")
        for number, step in enumerate(steps, start=1):
            self.stdout.write(f"  {number}. {step}")


def _read(file: str, system: bool, user: str | None, source: str | None) -> Crontab:
    try:
        with nullcontext(sys.stdin.buffer) if file == "-" else Path(file).open("rb") as stream:
            # The parser names the line of a byte that is not UTF-8, and passes over one in a comment.
            text = stream.read(4 * LONGEST_CRONTAB + 1).decode(errors="surrogateescape")
    except OSError as error:
        raise InvalidInput(f"Cannot read {file}: {error.strerror}.") from None
    path = Path(file).resolve() if file != "-" and Path(file).is_file() else None
    if path is None and not text.strip():
        raise InvalidInput("The input is empty. Did the command before the pipe fail?")
    if path and not system and (path == Path("/etc/crontab") or path.parent == Path("/etc/cron.d")):
        raise InvalidInput(f"{path} is a system crontab. Add --system.")
    entries = parse_crontab(text, system=system, seed=conf.host_name())
    owner = "" if system else user or _owner(path)
    if owner and not crontabs.is_user(owner):
        raise InvalidInput(f"There is no user {owner!r} on this host. Name the crontab's owner with --user.")
    return Crontab(checked_label("source", source) if source else str(path or PIPED), entries, owner)


def _owner(path: Path | None) -> str:
    """Root's import of somebody's file must not hand their commands root's rights."""
    if path and path.parent in SPOOLS:
        return path.name
    return (path and os.geteuid() == 0 and _login(path.stat().st_uid)) or _login(os.geteuid())


def _login(uid: int) -> str:
    with suppress(KeyError):
        return pwd.getpwuid(uid).pw_name
    return ""


def _refuse_unrelated(crontab: Crontab) -> None:
    """A host has many system crontabs, and one that is piped in must not switch off another's jobs."""
    changes = crontabs.plan(crontab, crontabs.imported(crontab))
    if changes.removed and not any(line.earlier for line in changes.lines):
        raise InvalidInput(
            "This has no line in common with the system crontab that was piped in before. "
            "Tell them apart with --source NAME."
        )
