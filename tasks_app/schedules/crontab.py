"""Read user and system crontab files."""

import re
from dataclasses import dataclass
from typing import Any

from tasks_app.exceptions import InvalidInput
from tasks_app.schedules.base import Autorun
from tasks_app.schedules.cron import Cron
from tasks_app.schedules.errors import shown
from tasks_app.schedules.parsing import parse_zone

LONGEST_CRONTAB = 1024 * 1024
# Each job carries its own copy of the variables, so all three are bounded.
MOST_JOBS = 10_000
MOST_VARIABLES = 1_000
MOST_COPIED_CHARACTERS = 20_000_000

_ASSIGNMENT = re.compile(r"""(["']?)([^\s="'@*][^\s="']*)\1\s*=(.*)""")
_USER = re.compile(r"\w[\w.@-]*\$?")
_WEEKDAY = "(?:sun|mon|tue|wed|thu|fri|sat)"
# A lone lower-case weekday is left out, since a program may well be called "mon".
_TIME_FIELD = re.compile(rf"[0-9*?][0-9*/,#L-]*|(?i:{_WEEKDAY}(?:[-,]{_WEEKDAY})+)|{_WEEKDAY.upper()}")
_PROGRAMS = re.compile(r"cd|echo|test|sh|bash|env|find|rm|curl|wget|flock|nice|php|perl|python[0-9.]*|.*\.sh")


class InvalidCrontab(InvalidInput):
    """A line that cron would not understand, or not as its author meant."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(line, cause)
        self.line, self.cause = line, cause

    def __str__(self) -> str:
        return f"Crontab line {self.line}: {self.cause}"


@dataclass(frozen=True)
class CrontabEntry:
    """One job. `tz` is the CRON_TZ in force, which its schedule has too; `user` is for system crontabs."""

    line: int
    schedule: Cron | Autorun
    user: str | None
    command: str
    stdin: str | None
    env: dict[str, str]
    tz: str | None

    @property
    def expression(self) -> str:
        """The macro, or the five fields joined by single spaces."""
        return self.schedule.expression if isinstance(self.schedule, Cron) else "@reboot"

    def to_json(self) -> dict[str, Any]:
        return {
            "schedule": self.expression,
            **({"user": self.user} if self.user else {}),
            "command": self.command,
            "stdin": self.stdin,
            "env": dict(self.env),
            "tz": self.tz,
        }


def parse_crontab(text: str, *, system: bool = False) -> list[CrontabEntry]:
    """Read every job, or raise InvalidCrontab at the first bad line. System lines name a user."""
    if len(text) > LONGEST_CRONTAB:
        raise InvalidInput(f"A crontab has at most {LONGEST_CRONTAB:,} characters.")
    entries: list[CrontabEntry] = []
    env: dict[str, str] = {}
    copied = 0
    for number, raw in enumerate(re.split(r"\r\n|\r|\n", text.removeprefix("\ufeff")), start=1):
        line = raw.lstrip()
        if not line or line.startswith("#"):
            continue
        try:
            if re.search(r"[\x00\ud800-\udfff]", line):
                raise InvalidInput("It is not plain text. Save the file as UTF-8.")
            if assignment := _ASSIGNMENT.fullmatch(line):
                _assign(env, name=assignment[2], value=assignment[3].strip())
            else:
                entries.append(_entry(number, line, env, system))
                copied += sum(map(len, env)) + sum(map(len, env.values()))
            if len(entries) > MOST_JOBS or len(env) > MOST_VARIABLES:
                raise InvalidInput(
                    f"A crontab has at most {MOST_JOBS:,} jobs and {MOST_VARIABLES:,} variables."
                )
            if copied > MOST_COPIED_CHARACTERS:
                raise InvalidInput(
                    f"The variables, counted once for each job, exceed {MOST_COPIED_CHARACTERS:,} characters."
                )
        except InvalidInput as error:
            raise InvalidCrontab(number, str(error)) from None
    return entries


def _assign(env: dict[str, str], name: str, value: str) -> None:
    if len(value) > 1 and value[0] == value[-1] and value[0] in "\"'":
        value = value[1:-1]
    if name == "CRON_TZ" and value:
        parse_zone(value)
    env[name] = value


def _entry(number: int, line: str, env: dict[str, str], system: bool) -> CrontabEntry:
    if line.startswith("export "):
        raise InvalidInput("A crontab is not a shell script. Write NAME=value without 'export'.")
    tz = parse_zone(env["CRON_TZ"]).key if env.get("CRON_TZ") else None
    fields, rest = _take(line, 1 if line.startswith("@") else 5)
    expression = " ".join(fields)
    schedule = Autorun() if expression.lower() == "@reboot" else Cron(expression, tz)
    word = _first_word(rest)
    if len(fields) > 1 and _TIME_FIELD.fullmatch(word):
        raise InvalidInput(
            f"{shown(word)} looks like a sixth time field, but cron has 5: none for seconds or years."
        )
    user = None
    if system and word:
        user, rest = word, _take(rest, 1)[1]
        if not rest or rest[0] in "->|&" or not _USER.fullmatch(user) or _PROGRAMS.fullmatch(user):
            raise InvalidInput(
                f"A system crontab needs a user and then a command, but {shown(user)} "
                f"{'is not a user' if rest else 'stands alone'}. For a user's crontab, leave out --system."
            )
    elif word == "root":
        raise InvalidInput("'root' looks like a user, not a command. For a system crontab, add --system.")
    command, stdin = _split_input(rest)
    if not command.strip() or command.startswith("#"):
        raise InvalidInput("There is no command after the schedule.")
    return CrontabEntry(number, schedule, user, command, stdin, dict(env), tz)


def _take(text: str, count: int) -> tuple[list[str], str]:
    """The first words, and the untouched text that follows them."""
    parts = text.split(maxsplit=count)
    return parts[:count], "".join(parts[count:])


def _first_word(text: str) -> str:
    return "".join(_take(text, 1)[0])


def _split_input(text: str) -> tuple[str, str | None]:
    """Apply cron's percent signs: the first starts standard input, and the others are its newlines."""
    meanings = {"%": "\n", r"\%": "%"}
    lines = re.sub(r"\\.|%", lambda match: meanings.get(match[0], match[0]), text)
    command, percent, stdin = lines.partition("\n")
    if not percent:
        return command.rstrip(" \t"), None
    return command, stdin if not stdin or stdin.endswith("\n") else f"{stdin}\n"
