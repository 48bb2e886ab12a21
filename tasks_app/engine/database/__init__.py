"""The engine's way to PostgreSQL and SQLite. Nothing here knows how a task is run.

`db` runs statements and transactions, `bulk` writes many rows at once, and `chunked` splits work on very
many. `connection` has the engine's own connections, `forking` keeps a fork from inheriting the project's, and
`db_errors` says what an error means. `dialects` holds what differs between the two databases, and `drivers`
what differs between the two psycopgs. `privileges` checks PostgreSQL's role. `prepared`, `dead_rows` and
`vacuum` are only there for speed.
"""
