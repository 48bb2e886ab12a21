"""Throw-away servers on loopback. Each is made stopped; `start()` it, or use it in a `with` block.

The benchmarks use these too, so this module imports neither pytest nor Django.
"""

import email
import email.policy
import os
import random
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
from abc import ABC, abstractmethod
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from tests.support.processes import Process
from tests.support.programs import require

HOST = "127.0.0.1"


def free_port():
    """Pick from below the range of outgoing connections, which could take the port before it is used."""
    while True:
        port = random.SystemRandom().randrange(10_000, 32_000)
        with socket.socket() as probe:
            try:
                probe.bind((HOST, port))
            except OSError:
                continue
        return port


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


class Server(ABC):
    """Keeps its port and its data from `stop()` to `start()`. `close()` removes the data."""

    program: str
    ready_message: str

    def __init__(self, port=None):
        self.port = port or free_port()
        self.folder = None
        self.process = None
        self._is_frozen = False

    def __enter__(self):
        return self.start()

    def __exit__(self, *exception):
        self.close()

    @property
    def running(self):
        return self.process is not None and self.process.running

    def start(self):
        if self.running:
            return self
        program = require(self.program)
        if self.folder is None:
            self.folder = Path(tempfile.mkdtemp(prefix=f"belfry-{self.program}-"))
            self._prepare()
        command = [program, *self._arguments()]
        self.process = Process(command, self.folder / "log", cwd=self.folder, **self._options())
        self.process.wait_for_log(self.ready_message)
        return self

    def stop(self):
        self._end(signal.SIGTERM)

    def restart(self):
        self.stop()
        self.start()

    def freeze(self):
        self._is_frozen = True
        self.process.freeze()

    def thaw(self):
        if self._is_frozen:
            self.process.thaw()
            self._is_frozen = False

    def close(self):
        self.stop()
        if self.folder:
            shutil.rmtree(self.folder)
            self.folder = None

    def _end(self, number):
        if self.running:
            self.thaw()
            self.process.signal(number)
            self.process.wait()

    def _prepare(self):  # noqa: B027
        """Fill the new data folder."""

    def _options(self):
        """Options for `Popen`, such as whom to run as."""
        return {}

    @abstractmethod
    def _arguments(self):
        """What to pass to the program."""


class Postgres(Server):
    """`durable=False` turns fsync off. `settings` are passed to the server."""

    program = "postgres"
    ready_message = "ready to accept connections"
    SHUTDOWN_SIGNALS = {"smart": signal.SIGTERM, "fast": signal.SIGINT, "immediate": signal.SIGQUIT}

    def __init__(self, port=None, durable=True, settings=None):
        super().__init__(port)
        self.url = f"postgres://postgres@{HOST}:{self.port}/postgres"
        self.settings = {"listen_addresses": HOST, "port": self.port, "unix_socket_directories": ""}
        self.settings |= ({} if durable else {"fsync": "off"}) | (settings or {})

    def stop(self, mode="fast"):
        """`mode` is as for pg_ctl: "immediate" is a crash."""
        self._end(self.SHUTDOWN_SIGNALS[mode])

    def restart(self, mode="fast"):
        self.stop(mode)
        self.start()

    @contextmanager
    def session(self, url=None):
        """A cursor in autocommit, with the driver that Django would take."""
        driver = import_module("psycopg" if find_spec("psycopg") else "psycopg2")
        with closing(driver.connect(url or self.url)) as connection:
            connection.autocommit = True
            yield connection.cursor()

    def execute(self, statement, parameters=None):
        """Run a statement on a connection of its own, and return its rows."""
        with self.session() as cursor:
            cursor.execute(statement, parameters)
            return cursor.fetchall() if cursor.description else []

    def cut_connections(self):
        """End every client's connection, the caller's too, and return how many there were."""
        ended = self.execute(
            "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity"
            " WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()"
        )
        return len(ended)

    def _options(self):
        return {"user": "nobody"} if os.geteuid() == 0 else {}  # PostgreSQL refuses to run as root.

    def _prepare(self):
        if self._options():
            shutil.chown(self.folder, **self._options())
        options = ["--username=postgres", "--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync"]
        command = [require("initdb"), *options, "data"]
        subprocess.run(command, cwd=self.folder, check=True, stdout=subprocess.DEVNULL, **self._options())

    def _arguments(self):
        return ["-D", "data", *(f"--{name}={value}" for name, value in self.settings.items())]


