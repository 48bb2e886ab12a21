"""A transaction whose BEGIN and COMMIT cost no round trips of their own."""

from collections.abc import Iterator
from contextlib import contextmanager

from tasks_app.engine import db


class Pipeline:
    """Statements whose results nobody needs wait here, and travel with the next that is sent.

    A new one has no transaction of its own, so its statements join the caller's.
    """

    def __init__(self) -> None:
        self._deferred: list[str] = []
        self._has_begun = False

    def begin(self) -> None:
        self._has_begun = True
        self.defer(db.dialect().begin, *db.guard(on_indexes=True))

    def defer(self, *statements: str) -> None:
        self._deferred += statements

    def commit(self) -> None:
        """Have what was deferred committed, before any statement that follows."""
        if self._has_begun:
            self._has_begun = False
            self.defer("COMMIT")

    def followed_by(self, *statements: str) -> db.Statements:
        """Return what was deferred and then these statements, which the caller must send."""
        deferred, self._deferred = self._deferred, []
        return (*deferred, *statements)

    def send(self, *statements: str, **parameters: object) -> list[db.Row]:
        """Like `db.script`, after what was deferred."""
        script = self.followed_by(*statements)
        return db.script(script, **parameters) if script else []


@contextmanager
def transaction() -> Iterator[Pipeline]:
    """Like `db.transaction(on_indexes=True)`. Inside a transaction of the caller's, it begins none."""
    pipeline = Pipeline()
    if db.in_transaction():
        yield pipeline
        pipeline.send()
        return
    pipeline.begin()
    try:
        yield pipeline
        pipeline.commit()
        pipeline.send()
    except BaseException:
        db.disconnect()  # Django does not know of the transaction, and would not roll it back.
        raise
