"""The servers of one benchmark run, and fresh sites on them."""

import os
import sys
import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import count
from pathlib import Path

import psutil

from tests.support.servers import HOST, PgBouncer, Postgres, Redis, free_port
from tests.support.waiting import wait_until

from . import client
from .processes import Program, cpu_seconds
from .site import Site
from .systems import SYSTEMS, System

# The caller's own DATABASE_URL and the like must never reach a site.
INHERITED = ("HOME", "LANG", "LC_ALL", "LD_LIBRARY_PATH", "PATH", "PYTHONPATH", "TMPDIR", "TZ")


class Lab:
    def __init__(self, postgres: Postgres, redis: Redis, chosen: Collection[str], scale: float) -> None:
        self.postgres = postgres
        self.redis = redis
        self.scale = scale
        self._chosen = chosen
        self._serials = count(1)

    def scaled(self, amount: int) -> int:
        return max(2, round(amount * self.scale))

    def database_cpu_seconds(self) -> float:
        server = psutil.Process(self.postgres.process.pid)
        return cpu_seconds([server, *server.children()])

    def wal_bytes(self) -> int:
        return int(self.postgres.execute("SELECT pg_current_wal_insert_lsn() - '0/0'")[0][0])

    def systems(self, *patterns: str) -> list[System]:
        """The systems that match a pattern and were chosen on the command line, Belfry first."""
        return [
            system
            for name, system in SYSTEMS.items()
            if name in self._chosen and any(fnmatchcase(name, pattern) for pattern in patterns)
        ]

    @contextmanager
    def site(
        self,
        system: System = SYSTEMS["belfry"],
        *,
        imports: Sequence[str] = (),
        embedded: bool = False,
        distant: bool = False,
        pooled: bool = False,
        **environment: str,
    ) -> Iterator[Site]:
        """A migrated database and an empty broker, with nothing running yet. All of it ends with the block.

        `imports` are more task modules for Belfry. `embedded` means SQLite and the embedded broker, and
        `distant` puts PostgreSQL a millisecond away, and `pooled` behind PgBouncer. Other keywords are
        environment variables.
        """
        is_copy = system.name == "belfry" and not embedded
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="belfry-bench-")))
            variables = _variables(folder)
            variables["SCHEDULER_IMPORTS"] = ",".join([system.app, *imports])
            if not embedded:
                database = stack.enter_context(self._database(self._migrated if is_copy else "template1"))
                port = stack.enter_context(self._proxy(folder)) if distant else self.postgres.port
                if pooled:
                    port = stack.enter_context(PgBouncer(self.postgres)).port
                variables["DATABASE_URL"] = _url(port, database)
                variables["CELERY_BROKER_URL"] = self.redis.url
                stack.callback(self.redis.flush)
            site = stack.enter_context(
                closing(Site(system, folder, {**variables, **system.environment, **environment}))
            )
            site.call(client.unfinished if is_copy else client.install)  # Either way, the client is ready.
            try:
                yield site
            except Exception:
                print(site.logs(), file=sys.stderr)
                raise

    @cached_property
    def _migrated(self) -> str:
        """A database with Belfry's tables. Copying it is much quicker than migrating for each site."""
        self.postgres.execute("CREATE DATABASE migrated")
        with tempfile.TemporaryDirectory(prefix="belfry-bench-") as folder:
            variables = _variables(Path(folder)) | {"DATABASE_URL": _url(self.postgres.port, "migrated")}
            with closing(Site(SYSTEMS["belfry"], Path(folder), variables)) as site:
                site.call(client.install)
        return "migrated"

    @contextmanager
    def _database(self, template: str) -> Iterator[str]:
        name = f"site{next(self._serials)}"
        self.postgres.execute(f"CREATE DATABASE {name} TEMPLATE {template}")
        try:
            yield name
        finally:
            self.postgres.execute(f"DROP DATABASE {name} WITH (FORCE)")

    @contextmanager
    def _proxy(self, folder: Path) -> Iterator[int]:
        port = free_port()
        proxy = Program(
            [f"{__package__}.proxy", str(port), str(self.postgres.port)], os.environ, folder / "proxy"
        )
        try:
            wait_until(lambda: "Listening" in proxy.log.read_text())
            yield port
        finally:
            proxy.kill()


def _variables(folder: Path) -> dict[str, str]:
    inherited = {name: os.environ[name] for name in INHERITED if name in os.environ}
    return inherited | {"SCHEDULER_HOME": str(folder / "home")}


def _url(port: int, database: str) -> str:
    return f"postgres://postgres@{HOST}:{port}/{database}"


@contextmanager
def open_lab(systems: Collection[str], scale: float) -> Iterator[Lab]:
    with Postgres() as postgres, Redis() as redis:
        yield Lab(postgres, redis, systems, scale)