class PgBouncer(Server):
    """It has fewer connections than clients, and wipes each after every transaction."""

    program = "pgbouncer"
    ready_message = "process up"

    def __init__(self, postgres):
        super().__init__()
        self.postgres = postgres
        self.url = f"postgres://postgres@{HOST}:{self.port}/postgres"

    def _prepare(self):
        self.folder.chmod(0o755)
        (self.folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host={HOST} port={self.postgres.port} user=postgres\n"
            f"[pgbouncer]\nlisten_addr = {HOST}\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = any\npool_mode = transaction\ndefault_pool_size = 3\n"
            "server_reset_query = DISCARD ALL\nserver_reset_query_always = 1\n"
        )

    def _options(self):
        return {"user": "nobody"} if os.geteuid() == 0 else {}  # PgBouncer refuses to run as root.

    def _arguments(self):
        return ["pgbouncer.ini"]


class Redis(Server):
    """Saves nothing, so a restart loses all that it held."""

    program = "redis-server"
    ready_message = "Ready to accept connections"

    @property
    def url(self):
        return f"redis://{HOST}:{self.port}/0"

    def client(self):
        import redis

        return redis.Redis.from_url(self.url)

    def flush(self):
        with self.client() as client:
            client.flushall()

    def _arguments(self):
        return ["--bind", HOST, "--port", self.port, "--save", ""]


class RabbitMQ(Server):
    program = "rabbitmq-server"
    ready_message = "Server startup complete"

    @property
    def url(self):
        return f"amqp://guest:guest@{HOST}:{self.port}//"

    def stop(self):
        if self.process:
            self.process.kill()  # With Erlang's name server, which would stay.

    def _prepare(self):
        (self.folder / "rabbitmq.conf").write_text(f"listeners.tcp.1 = {HOST}:{self.port}\n")

    def _options(self):
        names = "CONF_ENV_FILE", "ENABLED_PLUGINS_FILE", "LOG_BASE", "MNESIA_BASE"
        env = {f"RABBITMQ_{name}": self.folder / name.lower() for name in names} | {
            "ERL_EPMD_ADDRESS": HOST,
            "ERL_EPMD_PORT": free_port(),
            "HOME": self.folder,
            "RABBITMQ_CONFIG_FILE": self.folder / "rabbitmq.conf",
            "RABBITMQ_DIST_PORT": free_port(),
            "RABBITMQ_LOGS": "-",
            "RABBITMQ_NODENAME": f"belfry{self.port}@localhost",
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "+S 1 -kernel inet_dist_use_interface {127,0,0,1}",
        }
        return {"env": {**os.environ, **{name: str(value) for name, value in env.items()}}}

    def _arguments(self):
        return []


class Nats(Server):
    """`args` are passed to the server, such as `["--jetstream"]`."""

    program = "nats-server"
    ready_message = "Server is ready"

    def __init__(self, port=None, args=()):
        super().__init__(port)
        self.url = f"nats://{HOST}:{self.port}"
        self.args = args

    def _arguments(self):
        return ["--addr", HOST, "--port", self.port, "--store_dir", self.folder, *self.args]


class Webhook:
    """Collects the path and the body of each request that it answers with 200. `status` is its answer."""

    def __init__(self):
        self.requests, self.status = [], 200
        hook = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                if hook.status == 200:
                    hook.requests.append((self.path, body.decode()))
                self.send_response(hook.status)
                self.end_headers()

            do_GET = do_POST

            def log_message(self, *arguments):
                pass

        self._server = ThreadingHTTPServer((HOST, 0), Handler)
        self.address = f"{HOST}:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *exception):
        self._server.shutdown()
        self._server.server_close()


class Smtp:
    """Collects mail in `messages`, as `EmailMessage`s that also have the envelope's `recipients`.

    `replies` maps the address of a sender or a recipient to the reply with which it is turned away.
    """

    def __init__(self, port=None):
        self.port = port or free_port()
        self.url = f"smtp://{HOST}:{self.port}"
        self.messages = []
        self.replies = {}
        self._controller = None

    def __enter__(self):
        return self.start()

    def __exit__(self, *exception):
        self.stop()

    def start(self):
        from aiosmtpd.controller import Controller

        if self._controller is None:
            self._controller = Controller(self, hostname=HOST, port=self.port, ready_timeout=60)
            self._controller.start()
        return self

    def stop(self):
        if self._controller:
            self._controller.stop()
            self._controller = None

    async def handle_MAIL(self, server, session, envelope, address, options):
        if address not in self.replies:
            envelope.mail_from = address
        return self.replies.get(address, "250 OK")

    async def handle_RCPT(self, server, session, envelope, address, options):
        if address not in self.replies:
            envelope.rcpt_tos.append(address)
        return self.replies.get(address, "250 OK")

    async def handle_DATA(self, server, session, envelope):
        message = email.message_from_bytes(envelope.content, policy=email.policy.default)
        message.recipients = envelope.rcpt_tos
        self.messages.append(message)
        return "250 OK"
