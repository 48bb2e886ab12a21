"""Turning the lines of a crontab on this host into jobs, and keeping the two in step."""

import hashlib
import os
import pwd
import re
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import PurePath
from typing import NamedTuple

import msgspec
import tzlocal
from django.conf import settings
from django.db import transaction
from django.utils.text import slugify

from tasks_app import conf
from tasks_app.core.masking import masked_text
from tasks_app.core.options import HOST_QUEUE_PREFIX
from tasks_app.engine.database import db
from tasks_app.engine.database.dialects import as_json
from tasks_app.exceptions import InvalidInput
from tasks_app.jobs.defining import definitions, fields
from tasks_app.jobs.steps import Shell
from tasks_app.jobs.steps.base import StoredStep
from tasks_app.models import Job
from tasks_app.models.jobs import ChangeReason, Columns, Missed
from tasks_app.schedules import Autorun
from tasks_app.schedules.base import StoredSchedule
from tasks_app.schedules.crontab import CrontabEntry, InvalidCrontab

CRON_PATH = "/usr/bin:/bin"


@dataclass(frozen=True)
class Crontab:
    """`source` tells it from the host's other crontabs. `owner` runs the lines that name no user."""

    source: str
    entries: Sequence[CrontabEntry]
    owner: str = ""

    @property
    def origin(self) -> str:
        owner = f" of {self.owner}" if self.owner else ""
        return f"the crontab {self.source}{owner} on {conf.host_name()}"

    def user_of(self, entry: CrontabEntry) -> str:
        return entry.user or self.owner


class Line(NamedTuple):
    """A line, the job that an earlier import made of it, and what that job is to be now."""

    entry: CrontabEntry
    earlier: Job | None
    definition: Columns

    @property
    def change(self) -> str:
        if self.earlier is None:
            return "created"
        same = all(getattr(self.earlier, name) == value for name, value in self.definition.items())
        return "unchanged" if same else "updated"


class Plan(NamedTuple):
    lines: list[Line]
    removed: list[Job]


def imported(crontab: Crontab) -> list[Job]:
    return list(Job.objects.filter(origin=crontab.origin, tenant=None).order_by("-is_active", "id"))


def plan(crontab: Crontab, known: Sequence[Job], *, queue: str | None = None, activate: bool = False) -> Plan:
    """Work out what importing would do to the jobs that are `known`. What a crontab cannot say is kept."""
    if not crontab.entries and any(job.is_active for job in known):
        # It is what a failed export leaves, and what the cut-over does.
        raise InvalidInput(
            "The crontab has no job left in it, so importing it would switch off all that came from it. "
            "If you mean that, use `jobs deactivate`."
        )
    zone = _machine_zone()
    wanted = [_columns_of(entry, crontab.user_of(entry), zone) for entry in crontab.entries]
    earlier = _pair(wanted, known)
    names, lines = {job.name for job in known}, []
    for index, (entry, columns) in enumerate(zip(crontab.entries, wanted, strict=True)):
        job = earlier.get(index)
        kept = {name: getattr(job, name) for name in fields.NAMES} if job else _new(crontab, entry, names)
        chosen = {"queue": queue} if queue else {}
        if job and "RANDOM_DELAY" in as_json(job.steps):
            kept["spread"] = None  # The crontab said it, and may have stopped saying it.
        options = fields.checked({"options": kept["options"], **chosen})
        lines.append(
            Line(entry, job, kept | columns | options | {"is_active": activate or kept["is_active"]})
        )
    paired = {job.pk for job in earlier.values()}
    return Plan(lines, [job for job in known if job.is_active and job.pk not in paired])


@transaction.atomic
def apply(crontab: Crontab, *, queue: str | None = None, activate: bool = False) -> tuple[Plan, list[Job]]:
    """Import all lines or none. Return what was done, and the job of each line."""
    if errors := unknown_users(crontab):
        raise errors[0]
    db.take_write_lock()
    db.lock_named(crontab.origin)
    changes = plan(crontab, imported(crontab), queue=queue, activate=activate)
    # The version keeps a new line from replacing some other job of its name, or an edit made meanwhile.
    jobs = definitions.define_many(
        [
            {**line.definition, "expected_version": line.earlier.version if line.earlier else 0}
            for line in changes.lines
        ],
        reason=ChangeReason.IMPORT,
    )
    for job in changes.removed:
        definitions.deactivate(job, reason=ChangeReason.IMPORT, comment="Its line has left the crontab.")
    return changes, jobs


