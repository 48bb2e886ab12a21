"""One throw-away installation of a system: its database, broker, processes and ledger."""

import importlib
import multiprocessing
import os
import time
from collections.abc import Callable, Mapping
from multiprocessing.pool import AsyncResult
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import psycopg

from .ledger import Ledger
from .processes import Program
from .systems import App, System

P = ParamSpec("P")
T = TypeVar("T")


class Site:
    def __init__(self, system: System, folder: Path, environment: Mapping[str, str]) -> None:
        self.system = system
        self.folder = folder
        self.environment = {**environment, "BENCH_LEDGER": str(folder / "ledger"), "BENCH_APP": system.app}
        self.ledger = Ledger(folder / "ledger")
        self.programs: list[Program] = []
        self._client = multiprocessing.get_context("spawn").Pool(1, _enter, [self.environment])

    def call(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Run a module-level function in the site's client: one long-lived process, set up for the system."""
        return self.submit(function, *args, **kwargs).get(timeout=900)

    def submit(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> "AsyncResult[T]":
        """Like `call`, without waiting."""
        return self._client.apply_async(_run, (function, args, kwargs))

    def sql(self, statement: str) -> list[tuple[Any, ...]]:
        """Run a statement on the site's PostgreSQL database."""
        with psycopg.connect(self.environment["DATABASE_URL"], autocommit=True) as connection:
            cursor = connection.execute(statement.encode())
            return cursor.fetchall() if cursor.description else []

    def start(self, *arguments: str) -> Program:
        """Start `python -m ARGUMENTS`, which must keep running until the site closes or `stop` ends it."""
        log = self.folder / f"{time.monotonic_ns()}.log"
        self.programs.append(Program(arguments, self.environment, log))
        return self.programs[-1]

    def stop(self, program: Program) -> None:
        self.programs.remove(program)
        program.kill()

    def start_workers(self, processes: int = 2) -> list[Program]:
        return [self.start(*command.split()) for command in self.system.workers(processes)]

    def start_beat(self) -> Program:
        return self.start("celery", "-A", "scheduler_project", "beat")

    def let_run(self, seconds: float) -> None:
        """Sleep, then check that every program is still there."""
        time.sleep(seconds)
        for program in self.programs:
            if not program.running:
                raise RuntimeError(f"`{program.name}` has ended.")

    def wait_until(
        self, condition: Callable[[], object], what: str, *, timeout: float = 120, interval: float = 0.01
    ) -> float:
        """Return the time at which the check that succeeded began."""
        deadline = time.monotonic() + timeout
        while (now := time.monotonic()) < deadline:
            if condition():
                return now
            self.let_run(interval)
        raise TimeoutError(f"Waited {timeout:g} s for {what}.")

    def wait_until_quiet(self) -> None:
        for program in self.programs:
            self.wait_until(program.is_quiet, f"`{program.name}` to fall idle")

    def logs(self) -> str:
        return "\n".join(f"--- {each.name}\n{each.log.read_text()[-3000:]}" for each in self.programs)

    def close(self) -> None:
        for program in self.programs:
            program.kill()
        self._client.terminate()
        self._client.join()


def app() -> App:
    """In a site's client, the module that drives its system."""
    return importlib.import_module(os.environ["BENCH_APP"])


def _enter(environment: Mapping[str, str]) -> None:
    os.setsid()  # Ended by a signal to the group, it would leave its pool waiting for ever.
    os.environ.clear()
    os.environ.update(environment)


def _run(function: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]) -> T:
    # Set up here and not in _enter: a pool restarts a failing initializer for ever, and reports nothing.
    app()
    return function(*args, **kwargs)
