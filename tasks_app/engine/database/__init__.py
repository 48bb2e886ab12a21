"""The engine's way to PostgreSQL and SQLite. Nothing here knows how a task is run.

`db` runs statements and transactions, `bulk` writes many rows at once, and `chunked` splits work on very
many. `connection` has the engine's own connections, and `db_errors` says what an error means. `dialects`
holds what differs between the two databases, and `drivers` what differs between the two psycopgs. `prepared`,
`dead_rows` and `vacuum` keep PostgreSQL fast, and `privileges` checks its role.
"""
