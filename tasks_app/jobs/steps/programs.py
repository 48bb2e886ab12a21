"""Steps that run a program: a shell command, or a management command."""

import os
import shlex
import sys
from dataclasses import dataclass, field
from pathlib import Path

from django.conf import settings
from django.core.management import get_commands

from tasks_app import conf
from tasks_app.core.masking import masked
from tasks_app.exceptions import InvalidInput, did_you_mean
from tasks_app.jobs.steps import process
from tasks_app.jobs.steps.base import Step

PASS_ENV: conf.Setting[list[str]] = conf.Setting("SCHEDULER_SHELL_PASS_ENV", list[str], [])
# Any other variable of the worker may hold a secret.
HARMLESS = ("PATH", "HOME", "LANG", "LANGUAGE", "LC_ALL", "LC_CTYPE", "TZ")
# Linux passes no longer argument or variable to a program.
LONGEST_ARGUMENT = 128 * 1024 - 1

# What `manage.py` answers without a command.
BUILT_IN = ("help", "version", "--help", "-h", "--version")

RUN_AS = {"help": "A user of the worker's host. Switching users takes a worker that runs as root."}

# Django is set up before the directory changes, so relative paths in the settings keep their meaning.
MANAGE = """
import os, sys
sys.path[:] = sys.argv.pop(1).split(os.pathsep)
import django, django.core.management
django.setup()
os.chdir(sys.argv.pop(1))
django.core.management.execute_from_command_line(["manage.py", *sys.argv[1:]])
"""


@dataclass(frozen=True)
class Shell(Step, type="belfry.shell"):
    """Run a shell command. Any exit code but 0 is a failure."""

    privileged = only_waits = True

    command: str = field(metadata={"help": "Run by /bin/sh, or by the SHELL set below.", "multiline": True})
    cwd: str = field(default="", metadata={"help": "The working directory. ~ is the user's home."})
    env: dict[str, str] = field(default_factory=dict, metadata={"help": "Environment variables."})
    stdin: str = field(default="", metadata={"help": "Text for standard input.", "multiline": True})
    run_as: str = field(default="", metadata=RUN_AS)

    def __post_init__(self) -> None:
        super().__post_init__()
        # A browser or a Windows editor ends lines with a CR, which a shell takes for part of the last word.
        vars(self)["command"] = self.command.replace("\r\n", "\n")
        if not self.command.strip():
            raise InvalidInput("A shell step needs a command.")
        for name, value in self.env.items():
            if not name or "=" in name:
                raise InvalidInput(f"{name!r:.80} cannot be the name of an environment variable.")
            _check_arguments(f"{name}={value}")
        _check_arguments(self.command, self.cwd, self.run_as)

    def describe(self) -> str:
        return self.command

    def run(self) -> None:
        env = {name: os.environ[name] for name in (*HARMLESS, *PASS_ENV.value) if name in os.environ}
        if user := process.account(self.run_as):
            env |= {"USER": user.pw_name, "LOGNAME": user.pw_name}
            if self.run_as or "HOME" not in env:
                env["HOME"] = user.pw_dir
        env |= self.env
        env["SHELL"] = env.get("SHELL") or "/bin/sh"
        arguments = [env["SHELL"], "-c", self.command]
        cwd = self._directory(env.get("HOME", "/"))
        process.run(arguments, env=env, cwd=cwd, stdin=self.stdin, run_as=self.run_as)

    def _directory(self, home: str) -> str:
        if self.run_as and not self.cwd:
            return home if Path(home).is_dir() else "/"
        return _expanded(self.cwd, home)


@dataclass(frozen=True)
class Command(Step, type="belfry.command"):
    """Run a management command of this project, in a process of its own."""

    privileged = only_waits = True

    command: str = field(metadata={"help": "The command's name, such as clearsessions."})
    args: list[str] = field(default_factory=list, metadata={"help": "Its arguments and options."})
    config: str = field(default="", metadata={"help": "A settings module to use instead of the worker's."})
    cwd: str = field(default="", metadata={"help": "The working directory."})
    run_as: str = field(default="", metadata=RUN_AS)

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.command.split()) != 1:
            raise InvalidInput(
                f"{self.command!r:.80} is not the name of a management command. Its arguments go in `args`."
            )
        _check_arguments(self.command, *self.args, self.config, self.cwd, self.run_as)

    def check_code(self) -> None:
        name, known = self.command.strip(), [*get_commands(), *BUILT_IN]
        # Other settings may have other apps.
        if not self.config and name not in known:
            raise InvalidInput(f"There is no management command {name!r}.{did_you_mean(name, known)}")

    def describe(self) -> str:
        return shlex.join(["manage.py", self.command, *masked(self.args)])

    def run(self) -> None:
        module = self.config or os.environ.get("DJANGO_SETTINGS_MODULE") or settings.SETTINGS_MODULE
        user = process.account(self.run_as)
        cwd = Path(_expanded(self.cwd, user.pw_dir) if user else self.cwd)
        if not cwd.is_dir():
            raise process.cannot_start(
                f"The command cannot start in {self.cwd!r}: there is no such directory."
            )
        # Celery takes the project's folder off the path again once it has imported the app.
        path = os.pathsep.join(str(Path(folder).absolute()) for folder in [*sys.path, "."])
        process.run(
            [sys.executable, "-u", "-c", MANAGE, path, str(cwd), self.command.strip(), *self.args],
            env={**os.environ, "DJANGO_SETTINGS_MODULE": module},
            run_as=self.run_as,
        )


def _expanded(path: str, home: str) -> str:
    return home + path[1:] if path.partition("/")[0] == "~" else path


def _check_arguments(*texts: str) -> None:
    for text in texts:
        if "\0" in text:
            raise InvalidInput("A program cannot be given a NUL character, except on standard input.")
        if len(text.encode(errors="replace")) > LONGEST_ARGUMENT:
            raise InvalidInput(
                f"A command, an argument or a variable has at most {LONGEST_ARGUMENT:,} bytes."
            )
