"""PostgreSQL as projects have it: with roles that are no superusers, and settings that get in the way."""

from contextlib import contextmanager
from urllib.parse import quote

from tests.support.waiting import wait_until

OWNER, FEW_RIGHTS = "campaign_owner", "campaign_shop"
LIKE_DJANGO = "SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public"
# Whatever has been set for the server, these options let a session undo it.
_UNHINDERED = quote("-c statement_timeout=0 -c default_transaction_read_only=off")


class Database:
    def __init__(self, server):
        self._server = server
        self._log_start = len(self.log_since(0))

    def __enter__(self):
        self._execute(f"CREATE ROLE {OWNER} LOGIN IN ROLE postgres")
        self._execute(f"CREATE ROLE {FEW_RIGHTS} LOGIN; GRANT {LIKE_DJANGO} TO {FEW_RIGHTS}")
        return self

    def __exit__(self, *exception):
        """A campaign that fails may do so in the middle of a fault."""
        self._server.start()
        self._execute("ALTER SYSTEM RESET ALL")
        self._execute("SELECT pg_reload_conf()")
        self.limit_connections(-1)
        self._server.cut_connections()
        self._execute(f"DROP OWNED BY {OWNER}, {FEW_RIGHTS}; DROP ROLE {OWNER}, {FEW_RIGHTS}")

    def url_for(self, role):
        return self._server.url.replace("//postgres@", f"//{role}@")

    @contextmanager
    def setting(self, name, value):
        """It holds for the sessions that are open too."""
        self._execute(f"ALTER SYSTEM SET {name} = '{value}'")
        self._reload()
        yield
        self._execute(f"ALTER SYSTEM RESET {name}")
        self._reload()

    def connections(self):
        return self._execute("SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'client backend'")[
            0
        ][0]

    def limit_connections(self, most):
        """This does not hold for a superuser, such as the process that feeds the load."""
        self._execute(f"ALTER DATABASE postgres CONNECTION LIMIT {most}")

    def log_since(self, offset):
        with (self._server.folder / "log").open("rb") as log:
            log.seek(offset)
            return log.read()

    def refused_rights(self):
        lines = self.log_since(self._log_start).decode(errors="replace").splitlines()
        return [line for line in lines if "permission denied" in line or "must be owner" in line]

    def _reload(self):
        """Return once the server has told its sessions, which it does before it lets the next one in."""
        [(before, _)] = self._execute("SELECT pg_conf_load_time(), pg_reload_conf()")
        wait_until(lambda: self._execute("SELECT pg_conf_load_time()") != [(before,)])

    def _execute(self, statement):
        with self._server.session(f"{self._server.url}?options={_UNHINDERED}") as cursor:
            cursor.execute(statement)
            return cursor.fetchall() if cursor.description else []