def unknown_users(crontab: Crontab) -> list[InvalidCrontab]:
    hint = "For a user's crontab, leave out --system."
    return [
        InvalidCrontab(entry.line, f"There is no user {entry.user!r} on this host. {hint}")
        for entry in crontab.entries
        if entry.user and not is_user(entry.user)
    ]


def is_user(name: str) -> bool:
    try:
        pwd.getpwnam(name)
    except KeyError:
        return False
    return True


def _machine_zone() -> str:
    """Cron and its commands go by the machine's clock, which Django hides by setting TZ to its TIME_ZONE."""
    djangos = os.environ.pop("TZ", None)
    try:
        return tzlocal.get_localzone_name() or settings.TIME_ZONE
    finally:
        if djangos is not None:
            os.environ["TZ"] = djangos


def _columns_of(entry: CrontabEntry, user: str, zone: str) -> Columns:
    schedule = Autorun(conf.host_name()) if isinstance(entry.schedule, Autorun) else entry.schedule
    recipients = re.findall(r"[^\s,;]+", entry.env.get("MAILTO", ""))
    try:
        step = Shell(
            entry.command,
            cwd="" if user else "~",
            env={"PATH": CRON_PATH, "TZ": zone, **entry.env},
            stdin=entry.stdin or "",
            run_as=user,
        )
        spread = {"spread": entry.spread} if "RANDOM_DELAY" in entry.env else {}
        columns = fields.checked({"schedule": schedule.with_default_zone(zone), "steps": [step], **spread})
    except InvalidInput as error:
        raise InvalidCrontab(entry.line, str(error)) from None
    try:
        notify = [name if "@" in name else f"{name}@localhost" for name in recipients]
        return columns | fields.checked({"notify": notify})
    except InvalidInput as error:
        raise InvalidCrontab(entry.line, f"In the MAILTO above it, {error}") from None


def _new(crontab: Crontab, entry: CrontabEntry, names: set[str]) -> Columns:
    host = conf.host_name()
    program = slugify(PurePath(_program(masked_text(entry.command))).stem)[:40] or "cron"
    for twin in count():
        # Equal lines are told apart by their place.
        identity = f"{crontab.origin} {entry.command} {entry.line + twin if twin else ''}"
        name = f"{host.partition('.')[0]}-{program}-{hashlib.sha256(identity.encode()).hexdigest()[:8]}"
        if name not in names:
            break
    names.add(name)
    return {
        "name": name,
        "origin": crontab.origin,
        "description": f"Imported from {crontab.origin}.",
        "options": {"queue": HOST_QUEUE_PREFIX + host},
        "missed": Missed.SKIP,
        "is_active": False,
    }


def _program(command: str) -> str:
    """The first word that is neither a `cd` nor the assignment of a variable."""
    words = re.sub(r"^cd\s+[^;&]*(?:&&|;)", "", command).split()
    return next((word for word in words if "=" not in word), "")


_canonical = msgspec.json.Encoder(order="sorted").encode


class _Fingerprint(NamedTuple):
    user: str
    command: str
    schedule: bytes
    step: bytes

    @classmethod
    def of(cls, steps: list[StoredStep], schedule: StoredSchedule) -> "_Fingerprint":
        data = steps[0]["data"]
        user, command = (str(data.get(name, "")) for name in ("run_as", "command"))
        return cls(user, command, _canonical(schedule), _canonical(data))


# A line has no name, so it is recognised by what has stayed the same, the closest match first.
_MATCH_KEYS: list[Callable[[_Fingerprint], Hashable]] = [
    lambda it: it,
    lambda it: (it.user, it.command, it.schedule),
    lambda it: (it.user, it.command),
    lambda it: (it.command, it.schedule),
    lambda it: (it.user, _program(it.command), it.schedule),
]


def _pair(wanted: Sequence[Columns], known: Sequence[Job]) -> dict[int, Job]:
    """Return the known job for each line that has one, by the line's index."""
    lines = {
        index: _Fingerprint.of(columns["steps"], columns["schedule"]) for index, columns in enumerate(wanted)
    }
    unpaired = {job: _Fingerprint.of(job.steps, job.schedule) for job in known}
    pairs = {}
    for key_of in _MATCH_KEYS:
        alike: dict[Hashable, deque[Job]] = defaultdict(deque)
        for job, fingerprint in unpaired.items():
            alike[key_of(fingerprint)].append(job)
        for index, fingerprint in list(lines.items()):
            if candidates := alike[key_of(fingerprint)]:
                pairs[index] = candidates.popleft()
                del lines[index], unpaired[pairs[index]]
    return pairs
