"""Read user and system crontab files."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from tasks_app.exceptions import InvalidInput
from tasks_app.schedules.base import Autorun, Manual
from tasks_app.schedules.cron import Cron, without_random_ranges
from tasks_app.schedules.errors import NeverFires, shown
from tasks_app.schedules.parsing import parse_zone

LONGEST_CRONTAB = 1024 * 1024
# Each job carries its own copy of the variables, so all three are bounded.
MOST_JOBS = 10_000
MOST_VARIABLES = 1_000
MOST_COPIED_CHARACTERS = 20_000_000
LONGEST_RANDOM_DELAY = 24 * 60

_ASSIGNMENT = re.compile(r"""(["']?)([^\s="'@*][^\s="']*)\1\s*=(.*)""")
# They ask for mail only on failure, no line in the system's log, and no overlap. Every job is like that.
_OPTIONS = re.compile(r"^(?:-[nqs]+(?:\s+|$))+")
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
    """One job. `tz` is the CRON_TZ in force, which its schedule has too; `user` is for system crontabs.

    `notes` say where the job may differ from what the line's own cron made of it.
    """

    line: int
    expression: str
    schedule: Cron | Autorun | Manual
    user: str | None
    command: str
    stdin: str | None
    env: dict[str, str]
    tz: str | None
    notes: tuple[str, ...]

    @property
    def spread(self) -> int:
        """The RANDOM_DELAY in force, in seconds."""
        return 60 * _random_delay(self.env)

    def to_json(self) -> dict[str, str | dict[str, str] | None]:
        return {
            "schedule": self.expression,
            **({"user": self.user} if self.user else {}),
            "command": self.command,
            "stdin": self.stdin,
            "env": dict(self.env),
            "tz": self.tz,
        }


def parse_crontab(text: str, *, system: bool = False, seed: str = "") -> list[CrontabEntry]:
    """Read every job, or raise InvalidCrontab at the first bad line. System lines name a user.

    The value of a random range follows from the seed and the rest of its line.
    """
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
                entries.append(_entry(number, line.removeprefix("-"), env, system, seed))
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
    _random_delay(env)


def _entry(number: int, line: str, env: dict[str, str], system: bool, seed: str) -> CrontabEntry:
    if line.startswith("export "):
        raise InvalidInput("A crontab is not a shell script. Write NAME=value without 'export'.")
    tz = parse_zone(env["CRON_TZ"]).key if env.get("CRON_TZ") else None
    fields, rest = _take(line, 1 if line.startswith("@") else 5)
    expression = " ".join(without_random_ranges(fields, f"{seed} {rest.rstrip()}"))
    schedule = _schedule(expression, tz)
    word = _first_word(rest)
    if len(fields) > 1 and _TIME_FIELD.fullmatch(word):
        raise InvalidInput(
            f"{shown(word)} looks like a sixth time field, but cron has 5: none for seconds or years."
        )
    user = None
    if system and word:
        user, rest = word, _OPTIONS.sub("", _take(rest, 1)[1])
        if not rest or rest[0] in "->|&" or not _USER.fullmatch(user) or _PROGRAMS.fullmatch(user):
            raise InvalidInput(
                f"A system crontab needs a user and then a command, but {shown(user)} "
                f"{'is not a user' if rest else 'stands alone'}. For a user's crontab, leave out --system."
            )
    elif word == "root":
        raise InvalidInput("'root' looks like a user, not a command. For a system crontab, add --system.")
    command, stdin = _split_input(_OPTIONS.sub("", rest))
    if not command.strip() or command.startswith("#"):
        raise InvalidInput("There is no command after the schedule.")
    if command.startswith("-"):
        raise InvalidInput(f"{shown(_first_word(command))} is neither a command nor an option of cron.")
    notes = tuple(_notes(fields, expression, schedule, command, env))
    expression = "@reboot" if isinstance(schedule, Autorun) else expression
    return CrontabEntry(number, expression, schedule, user, command, stdin, dict(env), tz, notes)


def _schedule(expression: str, tz: str | None) -> Cron | Autorun | Manual:
    try:
        return Autorun() if expression.lower() == "@reboot" else Cron(expression, tz)
    except NeverFires:  # A common way to switch a line off.
        return Manual()


def _notes(
    fields: list[str], expression: str, schedule: Cron | Autorun | Manual, command: str, env: dict[str, str]
) -> Iterator[str]:
    if isinstance(schedule, Manual):
        yield f"No date matches {shown(expression)}, so the job runs only when you ask."
    if expression.split() != fields:
        yield f"The random time {shown(' '.join(fields))} is fixed at {shown(expression)}."
    if isinstance(schedule, Cron) and schedule.tz:
        yield (
            f"The job follows CRON_TZ={schedule.tz}, as under cronie. Debian's and Ubuntu's cron ignore "
            "CRON_TZ and go by the machine's clock. To keep their times, remove it."
        )
    if minutes := _random_delay(env):
        yield (
            f"The job starts up to RANDOM_DELAY={minutes} minutes late, as under cronie. Debian's and "
            "Ubuntu's cron ignore RANDOM_DELAY. To start on time, remove it."
        )
    if "\\\\" in command:
        yield (
            r"The command keeps \\ as two backslashes, as under cronie. Debian's and Ubuntu's cron make one "
            "of them. To keep their command, write one."
        )
    if any("\xa0" in text for text in (command, *env.values())):
        yield (
            "Its command or a variable holds a no-break space, as pasted text often does. "
            "A shell does not split words there."
        )


def _random_delay(env: dict[str, str]) -> int:
    text = env.get("RANDOM_DELAY") or "0"
    if not re.fullmatch(r"[0-9]{1,4}", text) or int(text) > LONGEST_RANDOM_DELAY:
        raise InvalidInput(f"RANDOM_DELAY is from 0 to {LONGEST_RANDOM_DELAY:,} minutes, not {shown(text)}.")
    return int(text)


def _take(text: str, count: int) -> tuple[list[str], str]:
    """The first words, and the untouched text that follows them."""
    parts = text.split(maxsplit=count)
    return parts[:count], "".join(parts[count:])


def _first_word(text: str) -> str:
    return "".join(_take(text, 1)[0])


def _split_input(text: str) -> tuple[str, str | None]:
    """Apply cron's percent signs: the first starts standard input, and the others are its newlines."""
    # In the command a backslash escapes a backslash too. In the input it escapes only a percent sign.
    end = next((match.start() for match in re.finditer(r"\\.|%", text) if match[0] == "%"), None)
    command = text[:end].replace(r"\%", "%")
    if end is None:
        return command.rstrip(" \t"), None
    stdin = re.sub(r"(?<!\\)%", "\n", text[end + 1 :]).replace(r"\%", "%")
    return command, stdin if not stdin or stdin.endswith("\n") else f"{stdin}\n"
