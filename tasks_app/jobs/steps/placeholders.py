"""Finding where SQL names a run's parameters, as `:region`, so that the driver can bind them."""

import re
import sqlite3
from collections.abc import Container, Iterator

# All that PostgreSQL reads as quoted, a comment's start, a cast, and at last a placeholder.
_TOKEN = re.compile(
    r"""--[^\r\n]* | (?P<comment>/\*) | ::
      | (?<![\w$])[eE]'(?:[^'\\]|\\.|''|'[^\S\r\n]*+[\r\n]\s*+')*+' | '[^']*+' | "[^"]*+"
      | (?<![\w$])(?P<tag>\$(?:[^\W\d]\w*)?\$).*?(?P=tag)
      | (?<!\w):(?P<name>\w+)""",
    re.S | re.X,
)
_CAST = re.compile(r"\s*+::")
_COMMENT_EDGE = re.compile(r"/\*|\*/")


def for_psycopg(sql: str, names: Container[str]) -> str | None:
    """Return the SQL with `%(name)s` for each placeholder of these, or None if it has none."""
    pieces, copied, position = [], 0, 0
    while token := _TOKEN.search(sql, position):
        position = _end_of_comment(sql, token.start()) if token["comment"] else token.end()
        if token["name"] and token["name"] in names:
            placeholder = f"%({token['name']})s"
            if _CAST.match(sql, position):  # Of `-2::text`, only the 2 would be cast.
                placeholder = f"({placeholder})"
            pieces += [sql[copied : token.start()].replace("%", "%%"), placeholder]
            copied = position
    return "".join([*pieces, sql[copied:].replace("%", "%%")]) if pieces else None


def _end_of_comment(sql: str, start: int) -> int:
    """PostgreSQL's comments nest."""
    depth = 0
    for edge in _COMMENT_EDGE.finditer(sql, start):
        depth += 1 if edge[0] == "/*" else -1
        if not depth:
            return edge.end()
    return len(sql)


def sqlite_statements(sql: str) -> Iterator[str]:
    """SQLite knows `:name` itself, but binds values only for one statement at a time."""
    start = 0
    for semicolon in re.finditer(";", sql):
        if sqlite3.complete_statement(statement := sql[start : semicolon.end()]):
            yield statement
            start = semicolon.end()
    yield sql[start:]
